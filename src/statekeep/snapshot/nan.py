"""Find the arrays that hold a NaN."""

import functools
from collections.abc import Mapping

import numpy as np

from statekeep.runtime import threads
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array, LivePiece, Piece, StagedPiece
from statekeep.snapshot.dtypes import DType
from statekeep.snapshot.schedule import SMALL
from statekeep.snapshot.transfer import piece_size

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_SIGN_BIT = 0x8000

_Block = tuple[str, DType, Piece, int, int]
"""An array's name, its float type, one of its pieces, and an offset and a size in that."""


def names_with_nan(arrays: Mapping[str, Array]) -> list[str]:
    """Infinities do not count."""
    found: set[str] = set()
    small: list[_Block] = []
    large: list[_Block] = []
    for name, array in arrays.items():
        if (dtype := _float_part(array.dtype)) is not None:
            for piece in array.pieces:
                if (size := piece_size(array, piece)) >= SMALL:
                    large += [(name, dtype, piece, at, min(BLOCK, size - at)) for at in range(0, size, BLOCK)]
                elif size:
                    small.append((name, dtype, piece, 0, size))

    def look(block: _Block) -> None:
        name, dtype, piece, at, size = block
        if name in found:
            return
        if isinstance(piece, LivePiece) and piece.memory is not None:
            has_nan = _has_nan(piece.memory[at : at + size], dtype)
        else:
            with piece.read_temporary(at, size) as data:
                has_nan = _has_nan(data, dtype)
        if has_nan:
            found.add(name)

    threads.for_each(_suspects(small), look, 1)  # Threads would only fight over the GIL for these.
    threads.for_each(large, look)
    return sorted(found)


def _suspects(small: list[_Block]) -> list[_Block]:
    """Clear neighbours in the staging buffer with one look at them all, and return the rest."""
    suspects: list[_Block] = []
    runs: dict[tuple[int, DType, int], tuple[memoryview, int, list[_Block]]] = {}
    """By a buffer's `id`, a float type and where the run ends: the buffer, where it starts, and its members."""
    for block in small:
        _, dtype, piece, _, size = block
        if not isinstance(piece, StagedPiece):
            suspects.append(block)
            continue
        run = runs.pop((id(piece.buffer), dtype, piece.offset), None) or (piece.buffer, piece.offset, [])
        run[2].append(block)
        runs[id(piece.buffer), dtype, piece.offset + size] = run
    for (_, dtype, end), (buffer, start, members) in runs.items():
        if any(_has_nan(buffer[at : min(at + BLOCK, end)], dtype) for at in range(start, end, BLOCK)):
            suspects += members
    return suspects


@functools.lru_cache(maxsize=256)
def _float_part(dtype: DType) -> DType | None:
    """The float type that the array's bytes are made of, if there is one."""
    if dtype.kind == "c":
        return np.dtype(f"<f{dtype.itemsize // 2}")
    if dtype == dtypes.parse("complex32"):
        return np.dtype("<f2")
    return dtype if dtypes.is_float(dtype) else None


def _has_nan(data: memoryview, dtype: DType) -> bool:
    """A maximum takes one pass and no temporary array, where NumPy has it in vector instructions."""
    if dtype.itemsize >= 4:
        with np.errstate(all="ignore"):
            return bool(np.isnan(np.frombuffer(data, dtype).max()))
    if (infinity := _INFINITY_BITS.get(dtypes.name_of(dtype))) is not None:
        # A NaN's bits exceed those of the infinity of its sign.
        return bool(
            np.frombuffer(data, "<i2").max() > infinity or np.frombuffer(data, "<u2").max() > _SIGN_BIT | infinity
        )
    with np.errstate(all="ignore"):
        return bool(np.isnan(np.frombuffer(data, dtype)).any())
