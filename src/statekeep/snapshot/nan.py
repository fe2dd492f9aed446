"""Find the arrays that hold a NaN."""

from collections.abc import Mapping

import numpy as np

from statekeep.runtime import threads
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array, LivePiece, Piece
from statekeep.snapshot.dtypes import DType
from statekeep.snapshot.transfer import SMALL, piece_size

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
                size = piece_size(array, piece)
                blocks = [(name, dtype, piece, at, min(BLOCK, size - at)) for at in range(0, size, BLOCK)]
                (small if size < SMALL else large).extend(blocks)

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

    threads.for_each(small, look, 1)  # Threads would only fight over the GIL for these.
    threads.for_each(large, look)
    return sorted(found)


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
