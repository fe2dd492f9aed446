"""The `planes` codec: split a block by byte position, and give zstd only the planes that it can shrink.

In trained floats that is the top byte, which holds the exponent; the others are noise, and are copied.
"""

import struct
import threading
from typing import Any

import numpy as np

from statekeep.native.codecs import shuffle
from statekeep.native.codecs.base import Codec
from statekeep.runtime import buffers, copying
from statekeep.snapshot.dtypes import DType

WIDTHS = (1, 2, 4, 8)

_SAMPLE = 2048
_local = threading.local()


def width_for(dtype: DType) -> int:
    width = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
    return width if width in WIDTHS else 1


def _zstd() -> Any:
    """This thread's compressor and decompressor."""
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


class Planes(Codec):
    """A block that would not shrink is stored as it is, which its length shows. So `decode` needs its exact size."""

    name = "planes"

    def max_encoded_size(self, size: int) -> int:
        return size

    def encode(self, block: memoryview, out: memoryview) -> int:
        compress = _zstd().compress
        with buffers.scratch(len(block)) as spare:
            planes = np.frombuffer(spare, np.uint8).reshape(self.width, -1)
            shuffle.split(block, planes)
            parts = []
            for plane in planes:
                sample = plane[:: len(plane) // _SAMPLE | 1].tobytes()
                compressed = compress(plane) if len(compress(sample)) < 0.98 * len(sample) else plane.data
                parts.append(compressed if len(compressed) < len(plane) else plane.data)
            parts.insert(0, struct.pack(f"<{self.width}I", *map(len, parts)))
            position = 0
            for part in parts if sum(map(len, parts)) < len(block) else [block]:
                copying.copy(out[position : position + len(part)], part)
                position += len(part)
            return position

    def decode(self, encoded: memoryview, out: memoryview) -> int:
        if len(encoded) == len(out):
            copying.copy(out, encoded)
            return len(out)
        count = len(out) // self.width
        lengths = struct.unpack_from(f"<{self.width}I", encoded)
        position = 4 * self.width
        if position + sum(lengths) != len(encoded) or count * self.width != len(out):
            raise ValueError("the planes of a block do not add up")
        with buffers.scratch(len(out)) as spare:
            planes = []
            for byte, length in enumerate(lengths):
                plane = encoded[position : position + length]
                position += length
                if length != count:
                    plane = _inflate(plane, spare[byte * count : (byte + 1) * count])
                planes.append(np.frombuffer(plane, np.uint8))
            shuffle.join(planes, out)
        return len(out)


def _inflate(frame: memoryview, out: memoryview) -> memoryview:
    """Fill `out` exactly, and never make more than that."""
    zstd = _zstd()
    reader = zstd.reader(frame)
    try:
        if reader.readinto(out) != len(out) or reader.read(1):
            raise ValueError("a plane does not inflate to its declared size")
    except zstd.error as error:
        raise ValueError(error) from error
    return out
