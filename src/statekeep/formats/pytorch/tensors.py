"""PyTorch's tensors and plain values, from the records that their pickles leave."""

import functools
import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from statekeep.errors import FormatError
from statekeep.formats.pickles import ndarrays
from statekeep.formats.pickles.inert import Global, Record
from statekeep.formats.pickles.interpreter import Interpreter, Rule, WithSiblings
from statekeep.formats.pieces import LazyPiece, check_expansion, view_of
from statekeep.state import dtypes
from statekeep.state.arrays import Array, Piece, check_shape
from statekeep.state.dtypes import DType, NDArray
from statekeep.state.values import Tagged
from statekeep.storage.fileobject import StreamReader

STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_READ_ONLY = {"QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32", "Untyped": "uint8"}


class Storage:
    """Raw bytes that tensors are views of. `piece` takes the offset at which its reader will stop."""

    def __init__(self, dtype: DType, count: Any) -> None:
        self.dtype = dtype
        self.size = check_shape([count], dtype)[0] * dtype.itemsize
        self.piece: Callable[[int], Piece] | None = None
        self.big_endian = False
        self.views: dict[Any, Array] = {}


def storage_dtype(cls: Any, where: str) -> DType:
    stem = cls.name.rpartition(".")[2].removesuffix("Storage")
    if stem not in STORAGES and stem not in _READ_ONLY:
        raise FormatError(f"{where} holds a {cls.name!r}, which statekeep does not read.")
    return dtypes.parse(STORAGES.get(stem) or _READ_ONLY[stem])


def storage_record(storage: Storage, first: int = 0) -> Record:
    """What stands for a storage in the pickle. Very old files refer to parts of one, from element `first`."""
    return Record("torch storage", (storage, first))


def dtype_named(name: str) -> DType | None:
    try:
        return dtypes.parse(name[6:]) if name.startswith("torch.") and name[6:].isidentifier() else None
    except ValueError:
        return None


def _flip(values: NDArray, *, negate: bool, conjugate: bool) -> NDArray:
    if values.dtype.names:  # complex32, which NumPy cannot compute with.
        values["real"], values["imag"] = (
            -values["real"] if negate else values["real"],
            -values["imag"] if negate != conjugate else values["imag"],
        )
        return values
    values = np.conj(values) if conjugate else values
    return -values if negate else values


def _view(it: Interpreter, args: tuple[Any, ...], dtype: DType | None = None, flags: Any = None) -> Array:
    holder, offset, size, stride = args[:4]
    if holder.name == "torch.storage._load_from_bytes":
        holder = _nested_storage(it, holder)
    storage, first = holder.args
    dtype = dtype or storage.dtype
    shape, strides = check_shape(_sizes(size), dtype), tuple(_sizes(stride))
    negate, conjugate = (bool((flags or {}).get(flag)) for flag in ("neg", "conj"))
    if (negate or conjugate) and dtype.kind == "b":
        raise ValueError("a tensor of bools is negated")
    key = (dtype, first + offset, shape, strides, negate, conjugate)
    if key not in storage.views:
        if storage.piece is None:
            raise ValueError("a tensor's storage is not in the file")
        last = first + offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        storage.views[key] = view_of(
            storage.piece((last + 1) * dtype.itemsize),
            storage.size,
            dtype.newbyteorder(">") if storage.big_endian else dtype,
            shape,
            it.where,
            start=first + offset,
            strides=strides,
            change=functools.partial(_flip, negate=negate, conjugate=conjugate) if negate or conjugate else None,
            kind="torch",
        )
    return storage.views[key]  # type: ignore[no-any-return]


def _sizes(raw: Any) -> list[Any]:
    return list(raw.args[0] if type(raw) is Record else raw)


def _nested_storage(it: Interpreter, record: Record) -> Any:
    """`pickle.dump` of a tensor embeds its storage as a whole legacy file."""
    from statekeep.formats.pytorch.reader import load_legacy

    if record.state is None:
        record.state = load_legacy(StreamReader(io.BytesIO(ndarrays.raw_bytes(record.args[0])), it.where))
    return record.state


def _bare_storage(it: Interpreter, record: Record) -> Array:
    holder = record if record.name == "torch storage" else _nested_storage(it, record)
    storage, first = holder.args
    return _view(it, (holder, 0, (storage.size // storage.dtype.itemsize - first,), (1,)))


def _tensor_v3(it: Interpreter, record: Record) -> Array:
    if (dtype := dtype_named(record.args[6].name)) is None:
        raise FormatError(f"{it.where} holds a tensor of {record.args[6].name!r}, which statekeep does not read.")
    return _view(it, record.args, dtype, record.args[7] if len(record.args) > 7 else None)


def _quantized(it: Interpreter, record: Record) -> WithSiblings:
    scheme = record.args[4]
    names = ("q_scale", "q_zero_point") if len(scheme) == 3 else ("q_scales", "q_zero_points", "q_axis")
    return WithSiblings(_view(it, record.args), dict(zip(names, map(it.value, scheme[1:]), strict=True)))


def _sparse(it: Interpreter, record: Record) -> Array:
    layout, data = record.args[0], record.args[1]
    layout = (layout.args[0] if type(layout) is Record else layout.name).rpartition("_")[2]
    if layout not in ("coo", "csr", "csc"):
        raise FormatError(f"{it.where} holds a sparse tensor in the layout {layout!r}, which statekeep does not read.")
    count = 2 if layout == "coo" else 3
    *indices, values = parts = [it.value(part) for part in data[:count]]
    shape = check_shape(_sizes(data[count]), values.dtype)
    check_expansion(math.prod(shape) * values.dtype.itemsize, sum(part.nbytes for part in parts), it.where)

    def dense() -> NDArray:
        where = [index.numpy() for index in indices]
        if layout != "coo":
            lengths = np.diff(where[0])
            if where[0].ndim != 1 or lengths.min(initial=0) < 0 or where[0][-1] - where[0][0] != len(where[1]):
                raise ValueError("a sparse tensor's rows do not add up, or it is batched")
            where = [np.stack([np.repeat(np.arange(len(lengths)), lengths), where[1]][:: 1 if layout == "csr" else -1])]
        out = np.zeros(shape, values.dtype)
        np.add.at(out, tuple(where[0]), values.numpy())
        return out

    return Array(values.dtype, shape, (LazyPiece(dense, it.where),), "torch")


def _from_type(it: Interpreter, record: Record) -> Any:
    function, _, args = record.args[:3]
    return it.value(Record(function.name, tuple(args))) if type(function) is Global else None


RULES: dict[str, Rule] = {
    "global": lambda it, record: dtype_named(record.name) and Tagged("torch.dtype", record.name),
    "torch.Size": lambda it, record: Tagged("torch.Size", tuple(int(n) for n in _sizes(record))),
    "torch.device": lambda it, record: Tagged("torch.device", ":".join(str(it.key(arg)) for arg in record.args)),
    "torch.serialization._get_layout": lambda it, record: it.key(record.args[0]),
    "torch.torch_version.TorchVersion": lambda it, record: it.key(record.args[0]),
    "torch storage": _bare_storage,
    "torch.storage._load_from_bytes": _bare_storage,
    "torch._utils._rebuild_tensor": lambda it, record: _view(it, record.args),
    "torch._utils._rebuild_tensor_v2": lambda it, r: _view(it, r.args, None, r.args[6] if len(r.args) > 6 else None),
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    **dict.fromkeys(("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"), _from_type),
    **dict.fromkeys(
        (
            "torch._utils._rebuild_parameter",
            "torch._utils._rebuild_parameter_with_state",
            "torch._utils._rebuild_device_tensor_from_cpu_tensor",
            "torch.nn.parameter.Parameter",
        ),
        lambda it, record: it.value(record.args[0]),
    ),
}
