"""Read a local file from the page cache where it is there, and straight from the disk where it is not."""

import errno
import os
import weakref

from statekeep.state import memory
from statekeep.state.memory import BLOCK, PAGE
from statekeep.storage import system
from statekeep.storage.base import Reader

_DIRECT_FROM = 256 << 10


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
        if not self._fds:
            raise ValueError(f"{self.name} is closed.")
        try:
            if self._direct and len(out) >= _DIRECT_FROM:
                out = out[:BLOCK]
                if not system.is_cached(self._fds[0], offset, len(out)):
                    return self._read_direct(offset, out)
            return system.read_at(self._fds[0], out, offset)
        except OSError as error:
            error.filename = self.name
            raise

    def _read_direct(self, offset: int, out: memoryview) -> int:
        skipped = offset % PAGE
        with memory.scratch(-(-(skipped + len(out)) // PAGE) * PAGE) as pages:
            try:
                count = system.read_at(self._fds[1], pages, offset - skipped)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._direct = False
                return system.read_at(self._fds[0], out, offset)
            count = max(0, min(count - skipped, len(out)))
            memory.copy(out[:count], pages[skipped : skipped + count])
        return count

    def close(self) -> None:
        self._close()


def _close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())
