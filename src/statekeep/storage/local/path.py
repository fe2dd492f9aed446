"""Paths on a local or network file system."""

import contextlib
import errno
import os
import pathlib
import stat
import time
from collections.abc import Callable
from typing import Literal

from statekeep.storage.base import Path, exists_error
from statekeep.storage.fileobject import StreamReader, StreamWriter
from statekeep.storage.files import Reader, Writer
from statekeep.storage.local import locks, system
from statekeep.storage.local.reader import LocalReader
from statekeep.storage.local.writer import LocalWriter, folder_lock, remove_leftovers, temporary_in


class LocalPath(Path):
    has_locks = has_rename = has_cheap_listing = keeps_open_files = True

    def __init__(self, path: str, absolute: str | None = None) -> None:
        if not path:
            raise FileNotFoundError(errno.ENOENT, "The path is empty", path)
        self.spelled_as_folder = path.endswith(("/", os.sep))
        self._given = path.rstrip("/" + os.sep) or path
        # Fixed now, so that a change of directory does not move a write that is under way.
        self._absolute = absolute or (self._given if os.path.isabs(path) else f"{os.getcwd()}/{self._given}")
        self.name = os.path.basename(self._given)

    def __str__(self) -> str:
        return self._given

    def for_users(self) -> pathlib.Path:
        return pathlib.Path(self._given)

    @property
    def has_random_writes(self) -> bool:
        mode = self._mode()
        return mode is None or stat.S_ISREG(mode)  # Not a pipe or a device.

    @property
    def real_path(self) -> str:
        return os.path.realpath(self._absolute)

    @property
    def parent(self) -> "LocalPath":
        return LocalPath(os.path.dirname(self._given) or ".", os.path.dirname(self._absolute))

    def _child(self, name: str) -> "LocalPath":
        given = name if self._given == "." else os.path.join(self._given, name)
        return LocalPath(given, os.path.join(self._absolute, name))

    def _mode(self) -> int | None:
        try:
            return os.stat(self._absolute).st_mode
        except (FileNotFoundError, NotADirectoryError):
            return None

    def kind(self) -> Literal["file", "folder"] | None:
        mode = self._mode()
        return None if mode is None else "folder" if stat.S_ISDIR(mode) else "file"

    def open(self) -> Reader:
        mode = self._mode()
        if mode is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self._given)
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self._given)
        if stat.S_ISFIFO(mode):
            with open(self._absolute, "rb") as pipe:
                return StreamReader(pipe, self._given)
        return LocalReader(self._absolute, self._given)

    def create(self, *, overwrite: bool = True, read_only: bool = False, atomic: bool = True) -> Writer:
        mode = self._mode()
        if mode is not None:
            if not overwrite:
                raise exists_error(self)
            if stat.S_ISDIR(mode):
                raise IsADirectoryError(errno.EISDIR, "Is a folder; name a file in it", self._given)
            if not stat.S_ISREG(mode):  # A rename would replace the pipe or the device itself.
                return StreamWriter(open(self._absolute, "wb"), owned=True)
        return LocalWriter(self.real_path, self._given, overwrite=overwrite, read_only=read_only, atomic=atomic)

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self._absolute))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._absolute)

    def compare_and_swap(self, update: Callable[[bytes | None], bytes], *, read_only: bool = False) -> None:
        with folder_lock(self.parent.real_path):
            self.write_bytes(update(self.read_bytes() if self.kind() else None), read_only=read_only)

    def link_to(self, source: Path) -> bool:
        if not isinstance(source, LocalPath):
            return False
        try:
            os.link(source.real_path, self._absolute)
        except OSError as error:
            if error.errno in system.NO_LINKS or error.errno == errno.ENOENT:
                return False
            raise
        self.parent.sync()
        return True

    def create_marker(self) -> Callable[[], None]:
        system.make_folders(self.parent.real_path)
        return locks.hold_unseen(self.real_path, temporary_in(self.parent.real_path)).release

    def is_abandoned(self) -> bool:
        return locks.is_abandoned(self.real_path)

    def remove_if_empty(self) -> None:
        remove_leftovers(self.real_path)
        with contextlib.suppress(OSError):
            os.rmdir(self._absolute)

    def sync(self) -> None:
        system.sync_folder(self._absolute)

    def lock(self) -> Callable[[], None] | None:
        system.make_folders(self.parent.real_path)
        for _ in range(3):  # A holder that is just leaving, or a clean-up, can make one try fail.
            if (held := locks.try_hold(self.real_path)) is not None:
                return held.remove
            time.sleep(0.02)
        return None
