"""Tell a progress bar how many bytes have been handled, and the other ranks that this one is not stuck."""

import contextlib
import contextvars
import math
import time
from collections.abc import Callable, Iterator

_progress: contextvars.ContextVar[Callable[[int], None] | None] = contextvars.ContextVar("progress", default=None)
_check: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar("check", default=None)
_last_step = [-math.inf]
_storing: list[None] = []

LONGEST_CALL = 30.0
"""For this long, one call to the storage counts as work. An `fsync` shows no progress until it is done."""


@contextlib.contextmanager
def watching(callback: Callable[[int], None]) -> Iterator[None]:
    """Report to `callback`, from any thread, each count of array bytes that the work inside gets through."""
    token = _progress.set(callback)
    try:
        yield
    finally:
        _progress.reset(token)


@contextlib.contextmanager
def awaited(check: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Count the work inside as work that other ranks may be waiting for. `check` may end it, between two blocks."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


@contextlib.contextmanager
def storing() -> Iterator[None]:
    """Around awaited work that waits for nothing but the storage."""
    note_work()
    _storing.append(None)
    try:
        yield
    finally:
        _storing.pop()


def note_work() -> None:
    if _check.get() is not None:
        _last_step[0] = time.monotonic()


def last_work() -> float:
    """When awaited work last got on, in any thread."""
    return min(time.monotonic(), _last_step[0] + LONGEST_CALL) if _storing else _last_step[0]


def advance(size: int) -> None:
    if (check := _check.get()) is not None:
        note_work()
        check()
    if (callback := _progress.get()) is not None:
        callback(size)
