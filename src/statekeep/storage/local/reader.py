"""Read a local file from the page cache where it is there, and straight from the disk where it is not."""

import contextlib
import errno
import itertools
import os
import time
import weakref
from collections.abc import Callable, Iterator

from statekeep.runtime import buffers, copying
from statekeep.runtime.buffers import BLOCK, PAGE, SECTOR
from statekeep.runtime.copying import CHUNK
from statekeep.storage.files import Reader
from statekeep.storage.local import system
from statekeep.storage.local.read_choice import ReadChoice

_DIRECT_FROM = 256 << 10
_SAMPLE = 32 << 10
_REGION = 8 * BLOCK
_CACHED, _DIRECT = 0, 1
"""The places of the two descriptors."""


class LocalReader(Reader):
    def __init__(self, path: str, name: str) -> None:
        self.name = name
        self._fds = [os.open(path, os.O_RDONLY | system.BINARY)]
        self._close = weakref.finalize(self, _close_all, self._fds)
        self._close.atexit = False  # A background write may still be reading when the program ends.
        status = os.fstat(self._fds[_CACHED])
        self.size = status.st_size
        self._direct = self.size >= BLOCK and self._open_direct(path, status)
        self._alignment = SECTOR
        """Of the memory that direct I/O fills, until the disk asks for more."""
        self._choice = ReadChoice()
        self._last_sample = -1, False
        """A region's number, and whether it was cached."""

    def _open_direct(self, path: str, status: os.stat_result) -> bool:
        try:
            self._fds.append(os.open(path, os.O_RDONLY))
        except OSError:
            return False
        # A save may have replaced the path between the two opens.
        return os.path.samestat(os.fstat(self._fds[_DIRECT]), status) and system.set_direct(self._fds[_DIRECT], True)

    def _read_into(self, offset: int, out: memoryview) -> int:
        out = out[:BLOCK]
        if self._read_direct(offset, out, lambda _: None):
            return len(out)
        return self._read_at(_CACHED, [out], offset)

    def read_and_observe(self, offset: int, out: memoryview, observe: Callable[[memoryview], object]) -> None:
        self.check_range(offset, len(out))
        if not self._read_direct(offset, out, observe):
            for at in range(0, len(out), CHUNK):
                chunk = out[at : at + CHUNK]
                if (count := self._read_at(_CACHED, [chunk], offset + at)) < len(chunk):
                    self.read_into(offset + at + count, chunk[count:])
                observe(chunk)

    def _read_neighbours(self, start: int, end: int, reads: list[tuple[int, memoryview]]) -> None:
        """From the page cache, one call fills every buffer."""
        outs = [out for _, out in reads]
        are_adjacent = list(itertools.accumulate(map(len, outs), initial=start)) == [*(at for at, _ in reads), end]
        if are_adjacent and len(outs) <= system.MOST_BUFFERS and not self._is_uncached(start, end - start):
            self.check_range(start, end - start)
            if self._read_at(_CACHED, outs, start) == end - start:
                return
        super()._read_neighbours(start, end, reads)

    def _is_uncached(self, offset: int, size: int) -> bool:
        """One sample speaks for its region, since taking it costs as much as copying a few hundred kilobytes."""
        if not self._direct or size < _DIRECT_FROM or not self._fds:
            return False
        if (region := offset // _REGION) != (sample := self._last_sample)[0]:
            is_cached = system.is_cached(self._fds[_CACHED], offset + size - 2 * _SAMPLE, _SAMPLE)
            sample = self._last_sample = region, is_cached
        return not sample[1]

    def _read_at(self, descriptor: int, outs: list[memoryview], offset: int) -> int:
        if not self._fds:
            raise ValueError(f"{self.name} is closed.")
        try:
            return system.read_at(self._fds[descriptor], outs, offset)
        except OSError as error:
            error.filename = self.name
            raise

    @contextlib.contextmanager
    def read_temporary(self, offset: int, size: int) -> Iterator[memoryview]:
        """The memory lies in its pages as the bytes do in the file."""
        self.check_range(offset, size)
        skipped = offset % PAGE
        with buffers.scratch(buffers.round_up(skipped + size, PAGE)) as pages:
            data = pages[skipped : skipped + size]
            if not self._is_uncached(offset, size) or self._read_pages(pages, offset - skipped) < skipped + size:
                self.read_into(offset, data)
            yield data

    def _read_pages(self, pages: memoryview, offset: int) -> int:
        try:
            return self._read_at(_DIRECT, [pages], offset)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._direct = False
            return 0

    def _read_direct(self, offset: int, out: memoryview, observe: Callable[[memoryview], object]) -> bool:
        """False if the bytes are cached, or direct I/O does not give them all."""
        if not self._is_uncached(offset, len(out)):
            return False
        if (buffers.address_of(out) - offset) % self._alignment:
            return self._read_through_buffer(offset, out, observe)
        started = time.perf_counter()
        if is_straight := self._choice.reads_straight:
            if not self._read_straight(offset, out):
                return self._read_through_buffer(offset, out, observe)
            observe(out)
        elif not self._read_through_buffer(offset, out, observe):
            return False
        self._choice.note((time.perf_counter() - started) / len(out), was_straight=is_straight)
        return True

    def _read_through_buffer(self, offset: int, out: memoryview, observe: Callable[[memoryview], object]) -> bool:
        skipped = offset % PAGE
        with buffers.scratch(buffers.round_up(skipped + len(out), PAGE)) as pages:
            if self._read_pages(pages, offset - skipped) < skipped + len(out):
                return False
            data = pages[skipped : skipped + len(out)]
            observe(data)
            copying.copy(out, data)
        return True

    def _read_straight(self, offset: int, out: memoryview) -> bool:
        """`out` lies in step with the file, so the disk fills it itself. Only its two ends pass through a buffer."""
        unit = self._alignment
        low, high = -offset % unit, len(out) - (offset + len(out)) % unit
        first, last = offset - offset % PAGE, buffers.round_up(offset + len(out), PAGE)
        with buffers.scratch(2 * PAGE) as ends:
            head, tail = ends[: offset + low - first], ends[PAGE : PAGE + last - offset - high]
            try:
                count = self._read_at(_DIRECT, [part for part in (head, out[low:high], tail) if len(part)], first)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EFAULT):  # The second is for memory that a driver owns.
                    raise
                self._alignment = PAGE
                return False
            out[:low], out[high:] = head[offset - first :], tail[: len(out) - high]
        return count >= offset + len(out) - first

    def close(self) -> None:
        self._close()


def _close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())
