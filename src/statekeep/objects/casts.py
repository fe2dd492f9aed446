"""Make a stored entry of another type, shape or dtype into an array that can fill one of the target's."""

import numpy as np

from statekeep.adapters.base import DoesNotFit
from statekeep.snapshot import composites, dtypes
from statekeep.snapshot.arrays import Array, converted
from statekeep.snapshot.dtypes import DType
from statekeep.snapshot.tree import Node


def fitted(stored: Node, wanted: Array, *, exact_types: bool, is_in_model: bool, is_weight: bool) -> Array:
    """The result has the wanted shape, and is cast as it is read. Raises `DoesNotFit`."""
    if found := composites.description(stored):
        raise DoesNotFit(f"{found} in the file, an ordinary array of shape {wanted.shape} in the target")
    if type(stored) is not Array:
        return _from_number(stored, wanted)
    array = _in_shape(stored, wanted, exact_types=exact_types, is_in_model=is_in_model)
    if array.dtype != wanted.dtype and not (dtypes.is_float(array.dtype) and dtypes.is_float(wanted.dtype)):
        _check_cast(array, wanted.dtype, is_in_model=is_in_model, is_weight=is_weight)
    return array


def _in_shape(stored: Array, wanted: Array, *, exact_types: bool, is_in_model: bool) -> Array:
    if stored.shape == wanted.shape:
        return stored
    # Some formats have no arrays without dimensions, and nor had the first versions of PyTorch.
    may_lack_scalars = not exact_types or (is_in_model and not wanted.shape)
    if not (may_lack_scalars and stored.shape == (1,) and _is_one_number(wanted)):
        raise DoesNotFit(f"shape {stored.shape} in the file, {wanted.shape} in the target")
    return Array(stored.dtype, wanted.shape, stored.pieces)


def _check_cast(stored: Array, dtype: DType, *, is_in_model: bool, is_weight: bool) -> None:
    reason = f"dtype {dtypes.name_of(stored.dtype)} in the file, {dtypes.name_of(dtype)} in the target"
    if not (is_in_model and _is_number(stored.dtype) and _is_number(dtype)):
        raise DoesNotFit(reason)
    if is_weight and stored.dtype in (np.int8, np.uint8) and dtypes.is_float(dtype):
        raise DoesNotFit(f"{reason}; it may be quantized")
    if (stored.dtype.kind == "c" and dtype.kind != "c") or not _is_exact(stored, dtype):
        raise DoesNotFit(f"{reason}; a cast would change its values")


def _from_number(stored: Node, wanted: Array) -> Array:
    if _is_one_number(wanted) and type(stored) in (bool, int, float):
        with np.errstate(all="ignore"):
            values = np.full(wanted.shape, stored).astype(wanted.dtype)
        if dtypes.is_float(wanted.dtype) or values.item() == stored:
            return Array.of(values)
    raise DoesNotFit(f"a plain value in the file, an array of shape {wanted.shape} in the target")


def _is_one_number(array: Array) -> bool:
    return array.nbytes == array.dtype.itemsize


def _is_number(dtype: DType) -> bool:
    return dtype.kind in "biuc" or dtypes.is_float(dtype)


def _is_exact(stored: Array, dtype: DType) -> bool:
    """Comparing in a wide type misses a rounded integer, and casting back misses one that wrapped around."""
    stored.check()
    wide = np.complex128 if dtype.kind == "c" else np.float64
    for block in stored.blocks():
        values = np.frombuffer(block, stored.dtype)
        with np.errstate(all="ignore"):
            cast = converted(values, dtype).astype(dtype)
            back = (cast if stored.dtype.kind == "c" else cast.real).astype(stored.dtype)
        if not np.array_equal(cast.astype(wide), values.astype(wide)) or not np.array_equal(back, values):
            return False
    return True
