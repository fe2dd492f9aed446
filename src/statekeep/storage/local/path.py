"""Paths on a local or network file system."""

import contextlib
import errno
import os
import pathlib
import stat
import time
from collections.abc import Callable, Hashable
from typing import Literal

from statekeep.runtime import progress
from statekeep.storage.base import Lock, Path, Place, exists_error, no_guard
from statekeep.storage.fileobject import StreamReader, StreamWriter
from statekeep.storage.files import Reader, Writer
from statekeep.storage.local import locks, system
from statekeep.storage.local.reader import LocalReader
from statekeep.storage.local.writer import (
    LocalWriter,
    append_only_devices,
    remove_leftovers,
    temporary_in,
    with_folder_locked,
)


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
        is_file = mode is None or stat.S_ISREG(mode)  # Not a pipe or a device.
        return is_file and not (append_only_devices and self.device() in append_only_devices)

    @property
    def shows_changes_late(self) -> bool:
        return not system.is_own_disk(self.device())

    def device(self) -> int:
        path = self.real_path
        while not os.path.exists(path) and path != os.path.dirname(path):
            path = os.path.dirname(path)
        return os.stat(path).st_dev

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

    def create(
        self, *, overwrite: bool = True, read_only: bool = False, atomic: bool = True, replaces: Place | None = None
    ) -> Writer:
        mode = self._mode()
        if mode is not None:
            if not overwrite:
                raise exists_error(self)
            if stat.S_ISDIR(mode):
                raise IsADirectoryError(errno.EISDIR, "Is a folder; name a file in it", self._given)
            if not stat.S_ISREG(mode):  # A rename would replace the pipe or the device itself.
                return StreamWriter(open(self._absolute, "wb"), owned=True)
        path = self.real_path
        old = replaces.real_path if isinstance(replaces, LocalPath) else path
        return LocalWriter(path, self._given, overwrite=overwrite, read_only=read_only, atomic=atomic, replaces=old)

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self._absolute))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._absolute)
        progress.note_work()

    def compare_and_swap(
        self, update: Callable[[bytes | None], bytes], *, read_only: bool = False, guard: Callable[[], None] = no_guard
    ) -> None:
        def swap() -> None:
            data = update(self.read_bytes() if self.kind() else None)
            guard()
            self.write_bytes(data, read_only=read_only)

        with_folder_locked(self.parent.real_path, swap)

    def modified(self) -> float:
        return os.stat(self._absolute).st_mtime

    def is_regular_file(self) -> bool:
        return os.path.isfile(self._absolute)

    def is_link(self) -> bool:
        return os.path.islink(self._absolute)

    def canonical(self) -> str:
        return self.real_path

    def file_id(self) -> Hashable:
        facts = os.stat(self._absolute)
        return (facts.st_dev, facts.st_ino) if facts.st_nlink > 1 else self._absolute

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

    def lock(self) -> Lock | None:
        system.make_folders(self.parent.real_path)
        for _ in range(3):  # A holder that is just leaving, or a clean-up, can make one try fail.
            if (held := locks.try_hold(self.real_path)) is not None:
                return locks.FolderLock(held, os.path.dirname(self._absolute), str(self.parent))
            locks.release_if_lost(self.real_path)
            time.sleep(0.02)
        return None
