"""PyTorch tensors: in host memory, on a device, on `meta`, and sharded."""

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch

from statekeep.adapters import placements
from statekeep.adapters.base import ArrayType, ReadTarget, Refused
from statekeep.adapters.torch import master_weights, meshes, placeholders, private
from statekeep.adapters.torch.pieces import HostPiece, RelayedPiece
from statekeep.adapters.versions import PYTORCH
from statekeep.runtime import buffers
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array, LivePiece
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.dtypes import DType
from statekeep.snapshot.tree import Node

ORDINARY = (torch.Tensor, torch.nn.Parameter)


def check_version() -> None:
    with PYTORCH.needed_for("Saving or loading a tensor"):
        _ = torch.Tensor.nbytes, torch.uint8.itemsize


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    try:
        return dtypes.parse(str(dtype).removeprefix("torch."))
    except ValueError:
        raise Refused(f"is a tensor of {dtype}. View it as integers") from None


@functools.cache
def dtype_named(name: str) -> torch.dtype | None:
    """A name from a file must reach nothing else in `torch`."""
    found = vars(torch).get(name)
    return found if isinstance(found, torch.dtype) else None


def torch_dtype(dtype: DType) -> torch.dtype | None:
    check_version()
    found = dtype_named(dtypes.name_of(dtype))
    return found if found is not None and found.itemsize == dtype.itemsize else None


def is_distributed(tensor: object) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: Any) -> torch.Tensor:
    return private.local_shard(tensor) if is_distributed(tensor) else tensor  # type: ignore[no-any-return]


def _shard_pieces(tensor: Any) -> list[LivePiece]:
    if any(placement.is_partial() for placement in tensor.placements):
        raise Refused("is a DTensor with a pending reduction. Redistribute it first")
    own = local(tensor)
    held = meshes.held(tensor.shape, tensor.device_mesh, tuple(tensor.placements), tuple(own.shape))
    if isinstance(held, Box):
        return [_piece(own, None if held.shape == tensor.shape else held)]
    return placements.of_runs(_piece(own), held.runs)


def _piece(tensor: torch.Tensor, box: Box | None = None) -> LivePiece:
    if type(tensor) not in ORDINARY:
        if torch.nn.parameter.is_lazy(tensor):
            raise Refused("is a lazy parameter with no shape yet. Run the model once first")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise Refused(f"is a {type(tensor).__name__}, which keeps its data its own way. Convert it first")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Refused(f"is a {'nested' if tensor.is_nested else tensor.layout} tensor. Save it dense, or as its parts")
    dtype = numpy_dtype(tensor.dtype)
    if tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg():
        if tensor.untyped_storage().nbytes() <= tensor.storage_offset() and tensor.numel():
            raise Refused("is a tensor whose storage has been freed")
        return HostPiece(tensor, dtype, box)
    if tensor.is_meta:
        raise Refused("is on the meta device, so it has no values")
    return RelayedPiece(tensor, dtype, box)


class DenseTensor(ArrayType):
    is_decided_by_class = True

    def identity(self, value: torch.Tensor) -> Hashable:
        is_ordinary = type(value) in ORDINARY and value.layout is torch.strided and not value.is_nested
        if is_ordinary and not value.is_quantized and (address := value.data_ptr()):
            return address, value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg()
        return id(value)

    def capture(self, value: torch.Tensor) -> Array:
        if type(value) not in ORDINARY and is_distributed(value):
            pieces = _shard_pieces(value)
            return Array(pieces[0].dtype, tuple(value.shape), pieces, "torch")
        piece = _piece(value)
        if 0 in piece.shape:
            placeholders.refuse(value)
        return Array(piece.dtype, piece.shape, (piece,), "torch")

    def fills_in_place(self, value: torch.Tensor) -> bool:
        return True  # One on `meta` keeps its identity too.

    def is_on_host(self, value: torch.Tensor) -> bool:
        return local(value).is_cpu

    def traits(self, value: torch.Tensor) -> str:
        is_parameter = isinstance(value, torch.nn.Parameter)
        needs_grad = value.requires_grad and value.is_leaf
        if value.is_cpu and not is_parameter and not needs_grad:
            return ""
        return " ".join([str(value.device), *["parameter"] * is_parameter, *["requires_grad"] * needs_grad])

    def with_traits(self, value: torch.Tensor, traits: str) -> torch.Tensor:
        if self.traits(value) == traits:
            return value
        device, *words = traits.split() or ["cpu"]
        moved, needs_grad = value.detach().to(device), "requires_grad" in words
        return torch.nn.Parameter(moved, needs_grad) if "parameter" in words else moved.requires_grad_(needs_grad)

    def target(self, value: torch.Tensor, *, copy: bool) -> ReadTarget:
        placeholders.check_target(value)
        if not copy and not value.is_meta:
            finish = functools.partial(master_weights.update, value) if master_weights.has_one(value) else None
            return _target(value, finish, replaces=False)
        new = _empty_like(value)
        if copy:
            return _target(new, lambda: with_role_of(value, new), replaces=True)
        with PYTORCH.needed_for("Filling a tensor on the meta device"):
            _ = torch.utils.swap_tensors
        return _target(new, lambda: swap_in(value, new), replaces=False)


TENSOR = DenseTensor()


def with_role_of(original: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """The new values as a parameter, or as a tensor that needs gradients, if the original is one."""
    if isinstance(original, torch.nn.Parameter):
        return torch.nn.Parameter(new, original.requires_grad)
    return new.detach().requires_grad_() if original.requires_grad else new


def swap_in(on_meta: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    if on_meta.is_meta:  # A tied one has been swapped already.
        made = with_role_of(on_meta, new)
        made.__dict__ = {**vars(on_meta), **vars(made)}
        swap_tensors: Any = torch.utils.swap_tensors
        swap_tensors(on_meta, made)
    return on_meta


def as_torch(node: Node) -> Node:
    """A stored array that comes back as a tensor, whatever it was saved from. Any other node is left as it is."""
    is_foreign = type(node) is Array and node.kind not in ("torch", "bytes")
    return Array(node.dtype, node.shape, node.pieces, "torch") if is_foreign else node


def _target(tensor: torch.Tensor, finish: Callable[[], Any] | None, *, replaces: bool) -> ReadTarget:
    array = TENSOR.capture(tensor)
    return ReadTarget(array, array.pieces[0], finish, replaces)  # type: ignore[arg-type]


def _on_huge_pages(new: torch.Tensor) -> torch.Tensor:
    if new.is_cpu and type(new) in ORDINARY:
        buffers.prefer_huge_pages(new.data_ptr(), new.nbytes)
    return new


def _empty_like(tensor: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    device = tensor.device
    if tensor.is_meta:
        device = tensor.device_mesh.device_type if is_distributed(tensor) else "cpu"
    return _on_huge_pages(torch.empty_like(tensor.detach(), dtype=dtype, device=device))


def new_like(parameter: torch.Tensor, dtype: torch.dtype) -> ReadTarget:
    """A new tensor with a parameter's shape, device, strides and sharding."""
    new = _empty_like(parameter, dtype)
    return _target(new, lambda: new, replaces=True)


def new_array(array: Array, device: Any = None) -> ReadTarget | None:
    """None for a dtype that PyTorch lacks."""
    if (dtype := torch_dtype(array.dtype)) is None:
        return None
    new = torch.empty(array.shape, dtype=dtype, device=device or "cpu")
    if new.is_meta:
        raise ValueError("The meta device cannot hold values. Use statekeep.open to see shapes alone.")
    return _target(_on_huge_pages(new), lambda: new, replaces=True)
