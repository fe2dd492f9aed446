"""`Shard`: the mark on an array that the program has cut out of a larger one by hand."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from statekeep.adapters.base import Adapter, ArrayType, ReadTarget, Refused
from statekeep.adapters.placements import Placement
from statekeep.snapshot.arrays import MAX_DIMENSIONS, Array
from statekeep.snapshot.boxes import Shape

T = TypeVar("T")


class Shard(Generic[T]):
    """Marks an array as this rank's part of a larger one, which is what the checkpoint holds.

    The ranks' parts must cover the larger array, and several ranks may hold the same part. A restore fills the part
    that its target marks, however the array was cut when it was saved. If the array is a PyTorch optimizer's
    parameter, the slots that have its shape are cut in the same way.

    Args:
        value: A NumPy, PyTorch or JAX array, kept as `.value`. A restore fills it in place, or replaces `.value` if
            it cannot be changed.
        shape: The larger array's.
        start: The index, in the larger array, of the first element of `value`, which is a box of it.
        flat_start: In place of `start`, for a `value` with one axis: where it begins in the flattened larger array.

    Raises:
        TypeError: `value` is no array, or a position is no integer.
        ValueError: Neither `start` nor `flat_start` is given, or both are, or `value` does not fit at that place.

    Example:
        ```python
        import numpy as np

        sk.save({"table": np.arange(12).reshape(6, 2)}, "table.safetensors")
        rows = sk.Shard(np.zeros((2, 2), int), shape=(6, 2), start=(4, 0))
        sk.restore({"table": rows}, "table.safetensors")
        assert rows.value.tolist() == [[8, 9], [10, 11]]
        ```
    """

    value: T

    def __init__(
        self, value: T, *, shape: Sequence[int], start: Sequence[int] | None = None, flat_start: int | None = None
    ) -> None:
        if not _is_array(value):
            raise TypeError(f"A Shard's value must be a NumPy, PyTorch or JAX array, not a {type(value).__name__}.")
        if (start is None) == (flat_start is None):
            raise ValueError("A Shard takes either start, for a box, or flat_start, for a range of the flat array.")
        self.value = value
        self._view_of: tuple[Any, slice] | None = None
        self._placement = Placement(
            _integers("shape", shape),
            None if start is None else _integers("start", start),
            None if flat_start is None else _integer("flat_start", flat_start),
        )
        if fault := _fault(self):
            raise ValueError(f"This Shard {fault}.")

    @property
    def shape(self) -> Shape:
        """The larger array's."""
        return self._placement.shape

    @property
    def start(self) -> Shape | None:
        """None for a flat range."""
        return self._placement.start

    @property
    def flat_start(self) -> int | None:
        """None for a box."""
        return self._placement.flat_start

    @property
    def dtype(self) -> Any:
        """That of `value`."""
        return getattr(self.value, "dtype", None)

    @property
    def nbytes(self) -> int:
        """Those of `value`."""
        return getattr(self.value, "nbytes", 0)

    def __repr__(self) -> str:
        place = f"flat_start={self.flat_start}" if self.start is None else f"start={self.start}"
        return f"Shard({self.value!r}, shape={self.shape}, {place})"


def placement_of(shard: Shard[Any]) -> Placement:
    return shard._placement  # noqa: SLF001 - our own class


def note_view(shard: Shard[Any], trained: Any, index: slice) -> None:
    shard._view_of = trained, index  # noqa: SLF001 - our own class


def view_of(shard: Shard[Any]) -> tuple[Any, slice | None]:
    """The array that training changes, and which slice of it the shard's value is, if not all."""
    return shard._view_of or (shard.value, None)  # noqa: SLF001 - our own class


def marked_like(shard: Shard[Any], value: T) -> Shard[T]:
    return Shard(value, shape=shard.shape, start=shard.start, flat_start=shard.flat_start)


def unmarked(value: Any) -> Any:
    return value.value if isinstance(value, Shard) else value


def is_all_elsewhere(shard: Shard[Any]) -> bool:
    """Whether the larger array has elements, and this part has none of them."""
    return 0 in shard.value.shape and 0 not in shard.shape


def _is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, Shard)


def _integer(what: str, number: Any) -> int:
    try:
        found = operator.index(number)
    except TypeError:
        raise TypeError(f"A Shard's {what} has {number!r} where it needs an integer.") from None
    if found < 0:
        raise ValueError(f"A Shard's {what} cannot be negative, and has {found}.")
    return found


def _integers(what: str, numbers: Any) -> Shape:
    try:
        items = tuple(numbers)
    except TypeError:
        raise TypeError(f"A Shard's {what} must have an integer for each axis, and is {numbers!r}.") from None
    return tuple(_integer(what, number) for number in items)


def _fault(shard: Shard[Any]) -> str | None:
    """It completes "This Shard ..."."""
    own, shape, start = tuple(shard.value.shape), shard.shape, shard.start
    if len(shape) > MAX_DIMENSIONS:
        return f"has more than {MAX_DIMENSIONS} dimensions"
    if start is not None:
        if not len(own) == len(start) == len(shape):
            return f"needs as many axes in its value's shape {own} and in its start {start} as in its shape {shape}"
        fits = all(a + n <= end for a, n, end in zip(start, own, shape, strict=True))
        return None if fits else f"has a value of shape {own} at {start}, which reaches outside its shape {shape}"
    if len(own) != 1:
        return f"has a flat_start, so its value needs one axis, and has shape {own}. Flatten it, or give start"
    if (shard.flat_start or 0) + own[0] > math.prod(shape):
        return (
            f"has {own[0]} elements from {shard.flat_start} on, and its shape {shape} has {math.prod(shape)} in all. "
            "Slice any padding off"
        )
    return None if shape or own[0] else "holds nothing of an array with no axes. Leave it out on this rank"


class ShardAdapter(Adapter):
    def __init__(self, array_type: Callable[[Any], ArrayType | None]) -> None:
        self._type = _ShardType(array_type)

    def array_type(self, value: Any) -> ArrayType | None:
        return self._type if isinstance(value, Shard) else None


class _ShardType(ArrayType):
    is_decided_by_class = True
    needs_group_to_restore = False

    def __init__(self, array_type: Callable[[Any], ArrayType | None]) -> None:
        self._array_type = array_type

    def _inner(self, shard: Shard[Any]) -> ArrayType:
        """The program may have given `value` another array since it was checked."""
        inner = self._array_type(shard.value) if _is_array(shard.value) else None
        if inner is None or inner.has_parts(shard.value):
            raise Refused(f"is a Shard of a {type(shard.value).__name__} that is no dense array. Convert that first")
        if fault := _fault(shard):
            raise Refused(f"is a Shard that {fault}")
        return inner

    def identity(self, value: Shard[Any]) -> Hashable:
        inner = self._inner(value)
        return (inner.identity(value.value), placement_of(value)) if inner.fills_in_place(value.value) else id(value)

    def capture(self, value: Shard[Any]) -> Array:
        return placement_of(value).of(self._inner(value).capture(value.value))

    def fills_in_place(self, value: Shard[Any]) -> bool:
        return True  # The mark stays, even where its array is replaced.

    def is_on_host(self, value: Shard[Any]) -> bool:
        return (inner := self._array_type(value.value)) is None or inner.is_on_host(value.value)

    def traits(self, value: Shard[Any]) -> str:
        return inner.traits(value.value) if (inner := self._array_type(value.value)) else ""

    def target(self, value: Shard[Any], *, copy: bool) -> ReadTarget:
        local = self._inner(value).target(value.value, copy=copy)

        def finish() -> Shard[Any]:
            filled = local.finish() if local.finish else value.value
            if copy:
                return marked_like(value, filled)
            value.value = filled
            return value

        return as_part(local, value)._replace(finish=local.finish and finish, replaces=copy)


def as_part(local: ReadTarget, shard: Shard[Any]) -> ReadTarget:
    """The target for the larger array, of which `local` is the part that the shard marks."""
    array = placement_of(shard).of(local.array)
    return ReadTarget(array, array.pieces[0], local.finish, local.replaces)  # type: ignore[arg-type]
