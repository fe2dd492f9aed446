"""An open file: a reader of any range, or a writer that commits all or nothing."""

import abc
import contextlib
import errno
import io
import os
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

from statekeep.errors import CheckpointError, CorruptCheckpointError
from statekeep.runtime import buffers, copying, progress
from statekeep.runtime.buffers import BLOCK

_NEAR = 32 << 10
"""Reading across a distance of up to this many bytes is cheaper than starting another read."""

_T = TypeVar("_T")
_W = TypeVar("_W", bound="Writer")


class Reader(abc.ABC):
    """Random access to one version of one file, from any thread."""

    name: str
    size: int

    @abc.abstractmethod
    def _read_into(self, offset: int, out: memoryview) -> int:
        """Read some of `out`, and return how much."""

    def close(self) -> None:  # noqa: B027
        pass

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check_range(self, offset: int, size: int) -> None:
        """Call this before taking memory for a size that the file declares."""
        if offset < 0 or size < 0 or offset + size > self.size:
            raise self._cut_short(offset + size, self.size)

    def _cut_short(self, needed: int, size: int) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            f"{self.name} is cut short or damaged: it has {size:,} bytes, and its contents need {needed:,}. "
            "Copy it again, or use an earlier checkpoint."
        )

    def read_into(self, offset: int, out: memoryview) -> None:
        self.check_range(offset, len(out))
        done = 0
        while done < len(out):
            count = self._read_into(offset + done, out[done:] if done else out)
            if not count:
                raise self._cut_short(offset + len(out), offset + done)
            done += count
            progress.note_work()

    def read_and_observe(self, offset: int, out: memoryview, observe: Callable[[memoryview], object]) -> None:
        """`read_into` for up to a block. It also passes the bytes to `observe`, in order, while they are in cache."""
        self.read_into(offset, out)
        observe(out)

    @contextlib.contextmanager
    def read_temporary(self, offset: int, size: int) -> Iterator[memoryview]:
        """Read up to a block into whatever memory is cheapest. It is valid until the `with` block ends."""
        with buffers.scratch(size) as block:
            self.read_into(offset, block)
            yield block

    def read_many(self, reads: list[tuple[int, memoryview]]) -> None:
        """Fill small buffers from their offsets, with one read for each group of near neighbours."""
        reads.sort(key=lambda read: read[0])
        first = 0
        while first < len(reads):
            start = end = reads[first][0]
            last = first
            while last < len(reads):
                offset, out = reads[last]
                if offset > end + _NEAR or (last > first and offset + len(out) - start > BLOCK):
                    break
                end, last = max(end, offset + len(out)), last + 1
            self._read_neighbours(start, end, reads[first:last])
            first = last

    def _read_neighbours(self, start: int, end: int, reads: list[tuple[int, memoryview]]) -> None:
        with self.read_temporary(start, end - start) as joined:
            for offset, out in reads:
                out[:] = joined[offset - start : offset - start + len(out)]

    def read(self, offset: int, size: int) -> bytearray:
        self.check_range(offset, size)
        data = bytearray(size)
        self.read_into(offset, memoryview(data))
        return data

    def stream(self, start: int = 0, size: int | None = None) -> IO[bytes]:
        """A range as a seekable file object with a position of its own, for `zipfile` and its like."""
        size = self.size - start if size is None else size
        self.check_range(start, size)
        return io.BufferedReader(_Range(self, start, size), 1 << 16)


class _Range(io.RawIOBase):
    def __init__(self, reader: Reader, start: int, size: int) -> None:
        self._reader, self._start, self._size = reader, start, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "Seek before the start of the file")
        self._position = position
        return position

    def readall(self) -> bytes:
        """In one read. The base class would make one for every few kilobytes."""
        return self.read(max(0, self._size - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        if len(out):
            self._reader.read_into(self._start + self._position, out)
            self._position += len(out)
        return len(out)


class Writer(abc.ABC):
    """A file that is being written. Leaving the `with` block commits it; an error leaves the place as it was."""

    @property
    @abc.abstractmethod
    def stream(self) -> IO[bytes]:
        """The file, to be written front to back. Only a local file's can seek and read. Do not close it."""

    @abc.abstractmethod
    def commit(self) -> None: ...

    @abc.abstractmethod
    def abort(self, error: BaseException) -> None: ...

    def expect(self, size: int, *, exact: bool = True) -> None:  # noqa: B027
        """Say how large the file will be, or at most, before writing it."""

    def range_at(self, offset: int, size: int) -> contextlib.AbstractContextManager[memoryview]:
        """A buffer to fill, which is written at `offset` on leaving. Only where the place `has_random_writes`.

        Use this in place of `stream`, in any order and from any thread, and give each byte exactly once.
        """
        raise io.UnsupportedOperation("This place can only be written front to back.")

    def write_at(self, offset: int, data: memoryview) -> None:
        """As `range_at`, for bytes that are in memory already. It is quickest if they lie in a page as in the file."""
        for at in range(0, len(data), BLOCK):
            with self.range_at(offset + at, min(BLOCK, len(data) - at)) as out:
                copying.copy(out, data[at : at + BLOCK])

    def __enter__(self: _W) -> _W:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            self.abort(error)
            return
        try:
            self.commit()
        except BaseException as failure:
            self.abort(failure)
            raise


class ForwardStream(io.RawIOBase):
    """A write-only, unseekable file object over a function that takes bytes."""

    def __init__(self, sink: Callable[[memoryview], object]) -> None:
        self._sink = sink
        self._position = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        view = memoryview(data)
        if view.nbytes:
            self._sink(view.cast("B"))
            self._position += view.nbytes
        return view.nbytes


class NeedsWritesInOrder(CheckpointError):
    """A file system has refused a write that was not at the file's end. Its places now say that they need that."""


def in_order_if_needed(write: Callable[[], _T]) -> _T:
    """Call `write`, which makes a whole file, and once more if the file system turns out to take only appends."""
    try:
        return write()
    except NeedsWritesInOrder:
        pass
    return write()
