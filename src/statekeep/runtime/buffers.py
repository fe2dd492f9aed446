"""Page-aligned buffers that are reused, and views of memory that a framework owns."""

import contextlib
import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Iterator

BLOCK = 4 << 20
"""The unit of work and of checksums: large enough for the disk, small enough to stay in cache."""

PAGE = 4096
SECTOR = 512
"""Most disks can read straight into memory that starts at a multiple of this."""

_POOLED = BLOCK + 16 * PAGE  # A block that starts in mid-page, or that a codec framed, needs a little more.
_MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18
_WRITABLE = 0x200
_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_address_space: memoryview = _from_memory(1, sys.maxsize, _WRITABLE)
"""From address 1 on. Slicing it is several times as quick as making each view through ctypes."""
_pool: list[memoryview] = []


class _Memory(mmap.mmap):
    pinned_by = 0
    """A process ID."""
    unpin: Callable[[], None]

    def __del__(self) -> None:
        if self.pinned_by and not sys.is_finalizing() and self.pinned_by == os.getpid():
            self.unpin()


def allocate(size: int) -> memoryview:
    """Page-aligned memory, on huge pages where there are any, that a forked child does not share."""
    if sys.platform != "linux":
        return memoryview(_Memory(-1, max(size, 1)))
    huge = 2 << 20
    length = round_up(size, huge) if size > huge else max(size, 1)  # Linux aligns only whole huge pages.
    memory = _Memory(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Without the second, each fork of a loader worker would make our next write to a page copy it.
    for advice, extent in ((_MADV_HUGEPAGE, size - size % huge), (_MADV_WIPEONFORK, length)):
        with contextlib.suppress(OSError):
            memory.madvise(advice, 0, extent)
    return memoryview(memory)[: max(size, 1)]


def pin(buffer: memoryview, register: Callable[[int, int], Callable[[], None]]) -> None:
    """If the buffer is a part of one from `allocate`, pin all of that, once and until it is freed.

    `register` is given an address and a size, and returns what undoes its work.
    """
    if isinstance(memory := buffer.obj, _Memory) and not memory.pinned_by:
        memory.unpin, memory.pinned_by = register(address_of(memoryview(memory)), len(memory)), os.getpid()


def address_of(buffer: memoryview) -> int:
    """It must be writable, and not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


def touch(buffer: memoryview) -> None:
    """Have the system provide a fresh buffer's pages, which takes longer than filling them. Other threads run on."""
    ctypes.memset(address_of(buffer), 0, len(buffer))


def at_address(address: int, size: int) -> memoryview:
    """Writable memory that something else owns. Keep the owner alive for as long as the view."""
    return _address_space[address - 1 : address - 1 + size]


def prefer_huge_pages(address: int, size: int) -> None:
    """Fresh memory fills about twice as fast on huge pages. NumPy asks for them, and PyTorch does not."""
    if sys.platform == "linux" and size >= BLOCK:
        start = address + -address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), _MADV_HUGEPAGE)


@contextlib.contextmanager
def scratch(size: int) -> Iterator[memoryview]:
    """Borrow `size` page-aligned bytes."""
    if size > _POOLED:
        yield allocate(size)
        return
    try:
        buffer = _pool.pop()
    except IndexError:
        buffer = allocate(_POOLED)
    try:
        yield buffer[:size]
    finally:
        _pool.append(buffer)
