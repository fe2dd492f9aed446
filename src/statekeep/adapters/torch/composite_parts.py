"""Take sparse tensors, quantized tensors and tensor subclasses apart, and put them together again."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from statekeep.adapters.torch import composite_context, instances, private, tensors
from statekeep.adapters.torch.composite_context import UnknownName
from statekeep.snapshot import composites
from statekeep.snapshot.composites import ATTRIBUTES, CONTEXT
from statekeep.snapshot.values import class_name

Parts: TypeAlias = dict[str, Any]
"""Tensors and plain values."""

_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_LAYOUTS = {str(layout): layout for layout in (torch.sparse_coo, *_BY_ROW, torch.sparse_csc, torch.sparse_bsc)}
_QUANTIZED = {str(dtype): dtype for dtype in (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)}
_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}


def is_subclass(tensor: torch.Tensor) -> bool:
    """Whether it keeps its values in inner tensors. One that can be flattened and has memory of its own does not."""
    cls = type(tensor)
    if cls in tensors.ORDINARY or cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return False
    return hasattr(cls, "__tensor_flatten__") and not tensors.is_distributed(tensor) and not tensor.is_nested


def is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout is not torch.strided and str(tensor.layout) in _LAYOUTS


def is_composite(tensor: torch.Tensor) -> bool:
    if type(tensor) in tensors.ORDINARY and tensor.layout is torch.strided:  # This is asked of every tensor.
        return tensor.is_quantized
    return tensor.is_quantized or is_sparse(tensor) or is_subclass(tensor)


def describe(tensor: torch.Tensor) -> str:
    kind = type(tensor).__name__ if is_subclass(tensor) else "quantized" if tensor.is_quantized else tensor.layout
    return composites.describe(str(kind), tensor.shape, tensor.dtype)


def take_apart(tensor: Any) -> Parts:
    shape = tuple(tensor.shape)
    if is_subclass(tensor):
        names, context = tensor.__tensor_flatten__()
        return {
            "class": class_name(type(tensor)),
            "shape": shape,
            "stride": tuple(tensor.stride()),
            CONTEXT: composite_context.encode(context)[0],
            **{name: getattr(tensor, name) for name in names},
        }
    tensor = tensor.detach()
    if tensor.is_quantized:
        return {"dtype": str(tensor.dtype), "shape": shape, "int_repr": tensor.int_repr(), **_quantizer(tensor)}
    return {"layout": str(tensor.layout), "shape": shape, **_sparse_parts(tensor)}


def _quantizer(tensor: torch.Tensor) -> Parts:
    if tensor.qscheme() == torch.per_tensor_affine:
        return {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point(), "axis": None}
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return {"scale": scales, "zero_point": zero_points, "axis": tensor.q_per_channel_axis()}


def _sparse_parts(tensor: torch.Tensor) -> Parts:
    if tensor.is_sparse:
        indices, values = private.sparse_indices(tensor), private.sparse_values(tensor)
        return {"is_coalesced": tensor.is_coalesced(), "indices": indices, "values": values}
    by_row = tensor.layout in _BY_ROW
    return {
        "compressed_indices": tensor.crow_indices() if by_row else tensor.ccol_indices(),
        "plain_indices": tensor.col_indices() if by_row else tensor.row_indices(),
        "values": tensor.values(),
    }


def names_of_parts(tensor: Any, like: Mapping[str, Any]) -> set[str]:
    """Those that it would have, had it been stored in the way that `like` was."""
    if ATTRIBUTES in like and is_subclass(tensor):
        return {"class", "dtype", "shape", "stride", ATTRIBUTES, *inner_tensors(tensor, like)}
    return set(take_apart(tensor))


def inner_tensors(tensor: Any, like: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """A subclass's, by their names in parts like these. A pickle has them by attribute."""
    if ATTRIBUTES in like:
        return {name: item for name, item in instances.attributes_of(tensor).items() if torch.is_tensor(item)}
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def metadata_of(parts: Mapping[str, Any]) -> str:
    """A subclass's, as text."""
    return str(parts[ATTRIBUTES if ATTRIBUTES in parts else CONTEXT])


def put_together(parts: Parts, known: Mapping[str, Any]) -> torch.Tensor:
    """`known` has, by dotted name, the only classes that may be used. Raises `UnknownName` for any other."""
    if CONTEXT in parts or ATTRIBUTES in parts:
        return _subclass(parts, known)
    return _quantized(parts) if "int_repr" in parts else _sparse(parts)


def _subclass(parts: Parts, known: Mapping[str, Any]) -> torch.Tensor:
    cls: Any = known.get(parts["class"])
    if not isinstance(cls, type) or not issubclass(cls, torch.Tensor):
        raise UnknownName(parts["class"])
    inner = {name: part for name, part in parts.items() if torch.is_tensor(part)}
    metadata, shape = composite_context.decode(metadata_of(parts), known), torch.Size(parts["shape"])
    if ATTRIBUTES in parts:
        return _from_attributes(cls, parts, {**metadata, **inner})
    return cls.__tensor_unflatten__(inner, metadata, shape, parts["stride"])  # type: ignore[attr-defined, no-any-return]


def _from_attributes(cls: Any, parts: Parts, attributes: dict[str, Any]) -> torch.Tensor:
    """As `torch.load` makes it."""
    device = next((item.device for item in attributes.values() if torch.is_tensor(item)), "cpu")
    if (dtype := tensors.dtype_named(parts["dtype"].removeprefix("torch."))) is None:
        raise ValueError(f"PyTorch has no {parts['dtype']}")
    made: torch.Tensor = private.empty_wrapper(cls, parts["shape"], parts["stride"], dtype, device)
    if cls.__setstate__ is torch.Tensor.__setstate__:
        instances.set_attributes(made, attributes)
    else:
        cls.__setstate__(made, attributes)  # torchao's fills in what older files lack.
    return made


def _sparse(parts: Parts) -> torch.Tensor:
    """The indices are checked, since PyTorch would follow a bad one out of its memory."""
    layout, values, shape = _LAYOUTS[parts["layout"]], parts["values"], parts["shape"]
    if layout is torch.sparse_coo:
        is_coalesced = parts["is_coalesced"]
        return torch.sparse_coo_tensor(
            parts["indices"], values, shape, check_invariants=True, is_coalesced=is_coalesced
        )
    indices = parts["compressed_indices"], parts["plain_indices"]
    return torch.sparse_compressed_tensor(*indices, values, shape, layout=layout, check_invariants=True)


def _quantized(parts: Parts) -> torch.Tensor:
    dtype, shape, axis, stored = _QUANTIZED[parts["dtype"]], parts["shape"], parts["axis"], parts["int_repr"]
    if stored.nbytes != -(-math.prod(shape) * dtype.itemsize // _PER_BYTE.get(dtype, 1)):
        raise ValueError("its integers do not fill its shape")
    if axis is not None and not parts["scale"].shape == parts["zero_point"].shape == (shape[axis],):
        raise ValueError("its scales do not fit its shape")
    new: torch.Tensor = private.empty_quantized(shape, dtype, parts["scale"], parts["zero_point"], axis, stored.device)
    memory = torch.empty(0, dtype=torch.uint8, device=stored.device).set_(new.untyped_storage())
    memory[: stored.nbytes] = stored.reshape(-1).view(torch.uint8)
    return new
