"""Tell a progress bar how many bytes have been handled."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

_progress: contextvars.ContextVar[Callable[[int], None] | None] = contextvars.ContextVar("progress", default=None)


@contextlib.contextmanager
def watching(callback: Callable[[int], None]) -> Iterator[None]:
    """Report to `callback`, from any thread, each count of array bytes that the work inside gets through."""
    token = _progress.set(callback)
    try:
        yield
    finally:
        _progress.reset(token)


def advance(size: int) -> None:
    if (callback := _progress.get()) is not None:
        callback(size)
