"""Notice the finite values that a cast to a narrower float cannot hold, as they are read."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from statekeep.errors import listing, warn
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array, ManyPieces, Piece, converted
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.dtypes import DType, NDArray

_Look: TypeAlias = Callable[[NDArray], None]


@functools.cache
def _largest(dtype: DType) -> float:
    if dtypes.is_standard(dtype):
        return float(np.finfo(dtype).max)
    import ml_dtypes

    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


class Overflows:
    """The watch of one operation over the arrays that it casts."""

    def __init__(self) -> None:
        self._found: dict[str, str] = {}

    def watched(self, name: str, array: Array, dtype: DType) -> Array:
        """The same array, not yet cast."""
        are_floats = dtypes.is_float(array.dtype) and dtypes.is_float(dtype)
        if not are_floats or _largest(array.dtype) <= _largest(dtype):
            return array
        look = functools.partial(self._look, name, dtype)
        return Array(array.dtype, array.shape, _WatchedPieces(name, array, look), array.kind)

    def _look(self, name: str, dtype: DType, values: NDArray) -> None:
        values = values if values.itemsize >= 4 else values.astype(np.float32)  # NumPy is slow at the others.
        if name in self._found or -_largest(dtype) <= values.min(initial=0) <= values.max(initial=0) <= _largest(dtype):
            return
        with np.errstate(all="ignore"):
            beyond = values[np.isfinite(values) & (np.abs(values) > _largest(dtype))]
            cast = converted(beyond, dtype).astype(dtype).astype(np.float64)
            # One that is only just beyond is rounded to the largest. Types with no infinity give that, or NaN, for all.
            lost = beyond[~(np.abs(cast - beyond) <= np.abs(beyond) / 8)]
        if len(lost):
            self._found[name] = f"has {lost[0]:.6g}, and {dtypes.name_of(dtype)} ends at {_largest(dtype):.6g}"

    def warn(self, where: str, way_out: str) -> None:
        """Once the arrays have been read."""
        if found := sorted(self._found.items()):
            warn(f"{where} has values that overflowed when they were cast. {way_out}\n{listing(found)}")


class _WatchedPieces(ManyPieces):
    def __init__(self, name: str, array: Array, look: _Look) -> None:
        self._name, self._array, self._look = name, array, look

    def __len__(self) -> int:
        return len(self._array.pieces)

    def __getitem__(self, position: Any) -> Any:
        return _Watched(self._name, self._array.pieces[position], self._array.dtype, self._look)

    def near(self, wanted: Box) -> Sequence[Piece]:
        return [_Watched(self._name, piece, self._array.dtype, self._look) for piece in self._array.pieces_in(wanted)]


class _Watched(Piece):
    __slots__ = ("_dtype", "_inner", "_look", "name")

    def __init__(self, name: str, inner: Piece, dtype: DType, look: _Look) -> None:
        self.name, self.box, self._inner, self._dtype, self._look = name, inner.box, inner, dtype, look

    @property
    def read_queue(self) -> object:
        return self._inner.read_queue

    def check(self) -> None:
        self._inner.check()

    def read_into(self, offset: int, out: memoryview) -> None:
        """A cast reads whole elements."""
        self._inner.read_into(offset, out)
        self._look(np.frombuffer(out, self._dtype))
