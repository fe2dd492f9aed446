"""The tensors of MindSpore, SINGA, Chainer and the like, which are saved and filled by way of a NumPy copy."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from statekeep.adapters import numpy
from statekeep.adapters.base import Adapter, ArrayType, ReadTarget
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.dtypes import NDArray


class ConvertedAdapter(Adapter):
    def __init__(self, is_branch: Callable[[object], bool]) -> None:
        self._is_branch = is_branch

    def array_type(self, value: Any) -> ArrayType | None:
        cls = type(value)
        converts = any(hasattr(cls, name) for name in ("asnumpy", "copy_from_numpy", "__array__"))
        is_table = hasattr(cls, "columns")
        if (converts or _is_chainer_variable(value)) and not is_table and not self._is_branch(value):
            return _CONVERTED
        return None


class _Converted(ArrayType):
    def capture(self, value: Any) -> Array:
        return numpy.NDARRAY.capture(_to_numpy(value))

    def fills_in_place(self, value: Any) -> bool:
        return _setter(value) is not None

    def target(self, value: Any, *, copy: bool) -> ReadTarget:
        values = np.array(_to_numpy(value))
        if copy or (setter := _setter(value)) is None:
            return numpy.target_of(values, lambda: _like(value, values), replaces=True)

        def finish() -> Any:
            setter(values)
            return value

        return numpy.target_of(values, finish)


_CONVERTED = _Converted()


def _setter(value: Any) -> Callable[[NDArray], object] | None:
    """What puts new values into the tensor, if it can be changed."""
    if _is_chainer_variable(value):
        return lambda values: value.array.__setitem__(..., values)
    if hasattr(value, "copy_from_numpy"):
        return value.copy_from_numpy  # type: ignore[no-any-return]
    if method := getattr(value, "set_data", None) or getattr(value, "assign_value", None):
        return lambda values: method(_like(value, values))
    if hasattr(value, "__setitem__"):
        return lambda values: value.__setitem__(..., values)
    return None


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


def _like(value: Any, values: NDArray) -> Any:
    package = type(value).__module__.partition(".")[0]
    if package == "singa":
        return sys.modules["singa.tensor"].from_numpy(values)
    if package != "mindspore":
        return type(value)(values)
    widened = values.astype(np.float32) if values.dtype == dtypes.parse("bfloat16") else values
    return sys.modules["mindspore"].Tensor(widened, dtype=value.dtype)
