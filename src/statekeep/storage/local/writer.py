"""Write a local file atomically and durably: a temporary file, fsync, rename, fsync of the folder."""

import contextlib
import errno
import io
import os
import re
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import IO, TypeVar, cast

from statekeep.errors import CheckpointError
from statekeep.runtime import buffers, progress, threads
from statekeep.runtime.buffers import BLOCK, PAGE
from statekeep.storage import owner
from statekeep.storage.files import NeedsWritesInOrder, Writer
from statekeep.storage.local import locks, system

T = TypeVar("T")

_LEFTOVER = re.compile(rf"\.statekeep-([0-9a-f]{{16}}({owner.PATTERN})?\.tmp|swap\.lock)")

_REFUSED_ORDER = system.UNSUPPORTED | {errno.ESPIPE, errno.EPERM}

_USE_A_URL = "If it is a bucket behind a mount, save to the bucket's s3://, gs:// or az:// URL."

append_only_devices: set[int] = set()
"""Those that have refused a write which was not at a file's end, as a bucket behind FUSE does."""


def temporary_in(folder: str) -> str:
    return os.path.join(folder, f".statekeep-{os.urandom(8).hex()}{owner.tag()}.tmp")


def remove_leftovers(folder: str) -> None:
    """Remove what killed writes left in a folder."""
    with contextlib.suppress(OSError):
        for name in filter(_LEFTOVER.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError):
                locks.is_abandoned(os.path.join(folder, name), remove=True)


def with_folder_locked(folder: str, work: Callable[[], T]) -> T:
    """Others wait for this lock with no limit, so Ctrl-C must never leave it taken."""

    def locked() -> T:
        held = locks.hold(os.path.join(folder, ".statekeep-swap.lock"))
        try:
            system.make_appear(held.fd)
            return work()
        finally:
            held.remove()

    return threads.uninterrupted(locked)


class LocalWriter(Writer):
    def __init__(self, path: str, name: str, *, overwrite: bool, read_only: bool, atomic: bool, replaces: str) -> None:
        self._path, self._name = path, name
        self._overwrite, self._read_only = overwrite, read_only
        self._folder = os.path.dirname(path)
        self._stream: io.BufferedRandom | io.BufferedWriter | None = None
        self._direct = self._reserved = False
        self._is_writing = True
        self._end = 0
        self._shared_pages: dict[int, tuple[bytearray, int]] = {}
        self._lock = threading.Lock()
        temporary = temporary_in(self._folder) if atomic else path
        try:
            system.make_folders(self._folder)
            if atomic:
                remove_leftovers(self._folder)
            self._file = locks.hold_new(temporary)
        except OSError as error:
            if error.filename in (None, temporary):
                error.filename = name
            raise
        try:
            self._device = os.fstat(self._file.fd).st_dev
            system.copy_permissions(replaces, self._file.fd)
        except BaseException:
            self._file.remove()
            raise
        self._is_append_only = self._device in append_only_devices

    @property
    def stream(self) -> IO[bytes]:
        if self._stream is None:
            if self._reserved:  # What `expect` set up serves only `range_at`.
                system.set_direct(self._file.fd, False)
                os.ftruncate(self._file.fd, 0)
            if self._is_append_only:
                self._stream = io.BufferedWriter(_AppendOnly(self._file.fd, "w", closefd=False), 1 << 20)
            else:
                self._stream = io.BufferedRandom(io.FileIO(self._file.fd, "r+", closefd=False), 1 << 20)
        return cast("IO[bytes]", self._stream)

    def expect(self, size: int, *, exact: bool = True) -> None:
        if size >= BLOCK and self._stream is None and not self._is_append_only:
            self._reserved = True
            try:
                system.reserve(self._file.fd, buffers.round_up(size, PAGE))
            except OSError:
                if exact:
                    raise
                os.ftruncate(self._file.fd, 0)
            self._direct = system.set_direct(self._file.fd, True)

    @contextlib.contextmanager
    def range_at(self, offset: int, size: int) -> Iterator[memoryview]:
        """Direct I/O takes whole pages, so the last range to touch a shared page writes all of it."""
        first = offset - offset % PAGE
        start, end = offset - first, offset - first + size
        length = buffers.round_up(end, PAGE)
        with buffers.scratch(length) as pages:
            yield pages[start:end]
            low, high = 0, length
            with self._lock:
                self._end = max(self._end, offset + size)
                if start and not self._add_to_shared_page(first, pages[:PAGE], start, min(end, PAGE)):
                    low = PAGE
                if end % PAGE and (length > PAGE or not start):
                    last = length - PAGE
                    if not self._add_to_shared_page(first + last, pages[last:], 0, end - last):
                        high = last
            self._write(pages[low:high], first + low)

    def write_at(self, offset: int, data: memoryview) -> None:
        """Whole pages go to the disk from where they are."""
        low, high = -offset % PAGE, len(data) - (offset + len(data)) % PAGE
        if low >= high or data.readonly or (buffers.address_of(data) - offset) % PAGE:
            super().write_at(offset, data)
            return
        super().write_at(offset, data[:low])
        super().write_at(offset + high, data[high:])
        with self._lock:
            self._end = max(self._end, offset + high)
        self._write(data[low:high], offset + low)

    def _add_to_shared_page(self, position: int, page: memoryview, start: int, end: int) -> bool:
        """Add a range's part to a shared page. If that completes it, fill `page` and return True."""
        content, count = self._shared_pages.pop(position, (bytearray(PAGE), 0))
        content[start:end] = page[start:end]
        count += end - start
        if count < PAGE:
            self._shared_pages[position] = content, count
            return False
        page[:] = content
        return True

    def _write(self, data: memoryview, offset: int) -> None:
        while len(data):
            direct = self._direct
            try:
                count = system.write_at(self._file.fd, data, offset)
            except OSError as error:
                if not direct or error.errno != errno.EINVAL:
                    raise
                system.set_direct(self._file.fd, False)  # Some file systems take the flag and then refuse.
                self._direct = False
            else:
                data, offset = data[count:], offset + count
                progress.note_work()

    def commit(self) -> None:
        fd = self._file.fd
        if self._stream is not None:
            self._stream.close()
        else:
            for position, (content, _) in self._shared_pages.items():
                with buffers.scratch(PAGE) as page:
                    page[:] = content
                    self._write(page if self._direct else page[: self._end - position], position)
            os.ftruncate(fd, self._end)
        self._is_writing = False
        if self._read_only:
            os.chmod(self._file.path, stat.S_IMODE(os.fstat(fd).st_mode) & ~0o222)
        system.sync_file(fd)
        progress.note_work()
        if self._is_append_only:
            os.close(os.dup(fd))  # Such a mount finishes its upload, and tells of any failure, on a close.
        if self._file.path != self._path:
            self._publish()
        system.sync_folder(self._folder)  # The rename itself is lost in a power cut without this.
        self._file.release()

    def _publish(self) -> None:
        if sys.platform == "win32":  # It renames no open file, and replaces no read-only one.
            self._file.release()
            if self._overwrite and os.path.exists(self._path):
                os.chmod(self._path, stat.S_IWRITE)
        if self._overwrite:
            self._rename()
            return
        try:
            os.link(self._file.path, self._path)
        except OSError as error:
            if error.errno not in system.NO_LINKS:
                raise
            with_folder_locked(self._folder, self._rename_if_free)
        else:
            os.unlink(self._file.path)

    def _rename_if_free(self) -> None:
        if os.path.lexists(self._path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
        self._rename()

    def _rename(self) -> None:
        try:
            os.replace(self._file.path, self._path)
        except OSError as error:
            if error.errno not in system.UNSUPPORTED:
                raise
            raise CheckpointError(f"{self._name}: its file system cannot rename a file. {_USE_A_URL}") from error

    def abort(self, error: BaseException) -> None:
        if self._stream is not None:
            with contextlib.suppress(OSError, ValueError):
                self._stream.raw.close()  # Drops what is buffered, which must never reach a reused descriptor.
        if self._is_writing:  # After that, the file may be in its place, and must not change.
            system.make_appear(self._file.fd)
        self._file.remove()
        if isinstance(error, OSError) and error.errno and error.filename in (None, self._file.path):
            error.filename = self._name
            del error.filename2
        if isinstance(error, OSError) and error.errno in _REFUSED_ORDER and self._is_writing:
            message = f"{self._name}: its file system refused a write ({error.strerror}). {_USE_A_URL}"
            append_only_devices.add(self._device)
            raise (CheckpointError if self._is_append_only else NeedsWritesInOrder)(message) from error


class _AppendOnly(io.FileIO):
    def seekable(self) -> bool:
        return False

    def seek(self, *_: int) -> int:
        raise io.UnsupportedOperation("seek")
