"""Files that show, by a lock, that the process which made them is alive.

On Linux a lock belongs to its open file, so a forked child must let go of it. Elsewhere it belongs to the process, and
goes when that closes any descriptor of the file. So a registry tells threads apart, and a file that this process holds
is never opened here a second time.
"""

import contextlib
import gc
import os
import sys
import time
import weakref
from collections.abc import Iterator

from statekeep.errors import CheckpointError
from statekeep.storage import owner
from statekeep.storage.base import DAY, Lock
from statekeep.storage.local import system

_held: "dict[str, weakref.ref[HeldFile]]" = {}


class HeldFile:
    """An open, locked file. Paths given to this module are real paths."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.fd = -1
        self._pid = os.getpid()
        self._entry = weakref.ref(self)

    def register(self) -> bool:
        """False if another thread has the path."""
        return _held.setdefault(self.path, self._entry) is self._entry

    def _unregister(self, path: str) -> None:
        if _held.get(path) is self._entry:
            del _held[path]

    def rename(self, path: str) -> None:
        old, self.path = self.path, path
        self.register()
        try:
            os.rename(old, path)
        except BaseException:
            self.path, old = old, path
            raise
        finally:
            self._unregister(old)

    def is_at_its_path(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.fd), os.stat(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def release(self) -> None:
        fd, self.fd = self.fd, -1
        try:
            if fd >= 0 and self._pid == os.getpid():
                os.close(fd)
        finally:
            self._unregister(self.path)

    def remove(self) -> None:
        """Unlink and release. A file that cannot be removed is left for a later clean-up."""
        if self._pid == os.getpid():
            if sys.platform == "win32":
                self.release()
            with contextlib.suppress(OSError):
                os.unlink(self.path)
            with contextlib.suppress(OSError):
                self.release()

    def __del__(self) -> None:
        """Ctrl-C can come between taking a file and arranging to release it."""
        with contextlib.suppress(Exception):
            self.release()


def _let_go_in_child() -> None:
    """Otherwise a killed job's loader workers would keep its locks. The numbers stay taken, for what still has them."""
    for entry in list(_held.values()):
        if (held := entry()) is not None and held.fd >= 0:
            with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), held.fd, inheritable=False)
    _held.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)


def try_hold(path: str) -> HeldFile | None:
    """Create or open a file and lock it. None if someone else has it, or has just removed it."""
    held, is_taken = HeldFile(path), False
    try:
        if held.register():
            held.fd = os.open(path, os.O_RDWR | os.O_CREAT | system.BINARY, 0o666)
            is_taken = system.try_lock(held.fd) is not False and held.is_at_its_path()
    finally:
        if not is_taken:
            held.release()
    return held if is_taken else None


def release_if_lost(path: str) -> None:
    """If Ctrl-C cuts a release short, this process may have the file only through garbage."""
    if path in _held:
        gc.collect()


def hold(path: str) -> HeldFile:
    while (held := try_hold(path)) is None:
        time.sleep(0.002)
    return held


def hold_new(path: str) -> HeldFile:
    """`hold` for a name that nothing else uses. If that fails, no file is left."""
    try:
        return hold(path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise


def hold_unseen(path: str, temporary: str) -> HeldFile:
    """Create a file that is locked from the moment that its name can be seen, so it never looks abandoned."""
    if sys.platform == "win32":  # It renames no open file.
        return hold(path)
    held = hold_new(temporary)
    try:
        system.make_appear(held.fd)
        held.rename(path)
    except BaseException:
        held.remove()
        raise
    return held


def is_abandoned(path: str, *, remove: bool = False) -> bool:
    """Whether the file's maker has surely let go of it. With `remove`, it goes while no one can take it."""
    is_live = owner.may_be_another_live_process(path)
    with _inspecting(path) as file:
        if file is None:
            return False
        is_old = time.time() - os.fstat(file.fd).st_mtime > DAY
        if is_live and not is_old:
            return False
        is_free = system.try_lock(file.fd, shared=True)
        if is_free is None:  # There are no locks here.
            is_free = is_old or is_live is False
        if is_free and remove:
            file.remove()
        return is_free


@contextlib.contextmanager
def _inspecting(path: str) -> Iterator[HeldFile | None]:
    """The file, open and not locked. None if this process holds it, or it cannot be opened."""
    file = HeldFile(path)
    try:
        if file.register():
            with contextlib.suppress(OSError):
                file.fd = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        yield file if file.fd >= 0 else None
    finally:
        file.release()


class FolderLock(Lock):
    def __init__(self, held: HeldFile, folder: str, shown: str) -> None:
        """`folder` is the path that the holder writes through, which may pass through links."""
        self._held, self._folder, self._shown = held, folder, shown
        system.make_appear(held.fd)
        self._identity = os.stat(folder)
        # While the folder is open, no new one can get its inode number.
        self._open_folder = HeldFile(folder)
        with contextlib.suppress(PermissionError):
            self._open_folder.fd = os.open(folder, os.O_RDONLY)

    def check(self) -> None:
        if not os.path.isdir(self._folder) or not os.path.samestat(os.stat(self._folder), self._identity):
            raise CheckpointError(
                f"{self._shown} was moved, removed or replaced while this job was using it, so nothing more is saved "
                "there. Move it back, or give the job the folder's new path, and start it again."
            )
        if not self._held.is_at_its_path():  # Only the lock file is gone, as after a purge of old files.
            self._held.release()
            if (held := try_hold(self._held.path)) is None:
                raise CheckpointError(f"{self._shown} has been taken by another job, since its lock file was removed.")
            self._held = held

    def release(self) -> None:
        with contextlib.suppress(OSError):
            if self._held.is_at_its_path():
                self._held.remove()
            self._held.release()
        with contextlib.suppress(OSError):
            self._open_folder.release()
