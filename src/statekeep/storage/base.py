"""What every kind of place offers."""

import abc
import contextlib
import errno
import io
import os
from collections.abc import Callable, Iterator
from typing import IO, Any, Literal, TypeVar

from statekeep.errors import CorruptCheckpointError, ReplacedError
from statekeep.state import memory, workers

DAY = 24 * 3600
"""Where there are no locks, a claim is taken for abandoned after this many seconds."""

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
            raise self._cut(offset + size, self.size)

    def _cut(self, needed: int, size: int) -> CorruptCheckpointError:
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
                raise self._cut(offset + len(out), offset + done)
            done += count

    def read_through(self, offset: int, out: memoryview, see: Callable[[memoryview], object]) -> None:
        """`read_into` for up to a block, showing the bytes to `see`, in order, while they are in the CPU's cache."""
        self.read_into(offset, out)
        see(out)

    @contextlib.contextmanager
    def lend(self, offset: int, size: int) -> Iterator[memoryview]:
        """Up to a block of bytes to look at, wherever it is cheapest to read them to."""
        with memory.scratch(size) as block:
            self.read_into(offset, block)
            yield block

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

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        if len(out):
            self._reader.read_into(self._start + self._position, out)
            self._position += len(out)
        return len(out)


class Writer(abc.ABC):
    """A file in the making. Leaving the `with` block commits it; an error leaves the place as it was."""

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


class RandomWriter(Writer):
    """A writer whose bytes may come in any order, from any thread, in place of `stream`."""

    @abc.abstractmethod
    def span(self, offset: int, size: int) -> contextlib.AbstractContextManager[memoryview]:
        """A buffer to fill, which is written at `offset` on leaving. Each byte is given exactly once."""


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


class Place(abc.ABC):
    """Where a file or a folder is, or will be. `str` gives it for messages."""

    name: str
    """The last part of its path."""

    spelled_as_folder = False
    """Whether it was given with a slash at its end."""

    has_locks = False

    threads = workers.THREADS
    """How many reads to have under way at once."""

    @abc.abstractmethod
    def kind(self) -> Literal["file", "folder"] | None: ...

    @abc.abstractmethod
    def open(self) -> Reader: ...

    @abc.abstractmethod
    def create(self, *, overwrite: bool = True, read_only: bool = False, fresh: bool = False) -> Writer:
        """Begin an atomic, durable write.

        `fresh` promises that the name is new and that nothing refers to it yet, so it need not be atomic.
        """

    def read_bytes(self, limit: int | None = None) -> bytes:
        while True:
            with contextlib.suppress(ReplacedError), self.open() as reader:  # Then read the new version.
                return bytes(reader.read(0, reader.size if limit is None else min(limit, reader.size)))

    def write_bytes(self, data: bytes, *, overwrite: bool = True, read_only: bool = False) -> None:
        with self.create(overwrite=overwrite, read_only=read_only) as writer:
            writer.stream.write(data)


class Path(Place):
    """A place that has neighbours: anything but a file object."""

    @property
    @abc.abstractmethod
    def parent(self) -> "Path": ...

    @abc.abstractmethod
    def _child(self, name: str) -> "Path": ...

    def __truediv__(self, name: str) -> "Path":
        """A direct child. Names come from files too, so one that leads elsewhere is a ValueError."""
        if name in ("", ".", "..") or any(char in name for char in "/\\\0") or os.path.splitdrive(name)[0]:
            raise ValueError(f"{name!r} is not the name of a file in {self}")
        return self._child(name)

    @abc.abstractmethod
    def names(self) -> list[str]:
        """What the folder holds, sorted; nothing if it does not exist."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Remove the file, if it is there."""

    @abc.abstractmethod
    def swap(self, update: Callable[[bytes | None], bytes], *, read_only: bool = False) -> None:
        """Replace a small file by `update(its bytes)`, with no other swap in between. It may call twice."""

    @abc.abstractmethod
    def link_to(self, source: "Path") -> bool:
        """Make this new name hold `source`'s bytes without sending them. False where that cannot be done."""

    @abc.abstractmethod
    def claim(self) -> Callable[[], None]:
        """Create this marker file as the sign of work under way. Returns what lets go of it, leaving it."""

    @abc.abstractmethod
    def is_abandoned(self) -> bool:
        """Whether the work behind this marker file has surely stopped."""

    def tidy(self) -> None:
        """Remove the folder if nothing but the leavings of killed writes is in it."""

    def sync(self) -> None:
        """Make the folder's list of names durable."""

    def lock(self) -> Callable[[], None] | None:
        """Take this lock file and return what releases it, or None if a live process has it."""
        return lambda: None


def as_path(place: Place, purpose: str) -> Path:
    if not isinstance(place, Path):
        raise ValueError(f"{purpose} needs a path or a URL, not a file object.")
    return place


def exists_error(place: Place) -> FileExistsError:
    return FileExistsError(errno.EEXIST, "Already exists, and overwriting is off", str(place))
