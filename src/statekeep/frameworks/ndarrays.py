"""NumPy's arrays, and the tensors of other frameworks that convert to them."""

import sys
from typing import Any

import numpy as np

from statekeep.frameworks.base import ArrayType, Refused, Target
from statekeep.state import dtypes
from statekeep.state.arrays import MAX_DIMENSIONS, Array, NumpyPiece
from statekeep.state.dtypes import NDArray


def _capture(value: Any) -> Array:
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


def target_of(values: NDArray, finish: Any = None, *, replaces: bool = False) -> Target:
    piece = NumpyPiece(values)
    return Target(Array(piece.dtype, piece.shape, (piece,)), piece, finish, replaces)


def _target(value: Any, fresh: bool) -> Target:
    _capture(value)
    if isinstance(value, np.ndarray) and value.flags.writeable and not fresh:
        return target_of(np.asarray(value))
    new = np.array(value)
    return target_of(new, lambda: new[()] if isinstance(value, np.generic) else new, replaces=True)


def new(array: Array, device: object = None) -> Target:
    values = np.empty(array.shape, array.dtype)
    finish = {"scalar": lambda: values[()], "bytes": values.tobytes}.get(array.kind, lambda: values)
    return target_of(values, finish, replaces=True)


NUMPY = ArrayType(id, _capture, _target)


def converts(value: object) -> bool:
    """Whether this is a tensor of MindSpore, SINGA, Chainer or the like."""
    known = any(hasattr(type(value), name) for name in ("asnumpy", "copy_from_numpy", "__array__"))
    return (known or _is_chainer_variable(value)) and not hasattr(type(value), "columns")


def _is_chainer_variable(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("chainer"), "Variable", ()))


def _to_numpy(value: Any) -> NDArray:
    if hasattr(value, "asnumpy"):
        if str(getattr(value, "dtype", "")) == "BFloat16":  # MindSpore's own conversion fails with NumPy 2.
            return np.frombuffer(value.get_bytes(), dtypes.parse("bfloat16")).reshape(value.shape)
        return np.asarray(value.asnumpy())
    if _is_chainer_variable(value):
        return np.asarray(value.array)
    if hasattr(value, "copy_from_numpy") and not hasattr(value, "__array__"):
        convert = getattr(value, "to_numpy", None)
        return np.asarray(convert() if convert else sys.modules[type(value).__module__].to_numpy(value))
    return np.asarray(value)


def _converted_target(value: Any, fresh: bool) -> Target:
    values = np.array(_to_numpy(value))
    methods = ("copy_from_numpy", "set_data", "assign_value", "__setitem__")
    method = next((name for name in methods if hasattr(value, name)), None)
    if fresh or not (method or _is_chainer_variable(value)):
        return target_of(values, lambda: _like(value, values), replaces=True)

    def finish() -> Any:
        if _is_chainer_variable(value):
            value.array[...] = values
        elif method == "__setitem__":
            value[...] = values
        else:
            getattr(value, str(method))(values if method == "copy_from_numpy" else _like(value, values))
        return value

    return target_of(values, finish)


def _like(value: Any, values: NDArray) -> Any:
    package = type(value).__module__.partition(".")[0]
    if package == "singa":
        return sys.modules["singa.tensor"].from_numpy(values)
    if package != "mindspore":
        return type(value)(values)
    widened = values.astype(np.float32) if values.dtype == dtypes.parse("bfloat16") else values
    return sys.modules["mindspore"].Tensor(widened, dtype=value.dtype)


CONVERTED = ArrayType(id, lambda value: _capture(_to_numpy(value)), _converted_target)
