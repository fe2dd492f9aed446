"""Tell a progress bar how many bytes have been handled, and the other ranks that this one is not stuck."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

_progress: contextvars.ContextVar[Callable[[int], None] | None] = contextvars.ContextVar("progress", default=None)
_check: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar("check", default=None)
_steps_of_work = [0]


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


def note_work() -> None:
    if _check.get() is not None:
        _steps_of_work[0] += 1


def work_done() -> int:
    """Changes whenever awaited work gets on, in any thread."""
    return _steps_of_work[0]


def advance(size: int) -> None:
    if (check := _check.get()) is not None:
        note_work()
        check()
    if (callback := _progress.get()) is not None:
        callback(size)
