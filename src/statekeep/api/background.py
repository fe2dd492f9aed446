"""Background writes: copy the state into memory that is reused, then write it from another thread.

Each disk, bucket and file object has a queue of its own, so a slow one holds up no other.
"""

import atexit
import contextlib
import logging
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeoutError

from statekeep.api import staging
from statekeep.api.staging import Files, StagingBuffer
from statekeep.runtime import buffers, progress, threads
from statekeep.snapshot import tree as trees
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Place


class Write(Future[None]):
    """A future that knows whether anyone has seen how it ended.

    It is waited for on a bare lock. Ctrl-C can leave a future's own condition locked, and the writer would then hang.
    """

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.has_ended = self.was_seen = False
        self.error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()
        self._writer: int | None = None

    def run(self, work: list[Callable[[], object]]) -> None:
        """The list is emptied, so that nothing holds the work's memory once the write has ended."""
        self._writer = threading.get_ident()
        try:
            work.pop()()
        except BaseException as error:
            self.error = error
            _state.failed.append(self)
        try:
            if self.error is None:
                self.set_result(None)
            else:
                self.set_exception(self.error)
        finally:
            self.has_ended = True
            self._running.release()

    def wait(self, timeout: float | None = None) -> None:
        """This does not count as seeing its error."""
        if self.has_ended or self._writer == threading.get_ident():  # The second is so in its own callbacks.
            return
        if not self._running.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
            raise FutureTimeoutError
        self._running.release()

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout is None or not self.done():
            self.wait(timeout)
        self.was_seen = True
        return self.error


def finished() -> Write:
    write = Write()
    write.run([lambda: None])
    return write


class WriteQueue:
    """One copy and one write at a time. Hold `lock` from before `copy` until `submit` has returned."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._last: Write | None = None
        self._buffer: StagingBuffer | None = None

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.has_ended

    def wait(self) -> None:
        if self._last is not None:
            self._last.wait()

    def reserve(self, snapshot: Snapshot, on_start: Callable[[Write], None]) -> None:
        """Get the memory for a copy of this size ready on another thread, so that the first is as quick as the rest."""
        size = staging.size_for([trees.arrays(snapshot.tree)])

        def make_spare_buffer() -> None:
            with contextlib.suppress(OSError):  # If memory is still short at a save, that raises.
                buffers.touch((buffer := _take_buffer(size)).memory)
                _state.spare_buffers.append(buffer)

        self.submit(make_spare_buffer, on_start)

    def copy(self, snapshot: Snapshot, files: Files | None = None) -> Snapshot:
        """By default, the copy is laid out as one file."""
        self.wait()
        files = [trees.arrays(snapshot.tree)] if files is None else files
        buffer = self._buffer = _take_buffer(staging.size_for(files))
        return buffer.copy(snapshot, files)

    def submit(self, work: Callable[[], object], on_start: Callable[[Write], None] = lambda _: None) -> Write:
        """`on_start` gets the write even if Ctrl-C keeps this call from returning it."""
        write, earlier, buffer = Write(), self._last, self._buffer

        def in_turn() -> None:
            try:
                if earlier is not None:
                    earlier.wait()
                with progress.awaited():
                    work()
            finally:
                if buffer is not None:
                    _state.spare_buffers.append(buffer)

        def run(work: list[Callable[[], object]], _queue_kept_alive: WriteQueue) -> None:
            write.run(work)

        only_reference: list[Callable[[], object]] = [in_turn]
        thread = threading.Thread(target=run, args=(only_reference, self), name="statekeep-write", daemon=False)

        def start() -> None:
            self._last, self._buffer = write, None
            on_start(write)
            try:
                thread.start()
            except RuntimeError:  # Python 3.12 starts no thread once the program is exiting.
                write.run(only_reference)

        threads.uninterrupted(start)
        return write


class _State:
    def __init__(self) -> None:
        self.queues: weakref.WeakValueDictionary[Hashable, WriteQueue] = weakref.WeakValueDictionary()
        self.queues_lock = threading.RLock()
        self.spare_buffers: list[StagingBuffer] = []
        self.failed: list[Write] = []


_state = _State()

if hasattr(os, "register_at_fork"):  # The parent's writes are not the child's, and their threads are not there.
    os.register_at_fork(after_in_child=lambda: _State.__init__(_state))


def queue_for(place: Place) -> WriteQueue:
    return queue_named((type(place), place.device()))


def queue_named(key: Hashable) -> WriteQueue:
    with _state.queues_lock:
        return _state.queues.setdefault(key, WriteQueue())


def _take_buffer(size: int) -> StagingBuffer:
    """There are never more buffers than there have been writes under way at once."""
    with _state.queues_lock:
        spare = _state.spare_buffers
        sizes = [len(buffer.memory) for buffer in spare]
        if sizes:
            best = min(range(len(sizes)), key=lambda index: (sizes[index] < size, sizes[index]))
            if sizes[best] >= size:
                return spare.pop(best)
            del spare[best]  # One that is too small is freed before its successor is made.
    return StagingBuffer(size)


def free_spare_buffers() -> None:
    with _state.queues_lock:
        _state.spare_buffers.clear()


def _unseen_failure() -> Write | None:
    for write in list(_state.failed):
        if not write.was_seen:
            return write
        with contextlib.suppress(ValueError):
            _state.failed.remove(write)
    return None


def raise_unseen_error() -> None:
    """Raise, once, the error of a write that has failed with nobody asking."""
    if (write := _unseen_failure()) is not None:
        write.result()


@atexit.register
def _fail_if_a_write_did() -> None:
    for queue in list(_state.queues.values()):
        queue.wait()
    if (write := _unseen_failure()) is not None:
        print("statekeep: a background save failed, and the program never asked how it ended.", file=sys.stderr)
        traceback.print_exception(write.error)
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # By now nothing else can change the exit status.
