"""System calls that some platforms or file systems lack, each with its fallback."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import shutil
import stat
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any

if sys.platform != "win32":
    import fcntl

BINARY: int = getattr(os, "O_BINARY", 0)
UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOTTY})
NO_LINKS = UNSUPPORTED | {errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK}

MOST_BUFFERS = 1024

_ACCESS_LIST = "system.posix_acl_access"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_F_OFD_SETLK = 37  # A Python that was built on an old system lacks the name.
_OWN_DISKS = frozenset({b"btrfs", b"ext4", b"overlay", b"tmpfs", b"xfs", b"zfs"})

_seeking = threading.Lock()


@functools.cache
def _libc() -> Any:
    """Linux's C library, on 64-bit machines; None elsewhere."""
    if sys.platform != "linux" or sys.maxsize < 1 << 32:
        return None
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number, offset = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int64
    libc.fallocate.argtypes = [number, number, offset, offset]
    libc.mmap.argtypes, libc.mmap.restype = [pointer, size, number, number, number, offset], pointer
    libc.mincore.argtypes = [pointer, size, ctypes.c_char_p]
    libc.munmap.argtypes = [pointer, size]
    return libc


def read_at(fd: int, outs: list[memoryview], offset: int) -> int:
    """Fill up to `MOST_BUFFERS` buffers in turn. As any read, it may stop short."""
    if hasattr(os, "preadv"):
        return os.preadv(fd, outs, offset)
    with _seeking:
        os.lseek(fd, offset, os.SEEK_SET)
        data = os.read(fd, len(outs[0]))
    outs[0][: len(data)] = data
    return len(data)


def write_at(fd: int, data: memoryview, offset: int) -> int:
    if hasattr(os, "pwrite"):
        return os.pwrite(fd, data, offset)
    with _seeking:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.write(fd, data)


def set_direct(fd: int, direct: bool) -> bool:
    """Turn the page cache off or on for this descriptor. False if it cannot be turned off."""
    if not hasattr(os, "O_DIRECT"):
        return False
    try:
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT if direct else flags & ~os.O_DIRECT)
    except OSError:
        return False
    return True


def reserve(fd: int, size: int) -> None:
    """Claim disk space ahead. Not `posix_fallocate`, whose stand-in for NFS writes to every block."""
    if (libc := _libc()) and libc.fallocate(fd, 0, 0, size):
        code = ctypes.get_errno()
        if code not in UNSUPPORTED and code != errno.EINTR:
            raise OSError(code, os.strerror(code))


def is_cached(fd: int, offset: int, size: int) -> bool:
    """Whether most of this range is in the page cache. True where there is no way to tell."""
    if not (libc := _libc()):
        return True
    size += offset % mmap.PAGESIZE
    address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, offset - offset % mmap.PAGESIZE)
    if address == ctypes.c_void_p(-1).value:
        return True
    pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
    failed = libc.mincore(address, size, pages)
    libc.munmap(address, size)
    return bool(failed) or pages.raw.count(0) * 2 <= len(pages)


def sync_file(fd: int) -> None:
    if sys.platform == "darwin":
        with contextlib.suppress(OSError):  # On macOS, fsync stops at the drive's own cache.
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)


def sync_folder(path: str) -> None:
    try:
        fd = os.open(path, os.O_RDONLY)
    except PermissionError:  # Windows opens no folder, and a write-only one cannot be opened anywhere.
        return
    try:
        sync_file(fd)
    except OSError as error:
        if error.errno not in UNSUPPORTED and error.errno != errno.EBADF:
            raise
    finally:
        os.close(fd)


def make_folders(path: str) -> None:
    """Make a folder and its parents, durably."""
    if os.path.isdir(path):
        return
    parent = os.path.dirname(path)
    make_folders(parent)
    try:
        os.mkdir(path)
    except FileExistsError:
        if not os.path.isdir(path):
            raise NotADirectoryError(errno.ENOTDIR, "A file stands where a folder is needed", path) from None
    sync_folder(parent)


def exchange(first: str, second: str) -> bool:
    """Swap two files or folders in one step. False where that cannot be done, as on NFS."""
    if (rename := getattr(_libc(), "renameat2", None)) is None:
        return False
    return bool(rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0)


def remove(path: str | os.PathLike[str]) -> None:
    """A file, a link or a whole folder, if it is there."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def copy_permissions(source: str, fd: int) -> None:
    """Give a new file the owner, group, mode and access list of another, as far as is allowed."""
    if sys.platform == "win32" or not os.path.isfile(source):
        return
    with contextlib.suppress(FileNotFoundError):
        old, new = os.stat(source), os.fstat(fd)
        mode = old.st_mode & 0o777
        if not mode & 0o222:  # `read_only` is chosen for each save, so those who may read get the usual write bits.
            mode |= new.st_mode & 0o222 & (mode >> 1)
        if old.st_uid != new.st_uid:
            _if_allowed(os.chown, fd, old.st_uid, -1)
        if old.st_gid != new.st_gid and not _if_allowed(os.chown, fd, -1, old.st_gid):
            mode &= 0o707 | (mode & 0o7) << 3  # Another group gets no more than everyone had.
        elif sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.setxattr(fd, _ACCESS_LIST, os.getxattr(source, _ACCESS_LIST))
        if mode != stat.S_IMODE(os.fstat(fd).st_mode):
            _if_allowed(os.chmod, fd, mode)


def _if_allowed(call: Callable[..., object], *args: int) -> bool:
    try:
        call(*args)
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        return False
    return True


def _lock(fd: int, shared: bool) -> None:
    """Linux's lock on the open file conflicts with `lockf`'s, but survives the process closing another descriptor."""
    if sys.platform == "linux" and sys.maxsize > 1 << 32:
        whole_file = struct.pack("hhqqi4x", fcntl.F_RDLCK if shared else fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        try:
            fcntl.fcntl(fd, _F_OFD_SETLK, whole_file)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        else:
            return
    fcntl.lockf(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def try_lock(fd: int, *, shared: bool = False) -> bool | None:
    """Lock a file without waiting: False if another process has it, None if the file system has no locks."""
    try:
        if sys.platform == "win32":
            import msvcrt

            os.lseek(fd, 1 << 40, os.SEEK_SET)  # Windows' locks bar reads, so lock a byte far past the end.
            try:
                msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
            finally:
                os.lseek(fd, 0, os.SEEK_SET)
        else:
            _lock(fd, shared)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        if error.errno in UNSUPPORTED or error.errno == errno.ENOLCK:
            return None
        raise
    return True


def make_appear(fd: int) -> None:
    """Write a byte, so that a bucket behind FUSE stores the open file now: it does on a close that follows a write.

    Otherwise it stores it some time after the last close, even if it has been removed by then. This is only for Linux,
    where a close does not drop the file's lock.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.write(fd, b"\n")
        with contextlib.suppress(OSError):
            os.close(os.dup(fd))


def is_own_disk(device: int) -> bool:
    """Whether its file system is known to lie on this machine alone."""
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        number = b"%d:%d" % (os.major(device), os.minor(device))
        return any(line.split()[2] == number and line.split(b" - ")[1].split()[0] in _OWN_DISKS for line in mounts)
    return False
