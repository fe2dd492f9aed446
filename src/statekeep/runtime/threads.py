"""Threads for I/O. They live for one call, so there is no pool for a fork to break.

A signal handler can raise in the main thread between any two instructions, as Ctrl-C's does. `threading.Thread.start`,
`Event` and `Condition` can then be left locked, so the main thread only ever waits on bare locks and simple
queues here.
"""

import _thread
import contextlib
import contextvars
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from statekeep.runtime import cpu_time, progress

T = TypeVar("T")

THREADS = min(8, max(3, (os.cpu_count() or 1) + 1))
"""One more than the cores keeps them and the disk busy; more than that only costs."""

REMOTE_THREADS = 16
"""Requests to a bucket spend their time waiting."""

_threads = contextvars.ContextVar("threads", default=THREADS)
_team: "contextvars.ContextVar[_Team | None]" = contextvars.ContextVar("team", default=None)

_TICK = 0.05


def for_each(items: Sequence[T], work: Callable[[T], object], count: int | None = None) -> None:
    """Call `work` on each item, on `count` threads that take the items in order.

    After an error or an interrupt no new item starts. However this ends, no thread is still working afterwards.
    """
    count = min(count or _threads.get(), len(items))
    if count > 1:
        _Team(items, work).run(count)
        return
    for item in items:
        raise_if_cancelled()
        work(item)
        progress.note_work()


def uninterrupted(work: Callable[[], T]) -> T:
    """Do short work that Ctrl-C must not cut in two. It is either done whole or not begun."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    results: list[T] = []
    _Team([work], lambda call: results.append(call())).run(1)
    return results.pop()


def on_caller(work: Callable[[], object]) -> None:
    """Have the thread that began the outermost `for_each` do this work, and wait for it.

    A device's streams and PyTorch's modes belong to a thread, and some devices allow only one.
    """
    if (team := _team.get()) is None or team.caller == threading.get_ident():
        work()
    else:
        team.ask_caller(work)


class _Team:
    def __init__(self, items: Sequence[Any], work: Callable[[Any], object]) -> None:
        self._pending, self._work = iter(items), work
        self._taking = threading.Lock()
        self._errors: list[BaseException] = []
        self._requests: queue.SimpleQueue[tuple[Callable[[], object], Any] | None] = queue.SimpleQueue()
        """For the caller: work, with the queue for its error; or None from a thread that has ended."""
        self.caller = threading.get_ident()
        self.has_stopped = self._has_caller_left = False

    def run(self, count: int) -> None:
        busy_locks = [threading.RLock() for _ in range(count)]
        try:
            if not (started := sum(map(self._start, busy_locks))):
                contextvars.copy_context().run(self._take_items)
            for _ in range(started):
                self._answer_until_a_thread_ends()
        finally:
            # A thread works only while it holds its lock, and one that gets it after this finds the team stopped.
            self.has_stopped = self._has_caller_left = True
            _wait_through_interrupts(busy_locks)
            self._pending, self._work = iter(()), bool  # A thread that is just ending keeps none of this alive.
        if self._errors:
            raise next((error for error in self._errors if not isinstance(error, _Cancelled)), self._errors[0])

    def _start(self, busy: Any) -> bool:
        try:
            _thread.start_new_thread(contextvars.copy_context().run, (self._serve, busy))
        except RuntimeError:  # Python 3.12 starts no thread once the program is exiting.
            return False
        return True

    def _serve(self, busy: Any) -> None:
        with busy, cpu_time.counted():
            self._take_items()
        self._requests.put(None)

    def _answer_until_a_thread_ends(self) -> None:
        while (request := self._requests.get()) is not None:
            work, answers = request
            try:
                on_caller(work)
            except Exception as error:
                answers.put(error)
            else:
                answers.put(None)

    def ask_caller(self, work: Callable[[], object]) -> None:
        answers: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._requests.put((work, answers))
        while not self._has_caller_left:
            try:
                error = answers.get(timeout=_TICK)
            except queue.Empty:
                continue
            if error is not None:
                raise error
            return
        raise _Cancelled

    def _take_items(self) -> None:
        _team.set(self)
        try:
            while not self.has_stopped:
                with self._taking:
                    item = next(self._pending, self)
                if item is self:
                    return
                self._work(item)
                progress.note_work()
        except BaseException as error:
            self._errors.append(error)
            self.has_stopped = True


def _wait_through_interrupts(locks: list[Any]) -> None:
    interrupt = None
    while locks:
        try:
            with locks[-1]:
                locks.pop()
        except BaseException as error:
            interrupt = error
    if interrupt is not None:
        raise interrupt


def raise_if_cancelled() -> None:
    """For long work on one item: give up if the rest of its `for_each` has failed or been interrupted."""
    if (team := _team.get()) is not None and team.has_stopped:
        raise _Cancelled


def sleep(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        raise_if_cancelled()
        time.sleep(min(left, _TICK))


class Detached(Generic[T]):
    """A call that cannot be interrupted, on a thread of its own so that its caller can be.

    Nothing waits for it after that, so it must not touch the caller's memory.
    """

    def __init__(self, call: Callable[[], T], *, needs_thread: bool = False) -> None:
        self._outcome: list[Any] = []
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()
        self.has_ended = False
        try:
            _thread.start_new_thread(self._run, (call,))
        except RuntimeError:  # As above: the program is exiting.
            if needs_thread:
                raise
            self._run(call)

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._outcome.append(call())
        except BaseException as error:
            self._error = error
        self.has_ended = True
        self._running.release()

    def wait(self, seconds: float) -> bool:
        return self.has_ended or self._running.acquire(timeout=seconds)

    def result(self) -> T:
        while not self.wait(_TICK):
            raise_if_cancelled()
        if self._error is not None:
            raise self._error
        return self._outcome[0]  # type: ignore[no-any-return]


@contextlib.contextmanager
def using(count: int) -> Iterator[None]:
    """Set how many threads `for_each` starts by default."""
    token = _threads.set(count)
    try:
        yield
    finally:
        _threads.reset(token)


class _Cancelled(Exception):
    """Another item has failed, so this one's work is not wanted."""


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
