"""Element types. Every dtype is a little-endian NumPy dtype, and has one name in files and messages."""

import ast
import functools
import re
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = np.ndarray[Any, Any]

_SMALL_FLOATS = frozenset(
    {"bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"}
    | {"float8_e4m3b11fnuz", "float8_e4m3", "float8_e3m4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"}
)
_FROM_ML_DTYPES = _SMALL_FLOATS | {"int2", "int4", "uint2", "uint4"}
_BY_NAME: dict[str, DType] = {
    **{name: np.dtype(name) for name in ("bool", "float16", "float32", "float64", "complex64", "complex128")},
    **{name: np.dtype(name) for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
    # Checkpoints hold these two and NumPy lacks them, so records of the same bytes stand in.
    "complex32": np.dtype([("real", "<f2"), ("imag", "<f2")]),
    "float4_e2m1fn_x2": np.dtype([("float4_e2m1fn_x2", "u1")]),
}
_NAMES = {dtype: name for name, dtype in _BY_NAME.items()}
_NUMPY_CODE = re.compile(r"[<|][USV][1-9]\d{0,8}|<[Mm]8(\[\d{0,9}[A-Za-z]{1,2}\])?")

UINT8 = _BY_NAME["uint8"]


@functools.lru_cache(maxsize=256)
def little(dtype: DType) -> DType:
    """The little-endian twin of a dtype."""
    return dtype if dtype.isnative and not dtype.names else dtype.newbyteorder("<")


@functools.lru_cache(maxsize=256)
def name_of(dtype: DType) -> str:
    """`"float32"`, `"bfloat16"`; NumPy's own code for text, dates and records. ValueError if it has none."""
    name = _NAMES.get(dtype) or (repr(dtype.descr) if dtype.names else dtype.str if is_standard(dtype) else dtype.name)
    if parse(name) != dtype:
        raise ValueError(f"unknown dtype {dtype}")
    return name


@functools.lru_cache(maxsize=256)
def parse(name: str) -> DType:
    """The inverse of `name_of`. ValueError for anything else."""
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name in _FROM_ML_DTYPES:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))  # type: ignore[no-any-return]
    try:
        if _NUMPY_CODE.fullmatch(name):
            return np.dtype(name)
        if name.startswith("[") and len(name) < 65536:
            record = np.lib.format.descr_to_dtype(ast.literal_eval(name))
            if record.itemsize and not record.hasobject:
                return record
    except (TypeError, ValueError, SyntaxError, RecursionError, MemoryError, OverflowError):
        pass
    raise ValueError(f"unknown dtype {name!r}")


def is_standard(dtype: DType) -> bool:
    """Whether NumPy knows the dtype without ml_dtypes."""
    return dtype.type.__module__ == "numpy"


@functools.lru_cache(maxsize=256)
def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" if is_standard(dtype) else dtype.name in _SMALL_FLOATS
