"""Hold a file's data until its header is known, for a place that must be sent the header first."""

import contextlib
import io
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import IO, Protocol

from statekeep.runtime import copying

_IN_MEMORY = 16 << 20
MOST = 8 << 30
"""A container may be stopped for filling its own disk, however much the machine has free."""


class Spool(Protocol):
    """It keeps the numbered batches that it has room for. Any thread may use it."""

    def keep(self, number: int, data: memoryview) -> None: ...

    def read(self, number: int, out: memoryview) -> int | None:
        """Returns the length, or None if it was not kept."""


class InPlaceSpool:
    """Each batch overwrites the memory that it was made from, which `sources` gives."""

    def __init__(self, sources: Callable[[int], list[memoryview]]) -> None:
        self._sources = sources
        self._sizes: dict[int, int] = {}

    def _spread(self, number: int, data: memoryview) -> Iterator[tuple[memoryview, memoryview]]:
        for source in self._sources(number):
            yield source[: len(data)], data[: len(source)]
            data = data[len(source) :]

    def keep(self, number: int, data: memoryview) -> None:
        if len(data) <= sum(map(len, self._sources(number))):
            for source, part in self._spread(number, data):
                copying.copy(source, part)
            self._sizes[number] = len(data)

    def read(self, number: int, out: memoryview) -> int | None:
        if (size := self._sizes.get(number)) is not None:
            for source, part in self._spread(number, out[:size]):
                copying.copy(part, source)
        return size


class _FileSpool:
    def __init__(self, file: IO[bytes], room: int) -> None:
        self._file, self._room, self._end = file, room, 0
        self._kept: dict[int, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def keep(self, number: int, data: memoryview) -> None:
        with self._lock:
            if self._end + len(data) > self._room:
                return
            try:
                self._file.seek(self._end)
                if self._file.write(data) == len(data):
                    self._kept[number], self._end = (self._end, len(data)), self._end + len(data)
            except OSError:
                self._room = 0

    def read(self, number: int, out: memoryview) -> int | None:
        if number not in self._kept:
            return None
        offset, size = self._kept[number]
        with self._lock:
            self._file.seek(offset)
            return size if self._file.readinto(out[:size]) == size else None  # type: ignore[attr-defined]


@contextlib.contextmanager
def spool_for(size: int) -> Iterator[Spool]:
    """A small one is in memory. A large one is a file with no name, which takes at most a quarter of the free space."""
    with contextlib.ExitStack() as resources:
        file: IO[bytes] = io.BytesIO()
        room = min(size, _IN_MEMORY)
        if size > _IN_MEMORY:
            with contextlib.suppress(OSError):
                free = shutil.disk_usage(tempfile.gettempdir()).free
                file, room = resources.enter_context(tempfile.TemporaryFile(buffering=0)), min(size, MOST, free // 4)
        yield _FileSpool(file, room)
