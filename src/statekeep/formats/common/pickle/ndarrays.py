"""NumPy's arrays, scalars and dtypes, from the records that their pickles leave."""

import math
import re
from typing import Any

import numpy as np

from statekeep.formats.common.pickle.unpickler import Global, Record
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array, check_shape
from statekeep.snapshot.dtypes import DType, NDArray


def raw_bytes(data: Any) -> bytes | bytearray:
    """Bytes, in any of the ways that the protocols write them."""
    if type(data) is Record and data.name in ("_codecs.encode", "builtins.bytes", "builtins.bytearray"):
        data = data.args[0] if data.args else b""
        if type(data) is Record and data.name == "_codecs.encode":
            data = data.args[0]
    if isinstance(data, str):
        return data.encode("latin1")
    if not isinstance(data, bytes | bytearray):
        raise ValueError("its pickle has no bytes where some belong")
    return data


def dtype(record: Any) -> DType:
    if type(record) is not Record or record.name != "numpy.dtype":
        raise ValueError("an array has no dtype")
    code, state = record.args[0], record.state
    if type(code) is Global:
        return dtypes.parse(code.name.removeprefix("ml_dtypes."))
    if not re.fullmatch(r"[biufcOSUVMm]\d{1,9}", code):
        raise ValueError(f"an array has the unknown dtype {code!r}")
    if state[2]:
        return np.dtype((dtype(state[2][0]), check_shape(state[2][1], dtypes.UINT8)))
    if state[3]:
        fields = [state[4][name] for name in state[3]]
        formats, offsets = [dtype(field[0]) for field in fields], [field[1] for field in fields]
        return np.dtype({"names": list(state[3]), "formats": formats, "offsets": offsets, "itemsize": state[5]})
    if code[0] in "Mm" and (unit := raw_bytes(state[8][1][0]).decode()) != "generic":
        code = dtypes.parse(f"<{code}[{int(state[8][1][1])}{unit}]").str[1:]
    return np.dtype("O") if code[0] == "O" else np.dtype((">" if state[1] == ">" else "<") + code)


def leaf(values: NDArray, kind: str = "numpy") -> Any:
    """Text arrays are plain values, and the rest are arrays."""
    if values.dtype.kind == "U" and (values.reshape(-1).view(values.dtype.byteorder + "u4") > 0x10FFFF).any():
        raise ValueError("a text array holds no text")
    if values.dtype.kind in "SU":
        return (np.char.decode(values, "latin1") if values.dtype.kind == "S" and values.size else values).tolist()
    dtypes.name_of(dtypes.little(values.dtype))
    return Array.of(values, kind)


def from_bytes(data: Any, kind: DType, shape: Any, fortran: bool = False) -> NDArray:
    shape, raw = check_shape(shape, kind), raw_bytes(data)
    if kind.hasobject or kind.shape or math.prod(shape) * kind.itemsize != len(raw):
        raise ValueError(f"an array of shape {shape} and dtype {kind} has {len(raw):,} bytes")
    if not len(raw) and (not kind.itemsize or kind.kind in "SU"):
        if math.prod(n or 1 for n in shape) > 1 << 16:
            raise ValueError(f"a text array of shape {shape} has no bytes")
        return np.zeros(shape, "U1")
    return np.ndarray(shape, kind, raw, order="F" if fortran else "C")


def array(record: Record) -> Any:
    """An `Array`; for an array of objects or text, its items in nested lists."""
    if record.name.endswith("_frombuffer"):
        data, kind, shape, order = record.args[:4]
        values = from_bytes(data, dtype(kind), shape, order == "F")
        return leaf(values.transpose(record.args[4]) if len(record.args) > 4 and record.args[4] else values)
    if record.name.endswith("scalar"):
        kind = dtype(record.args[0])
        return record.args[1] if kind.hasobject else leaf(from_bytes(record.args[1], kind, ()), "scalar")
    shape, kind, fortran, data = record.state[-4:]
    if dtype(kind).kind != "O":
        return leaf(from_bytes(data, dtype(kind), shape, bool(fortran)))
    if type(data) is not list or math.prod(check_shape(shape, dtypes.UINT8)) != len(data):
        raise ValueError("an array of objects does not fit its shape")
    for extent in reversed(shape[1:] if data else ()):
        data = [data[at : at + extent] for at in range(0, len(data), extent)]
    return data if shape else data[0]
