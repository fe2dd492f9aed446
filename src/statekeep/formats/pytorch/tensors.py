"""PyTorch's tensors and plain values, from the records that their pickles leave."""

import functools
import io
from typing import Any

import numpy as np

from statekeep.errors import FormatError
from statekeep.formats.common.pickle import ndarrays
from statekeep.formats.common.pickle.interpreter import Interpreter, Rule, WithSiblings
from statekeep.formats.common.pickle.unpickler import Record
from statekeep.formats.common.pieces import view_of
from statekeep.formats.pytorch import sparse, subclasses
from statekeep.formats.pytorch.legacy import load_legacy
from statekeep.formats.pytorch.storages import sizes
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array, check_shape
from statekeep.snapshot.dtypes import DType, NDArray
from statekeep.snapshot.values import Tagged
from statekeep.storage.fileobject import StreamReader

_QUANTIZED_DTYPES = frozenset(f"torch.{name}" for name in ("qint8", "quint8", "qint32", "quint4x2", "quint2x4"))


def dtype_named(name: str) -> DType | None:
    try:
        return dtypes.parse(name[6:]) if name.startswith("torch.") and name[6:].isidentifier() else None
    except ValueError:
        return None


def _dtype(_: Interpreter, record: Record) -> Tagged | None:
    is_dtype = record.name in _QUANTIZED_DTYPES or dtype_named(record.name) is not None
    return Tagged("torch.dtype", record.name) if is_dtype else None


def _flip(values: NDArray, *, negate: bool, conjugate: bool) -> NDArray:
    if values.dtype.names:  # complex32, which NumPy cannot compute with.
        values["real"], values["imag"] = (
            -values["real"] if negate else values["real"],
            -values["imag"] if negate != conjugate else values["imag"],
        )
        return values
    values = np.conj(values) if conjugate else values
    return -values if negate else values


def _view(interpreter: Interpreter, args: tuple[Any, ...], dtype: DType | None = None, flags: Any = None) -> Array:
    holder, offset, size, stride = args[:4]
    if holder.name == "torch.storage._load_from_bytes":
        holder = _nested_storage(interpreter, holder)
    storage, first = holder.args
    dtype = dtype or storage.dtype
    shape, strides = check_shape(sizes(size), dtype), tuple(sizes(stride))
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
            interpreter.where,
            start=first + offset,
            strides=strides,
            change=functools.partial(_flip, negate=negate, conjugate=conjugate) if negate or conjugate else None,
            kind="torch",
        )
    return storage.views[key]  # type: ignore[no-any-return]


def _nested_storage(interpreter: Interpreter, record: Record) -> Any:
    """`pickle.dump` of a tensor embeds its storage as a whole legacy file."""
    if record.state is None:
        record.state = load_legacy(StreamReader(io.BytesIO(ndarrays.raw_bytes(record.args[0])), interpreter.where))
    return record.state


def _bare_storage(interpreter: Interpreter, record: Record) -> Array:
    holder = record if record.name == "torch storage" else _nested_storage(interpreter, record)
    storage, first = holder.args
    return _view(interpreter, (holder, 0, (storage.size // storage.dtype.itemsize - first,), (1,)))


def _tensor_v3(interpreter: Interpreter, record: Record) -> Array:
    if (dtype := dtype_named(record.args[6].name)) is None:
        raise FormatError(
            f"{interpreter.where} holds a tensor of {record.args[6].name!r}, which statekeep does not read."
        )
    return _view(interpreter, record.args, dtype, record.args[7] if len(record.args) > 7 else None)


def _quantized(interpreter: Interpreter, record: Record) -> WithSiblings:
    scheme = record.args[4]
    names = ("q_scale", "q_zero_point") if len(scheme) == 3 else ("q_scales", "q_zero_points", "q_axis")
    return WithSiblings(
        _view(interpreter, record.args), dict(zip(names, map(interpreter.value, scheme[1:]), strict=True))
    )


RULES: dict[str, Rule] = {
    "global": _dtype,
    "torch.Size": lambda _, record: Tagged("torch.Size", tuple(int(n) for n in sizes(record))),
    "torch.device": lambda interpreter, record: Tagged(
        "torch.device", ":".join(str(interpreter.key(arg)) for arg in record.args)
    ),
    "torch.serialization._get_layout": lambda interpreter, record: interpreter.key(record.args[0]),
    "torch.torch_version.TorchVersion": lambda interpreter, record: interpreter.key(record.args[0]),
    "torch storage": _bare_storage,
    "torch.storage._load_from_bytes": _bare_storage,
    "torch._utils._rebuild_tensor": lambda interpreter, record: _view(interpreter, record.args),
    "torch._utils._rebuild_tensor_v2": lambda interpreter, r: _view(
        interpreter, r.args, None, r.args[6] if len(r.args) > 6 else None
    ),
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": sparse.dense_array,
    "torch._utils._rebuild_parameter_with_state": subclasses.parameter_with_state,
    **dict.fromkeys(("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"), subclasses.from_type),
    **dict.fromkeys(
        (
            "torch._utils._rebuild_parameter",
            "torch._utils._rebuild_device_tensor_from_cpu_tensor",
            "torch.nn.parameter.Parameter",
        ),
        lambda interpreter, record: interpreter.value(record.args[0]),
    ),
}
