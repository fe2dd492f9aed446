"""NumPy's arrays, scalars and random generators."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from statekeep.adapters.base import Adapter, ArrayType, LiveBranch, ReadTarget, Refused, generator_branch
from statekeep.adapters.generators import GlobalGenerator
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import MAX_DIMENSIONS, Array, NumpyPiece
from statekeep.snapshot.dtypes import NDArray


def target_of(values: NDArray, finish: Callable[[], Any] | None = None, *, replaces: bool = False) -> ReadTarget:
    piece = NumpyPiece(values)
    return ReadTarget(Array(piece.dtype, piece.shape, (piece,)), piece, finish, replaces)


def new_array(array: Array) -> ReadTarget:
    """NumPy has every dtype that a snapshot can hold."""
    values = np.empty(array.shape, array.dtype)
    by_kind: dict[str, Callable[[], Any]] = {"scalar": lambda: values[()], "bytes": values.tobytes}
    return target_of(values, by_kind.get(array.kind, lambda: values), replaces=True)


class _NdArray(ArrayType):
    is_decided_by_class = True

    def capture(self, value: Any) -> Array:
        if type(value) is not np.ndarray and hasattr(value, "mask"):
            raise Refused("is a masked array. Save its data and its mask apart")
        array = np.asarray(value)
        try:
            dtypes.name_of(dtypes.little(array.dtype))
        except ValueError:
            raise Refused(f"is an array of dtype {array.dtype}, which has no portable bytes") from None
        if array.ndim > MAX_DIMENSIONS:
            raise Refused(f"has more than {MAX_DIMENSIONS} dimensions")
        return Array.of(array, "scalar" if isinstance(value, np.generic) else "numpy")

    def fills_in_place(self, value: Any) -> bool:
        return isinstance(value, np.ndarray) and value.flags.writeable

    def target(self, value: Any, *, copy: bool) -> ReadTarget:
        self.capture(value)  # What cannot be saved cannot be filled either.
        if self.fills_in_place(value) and not copy:
            return target_of(np.asarray(value))
        new = np.array(value)
        return target_of(new, lambda: new[()] if isinstance(value, np.generic) else new, replaces=True)


NDARRAY = _NdArray()


class _GlobalRandom(GlobalGenerator):
    seed_index = 1

    def state(self) -> dict[str, Any]:
        return {"numpy": np.random.get_state(legacy=False)}

    def set_state(self, states: dict[str, Any]) -> None:
        if "numpy" in states:
            np.random.set_state(states["numpy"])

    def draw_seed(self) -> int:
        return int(np.random.randint(1 << 31))

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        before = np.random.get_state(legacy=False)
        np.random.seed(divmod(seed, 1 << 32))
        try:
            yield
        finally:
            np.random.set_state(before)


class NumpyAdapter(Adapter):
    global_generator = _GlobalRandom()

    def array_type(self, value: Any) -> ArrayType | None:
        return NDARRAY if isinstance(value, np.ndarray | np.generic) else None

    def as_branch(self, value: Any) -> LiveBranch | None:
        if "numpy.random" not in sys.modules:  # NumPy imports it on first use, which takes a while.
            return None
        if isinstance(value, np.random.RandomState):
            return generator_branch(dict(value.get_state(legacy=False)), value.set_state)
        if isinstance(value, np.random.Generator | np.random.BitGenerator):
            bits: Any = getattr(value, "bit_generator", value)
            return generator_branch(bits.state, lambda state: setattr(bits, "state", state))
        return None

    def new_array(self, array: Array, device: Any) -> ReadTarget:
        return new_array(array)
