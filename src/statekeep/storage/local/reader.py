"""Read a local file from the page cache where it is there, and straight from the disk where it is not."""

import contextlib
import errno
import os
import weakref
from collections.abc import Callable, Iterator

from statekeep.runtime import buffers, copying
from statekeep.runtime.buffers import BLOCK, PAGE
from statekeep.runtime.copying import CHUNK
from statekeep.storage.files import Reader
from statekeep.storage.local import system

_DIRECT_FROM = 256 << 10
_SAMPLE = 32 << 10


class LocalReader(Reader):
    def __init__(self, path: str, name: str) -> None:
        self.name = name
        self._fds = [os.open(path, os.O_RDONLY | system.BINARY)]
        self._close = weakref.finalize(self, _close_all, self._fds)
        self._close.atexit = False  # A background write may still be reading when the program ends.
        status = os.fstat(self._fds[0])
        self.size = status.st_size
        self._direct = self.size >= BLOCK and self._open_direct(path, status)

    def _open_direct(self, path: str, status: os.stat_result) -> bool:
        try:
            self._fds.append(os.open(path, os.O_RDONLY))
        except OSError:
            return False
        # A save may have replaced the path between the two opens.
        return os.path.samestat(os.fstat(self._fds[1]), status) and system.set_direct(self._fds[1], True)

    def _read_into(self, offset: int, out: memoryview) -> int:
        out = out[:BLOCK]
        if self._read_direct(offset, out, None):
            return len(out)
        return self._read_at(0, out, offset)

    def read_and_observe(self, offset: int, out: memoryview, observe: Callable[[memoryview], object]) -> None:
        self.check_range(offset, len(out))
        if not self._read_direct(offset, out, observe):
            for at in range(0, len(out), CHUNK):
                chunk = out[at : at + CHUNK]
                if (count := self._read_at(0, chunk, offset + at)) < len(chunk):
                    self.read_into(offset + at + count, chunk[count:])
                observe(chunk)

    def _is_uncached(self, offset: int, size: int) -> bool:
        sampled = self._direct and size >= _DIRECT_FROM and self._fds
        return bool(sampled) and not system.is_cached(self._fds[0], offset + size - 2 * _SAMPLE, _SAMPLE)

    def _read_at(self, descriptor: int, out: memoryview, offset: int) -> int:
        if not self._fds:
            raise ValueError(f"{self.name} is closed.")
        try:
            return system.read_at(self._fds[descriptor], out, offset)
        except OSError as error:
            error.filename = self.name
            raise

    @contextlib.contextmanager
    def read_temporary(self, offset: int, size: int) -> Iterator[memoryview]:
        with self._direct_pages(offset, size) as data:
            if data is not None:
                yield data
                return
        with super().read_temporary(offset, size) as data:
            yield data

    def _read_direct(self, offset: int, out: memoryview, observe: Callable[[memoryview], object] | None) -> bool:
        with self._direct_pages(offset, len(out)) as data:
            if data is None:
                return False
            for at in range(0, len(out), CHUNK):
                copying.copy(out[at : at + CHUNK], data[at : at + CHUNK])
                if observe is not None:
                    observe(data[at : at + CHUNK])
        return True

    @contextlib.contextmanager
    def _direct_pages(self, offset: int, size: int) -> Iterator[memoryview | None]:
        """The bytes straight from the disk. None if they are cached, or direct I/O does not give them all."""
        if not self._is_uncached(offset, size):
            yield None
            return
        skipped, count = offset % PAGE, 0
        with buffers.scratch(-(-(skipped + size) // PAGE) * PAGE) as pages:
            try:
                count = self._read_at(1, pages, offset - skipped)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._direct = False
            yield pages[skipped : skipped + size] if count >= skipped + size else None

    def close(self) -> None:
        self._close()


def _close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())
