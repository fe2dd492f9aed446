"""Threads for I/O. They live for one call, so there is no pool for a fork to break."""

import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

THREADS = min(8, max(3, (os.cpu_count() or 1) + 1))
"""One more than the cores keeps them and the disk busy; more than that only costs."""

REMOTE_THREADS = 16
"""Requests to a bucket spend their time waiting."""

_threads = contextvars.ContextVar("threads", default=THREADS)


def for_each(items: Sequence[T], work: Callable[[T], object], count: int | None = None) -> None:
    """Call `work` on each item, on `count` threads that take the items in order.

    After an error no new item starts, and the error is raised once every thread is idle.
    """
    pending, count = iter(items), count or _threads.get()
    lock = threading.Lock()
    errors: list[BaseException] = []

    def drain(done: threading.Event) -> None:
        try:
            while not errors:
                with lock:
                    try:
                        item = next(pending)
                    except StopIteration:
                        return
                work(item)
        except BaseException as error:
            errors.append(error)
        finally:
            done.set()

    running: list[threading.Event] = []
    try:
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread once the program is exiting.
            for _ in range(min(count, len(items)) if count > 1 and len(items) > 1 else 0):
                done = threading.Event()
                context = contextvars.copy_context()
                threading.Thread(target=context.run, args=(drain, done), name="statekeep-io").start()
                running.append(done)
        if not running:
            drain(threading.Event())
        for done in running:
            done.wait()
    except BaseException as interrupt:
        errors.insert(0, interrupt)
        for done in running:  # The caller is about to close the files and free the memory that they use.
            done.wait()
    if errors:
        raise next((error for error in errors if not isinstance(error, _Cancelled)), errors[0])


@contextlib.contextmanager
def using(count: int) -> Iterator[None]:
    """Set how many threads `for_each` starts by default."""
    token = _threads.set(count)
    try:
        yield
    finally:
        _threads.reset(token)


class _Cancelled(Exception):
    """An earlier item failed, so this one's turn never comes."""


class Turns:
    """Lets the numbered items of `for_each` do the end of their work in order."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._next = 0
        self._failed = False

    @contextlib.contextmanager
    def of(self, number: int) -> Iterator[Callable[[], None]]:
        """Yields a function that waits for this item's turn. The turn ends with the block."""

        def wait() -> None:
            with self._changed:
                self._changed.wait_for(lambda: self._next == number or self._failed)
                if self._failed:
                    raise _Cancelled

        try:
            yield wait
            wait()
        except BaseException:
            self._failed = True
            raise
        finally:
            with self._changed:
                self._next = number + 1
                self._changed.notify_all()
