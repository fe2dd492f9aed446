"""Background writes: copy the state into memory that is reused, then write it from another thread."""

import atexit
import dataclasses
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from statekeep.runtime import buffers
from statekeep.snapshot import transfer
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, StagedPiece
from statekeep.snapshot.tree import Snapshot


class Write(Future[None]):
    """A future that knows whether anyone has looked at how it ended."""

    seen = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error

    def unseen_error(self) -> BaseException | None:
        """Wait for the write, and return its error if nobody has seen that. This does not count as seeing it."""
        error = super().exception()
        return None if self.seen else error


def finished() -> Write:
    write = Write()
    write.set_result(None)
    return write


class Stager:
    """One copy and one write at a time. Hold `lock` from before `copy` until `submit` has returned."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._buffer = memoryview(b"")
        self._last = finished()

    def wait(self) -> BaseException | None:
        """Wait for the last write. Returns its error if nobody has seen that, and leaves it unseen."""
        return self._last.unseen_error()

    def raise_unseen_error(self) -> None:
        """Wait for the last write, and raise its error unless that has been seen."""
        if self.wait() is not None:
            self._last.result()

    def release(self) -> None:
        with self.lock:
            self._buffer = memoryview(b"")

    def copy(self, snapshot: Snapshot) -> Snapshot:
        self.wait()
        arrays = trees.arrays(snapshot.tree)
        size = sum(_padded(array.nbytes) for array in arrays)
        if size > len(self._buffer):
            self.release()
            self._buffer = buffers.allocate(size + size // 64)  # Room to grow, so that it stays warm.
        pieces, offset = {}, 0
        for array in arrays:
            pieces[array] = StagedPiece(self._buffer[offset : offset + array.nbytes], array.dtype, array.shape)
            offset += _padded(array.nbytes)
        transfer.fill(pieces.items())
        tree = trees.map_arrays(snapshot.tree, lambda a: Array(a.dtype, a.shape, (pieces[a],), a.kind))
        return dataclasses.replace(snapshot, tree=tree)

    def submit(self, work: Callable[[], object]) -> Write:
        write = Write()
        write.set_running_or_notify_cancel()

        def run() -> None:
            try:
                work()
            except BaseException as error:
                write.set_exception(error)
            else:
                write.set_result(None)

        try:
            threading.Thread(target=run, name="statekeep-write", daemon=False).start()
        except RuntimeError:  # Python 3.12 starts no thread once the program is exiting.
            run()
        self._last = write
        return write


def _padded(size: int) -> int:
    return -(-size // 64) * 64


stager = Stager()

if hasattr(os, "register_at_fork"):  # The parent's write is not the child's, and its thread is not there.
    os.register_at_fork(after_in_child=lambda: Stager.__init__(stager))


@atexit.register
def _fail_if_a_write_did() -> None:
    if (error := stager.wait()) is not None:
        print("statekeep: a background save failed, and the program never asked how it ended.", file=sys.stderr)
        traceback.print_exception(error)
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # By now nothing else can change the exit status.
