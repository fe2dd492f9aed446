"""Split a block into byte planes, and join them again."""

import functools
import struct
from collections.abc import Callable

import numpy as np

from statekeep.runtime import buffers, copying
from statekeep.snapshot.dtypes import NDArray

_CHUNK = copying.CHUNK // 2

# Blosc has no call for its shuffle alone, so the planes go to it as a chunk of its own format that is not compressed.
_HEADER = struct.Struct("<4B3i")
_VERSIONS = 2, 1
_SHUFFLED_AND_NOT_SPLIT = 0x11
_BLOSC_BLOCK = 128 << 10


def split(block: memoryview, planes: NDArray) -> None:
    width = len(planes)
    words = np.frombuffer(block, f"<u{width}")
    step = _CHUNK // width
    for at in range(0, len(words), step):
        chunk = words[at : at + step]
        for byte in range(width):
            np.copyto(planes[byte, at : at + step], chunk >> 8 * byte if byte else chunk, casting="unsafe")


def join(planes: list[NDArray], out: memoryview) -> None:
    width, done = len(planes), 0
    if width > 2 and len(out) >= _BLOSC_BLOCK and (decode := _blosc()) is not None:  # NumPy joins two as quickly.
        done = len(out) - len(out) % _BLOSC_BLOCK
        _join_with_blosc([plane[: done // width] for plane in planes], out[:done], decode)
    words = np.frombuffer(out, f"<u{width}")
    step = _CHUNK // width
    for at in range(done // width, len(words), step):
        chunk = words[at : at + step]
        chunk[:] = planes[-1][at : at + step]
        for plane in planes[-2::-1]:
            chunk <<= 8
            chunk |= plane[at : at + step]


@functools.cache
def _blosc() -> Callable[[memoryview, memoryview], object] | None:
    """It comes with the `fast` extra."""
    try:
        from numcodecs import Blosc
    except ImportError:
        return None
    return Blosc().decode  # type: ignore[no-any-return]


def _join_with_blosc(
    planes: list[NDArray], out: memoryview, decode: Callable[[memoryview, memoryview], object]
) -> None:
    """After the header come the blocks' offsets, and then each block's length and its part of every plane."""
    count, stride = len(out) // _BLOSC_BLOCK, 4 + _BLOSC_BLOCK
    first = _HEADER.size + 4 * count
    with buffers.scratch(first + count * stride) as chunk:
        _HEADER.pack_into(
            chunk, 0, *_VERSIONS, _SHUFFLED_AND_NOT_SPLIT, len(planes), len(out), _BLOSC_BLOCK, len(chunk)
        )
        np.ndarray(count, "<i4", chunk, _HEADER.size)[:] = range(first, len(chunk), stride)
        np.ndarray(count, "<i4", chunk, first, (stride,))[:] = _BLOSC_BLOCK
        part = _BLOSC_BLOCK // len(planes)
        for byte, plane in enumerate(planes):
            np.ndarray((count, part), np.uint8, chunk, first + 4 + byte * part, (stride, 1))[:] = plane.reshape(
                count, part
            )
        decode(chunk, out)
