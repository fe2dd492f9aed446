"""The `planes` codec: split a block by byte position, and give zstd only the planes that it can shrink.

In trained floats that is the top byte, which holds the exponent; the others are noise, and are copied.
"""

import struct
import threading
from typing import Any

import numpy as np

from statekeep.state import memory
from statekeep.state.dtypes import DType, NDArray

NAME = "planes"
WIDTHS = (1, 2, 4, 8)

_CHUNK = memory.HOT // 2
_SAMPLE = 2048
_local = threading.local()


def width_for(dtype: DType) -> int:
    width = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
    return width if width in WIDTHS else 1


def _codec() -> Any:
    if not hasattr(_local, "compress"):
        import zstandard

        # A tiny match table and long matches leave zstd little to do but entropy coding.
        tuning = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST,
            window_log=17,
            hash_log=6,
            min_match=7,
            search_log=1,
            chain_log=6,
        )
        _local.compress = zstandard.ZstdCompressor(compression_params=tuning).compress
        _local.reader = zstandard.ZstdDecompressor(max_window_size=8 << 20).stream_reader
        _local.error = zstandard.ZstdError
    return _local


def _split(block: memoryview, planes: NDArray) -> None:
    width = len(planes)
    words = np.frombuffer(block, f"<u{width}")
    step = _CHUNK // width
    for at in range(0, len(words), step):
        run = words[at : at + step]
        for byte in range(width):
            np.copyto(planes[byte, at : at + step], run >> 8 * byte if byte else run, casting="unsafe")


def _join(planes: list[NDArray], out: memoryview) -> None:
    width = len(planes)
    words = np.frombuffer(out, f"<u{width}")
    step = _CHUNK // width
    for at in range(0, len(words), step):
        run = words[at : at + step]
        run[:] = planes[-1][at : at + step]
        for plane in planes[-2::-1]:
            run <<= 8
            run |= plane[at : at + step]


def encode(block: memoryview, width: int) -> int:
    """Compress a block in place and return its new length. One that would not shrink is left as it is."""
    compress = _codec().compress
    with memory.scratch(len(block)) as spare:
        planes = np.frombuffer(spare, np.uint8).reshape(width, -1)
        _split(block, planes)
        parts = []
        for plane in planes:
            sample = plane[:: len(plane) // _SAMPLE | 1].tobytes()
            packed = compress(plane) if len(compress(sample)) < 0.98 * len(sample) else plane.data
            parts.append(packed if len(packed) < len(plane) else plane.data)
        parts.insert(0, struct.pack(f"<{width}I", *map(len, parts)))
        if sum(map(len, parts)) >= len(block):
            return len(block)
        position = 0
        for part in parts:
            memory.copy(block[position : position + len(part)], part)
            position += len(part)
        return position


def decode(stored: memoryview, width: int, out: memoryview) -> None:
    """Fill `out` exactly, and never make more. ValueError if the block does not hold that."""
    codec = _codec()
    count = len(out) // width
    lengths = struct.unpack_from(f"<{width}I", stored)
    position = 4 * width
    if position + sum(lengths) != len(stored) or count * width != len(out):
        raise ValueError("the planes of a block do not add up")
    with memory.scratch(len(out)) as spare:
        planes = []
        for byte, length in enumerate(lengths):
            plane = stored[position : position + length]
            position += length
            if length != count:
                frame, plane = codec.reader(plane), spare[byte * count : (byte + 1) * count]
                try:
                    if frame.readinto(plane) != count or frame.read(1):
                        raise ValueError("a plane does not inflate to its declared size")
                except codec.error as error:
                    raise ValueError(error) from error
            planes.append(np.frombuffer(plane, np.uint8))
        _join(planes, out)
