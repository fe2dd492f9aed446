"""Files that show, by a lock, that the process which made them is alive.

A POSIX lock belongs to a process, and goes when it closes any descriptor of the file. So a registry tells
threads apart, and a file that this process holds is never opened a second time.
"""

import contextlib
import os
import sys
import threading
import time

from statekeep.storage.base import DAY
from statekeep.storage.local import system

_held: set[str] = set()
_guard = threading.Lock()


def _forget() -> None:
    global _guard
    _guard = threading.Lock()
    _held.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


class HeldFile:
    """An open, locked file. Paths given to this module are real paths."""

    def __init__(self, path: str, fd: int) -> None:
        self.path = path
        self.fd = fd
        self._pid = os.getpid()

    def release(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0 and self._pid == os.getpid():
            try:
                os.close(fd)
            finally:
                _held.discard(self.path)

    def remove(self) -> None:
        """Unlink and release. A file that cannot be removed is left for a later clean-up."""
        if self._pid == os.getpid():
            if sys.platform == "win32":
                self.release()
            with contextlib.suppress(OSError):
                os.unlink(self.path)
            with contextlib.suppress(OSError):
                self.release()


def try_hold(path: str) -> HeldFile | None:
    """Create or open a file and lock it. None if someone else has it, or has just removed it."""
    with _guard:
        if path in _held:
            return None
        _held.add(path)
    fd, taken = -1, False
    try:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | system.BINARY, 0o666)
        with contextlib.suppress(FileNotFoundError):
            taken = system.try_lock(fd) is not False and os.path.samestat(os.fstat(fd), os.stat(path))
    finally:
        if not taken:
            if fd >= 0:
                os.close(fd)
            _held.discard(path)
    return HeldFile(path, fd) if taken else None


def hold(path: str) -> HeldFile:
    while (held := try_hold(path)) is None:
        time.sleep(0.002)
    return held


def hold_new(path: str) -> HeldFile:
    """`hold` for a name that nothing else uses. If that fails, no file is left."""
    try:
        return hold(path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise


def hold_unseen(path: str, temporary: str) -> HeldFile:
    """Create a file that is locked from the moment that its name can be seen, so it never looks abandoned."""
    if sys.platform == "win32":  # It renames no open file.
        return hold(path)
    held = hold_new(temporary)
    with _guard:
        _held.add(path)
    try:
        os.rename(temporary, path)
    except BaseException:
        held.remove()
        _held.discard(path)
        raise
    held.path = path
    _held.discard(temporary)
    return held


def is_abandoned(path: str, *, remove: bool = False) -> bool:
    """Whether no live process holds the file. With `remove`, it goes while no one can take it."""
    with _guard:
        if path in _held:
            return False
        try:
            fd = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        except OSError:
            return False
        try:
            free = system.try_lock(fd, shared=True)
            if free is None:
                free = time.time() - os.fstat(fd).st_mtime > DAY
            if free and remove and sys.platform != "win32":
                os.unlink(path)
        finally:
            os.close(fd)
        if free and remove and sys.platform == "win32":
            os.unlink(path)
        return free
