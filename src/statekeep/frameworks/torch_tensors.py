"""PyTorch tensors: in host memory, on a device, on `meta`, and sharded."""

import functools
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from statekeep.frameworks.base import ArrayType, Refused, Target
from statekeep.state import dtypes, memory
from statekeep.state.arrays import Array, LivePiece
from statekeep.state.boxes import Box, Index
from statekeep.state.dtypes import DType, NDArray

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_pinned: list[torch.Tensor] = []


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    try:
        return dtypes.parse(str(dtype).removeprefix("torch."))
    except ValueError:
        hint = "Save its int_repr(), scale and zero point" if ".q" in str(dtype) else "View it as integers"
        raise Refused(f"is a {'quantized ' * ('.q' in str(dtype))}tensor of {dtype}. {hint}") from None


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype | None:
    found = vars(torch).get(dtypes.name_of(dtype))
    return found if isinstance(found, torch.dtype) and found.itemsize == dtype.itemsize else None


class _HostPiece(LivePiece):
    """Reaches the memory by its address: `Tensor.numpy` would make the storage unresizable for good."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: torch.Tensor, dtype: DType, box: Box | None) -> None:
        self._tensor, self.dtype, self.box = tensor, dtype, box
        self.shape = tuple(tensor.shape)
        self.memory = memory.at_address(tensor.data_ptr(), tensor.nbytes) if tensor.is_contiguous() else None

    def view(self) -> NDArray:
        strides = [stride * self.dtype.itemsize for stride in self._tensor.stride()]
        extent = sum((n - 1) * stride for n, stride in zip(self.shape, strides, strict=True))
        buffer = memory.at_address(self._tensor.data_ptr(), extent + self.dtype.itemsize)
        return np.ndarray(self.shape, self.dtype, buffer, 0, strides)


class _RelayedPiece(LivePiece):
    """A tensor that only PyTorch can read: one on a device, or with a pending conjugation or negation."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: torch.Tensor, dtype: DType, box: Box | None) -> None:
        self._tensor, self.dtype, self.box = tensor.detach(), dtype, box
        self.shape, self.memory = tuple(tensor.shape), None
        if tensor.is_cuda:
            torch.cuda.synchronize(tensor.device)  # Our threads do not use the stream that computes it.

    def _relay(self, index: Index, host: NDArray, *, to_host: bool) -> None:
        part = self._tensor[index]
        pooled = part.is_cuda and part.nbytes <= memory.BLOCK
        try:
            buffer = _pinned.pop() if pooled else torch.empty(part.nbytes, dtype=torch.uint8, device="cpu")
        except IndexError:
            buffer = torch.empty(memory.BLOCK, dtype=torch.uint8, device="cpu", pin_memory=True)
        relay = buffer[: part.nbytes].view(part.dtype).view(part.shape)
        values = _HostPiece(relay, self.dtype, None).view()
        if to_host:
            relay.copy_(part)
            np.copyto(host, values)
        else:
            np.copyto(values, host, casting="unsafe")
            part.copy_(relay)
        if pooled:
            _pinned.append(buffer)

    def get(self, index: Index, out: NDArray) -> None:
        self._relay(index, out, to_host=True)

    def put(self, index: Index, values: NDArray) -> None:
        self._relay(index, values, to_host=False)


def is_distributed(tensor: object) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: Any) -> torch.Tensor:
    return tensor._local_tensor if is_distributed(tensor) else tensor  # type: ignore[no-any-return]


def _local_box(tensor: Any) -> Box | None:
    if any(placement.is_partial() for placement in tensor.placements):
        raise Refused("is a DTensor with a pending reduction. Redistribute it first")
    box = _box_in_mesh(tensor.shape, tensor.device_mesh, tuple(tensor.placements))
    if box.size != tensor._local_tensor.numel():
        raise Refused(f"is a DTensor whose local shape {tuple(local(tensor).shape)} does not fit its placements")
    return None if box.shape == tensor.shape else box


@functools.lru_cache(maxsize=256)
def _box_in_mesh(shape: torch.Size, mesh: Any, placements: tuple[Any, ...]) -> Box:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if mesh.get_coordinate() is None:
        raise Refused("is a DTensor on a mesh that this rank is not in")
    size, start = compute_local_shape_and_global_offset(shape, mesh, placements)
    return Box(tuple(map(int, start)), tuple(map(int, size)))


def _piece(tensor: torch.Tensor) -> LivePiece:
    box = None
    if type(tensor) not in _PLAIN:
        if is_distributed(tensor):
            box, tensor = _local_box(tensor), local(tensor)
        elif torch.nn.parameter.is_lazy(tensor):
            raise Refused("is a lazy parameter with no shape yet. Run the model once first")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise Refused(f"is a {type(tensor).__name__}, which keeps its data its own way. Convert it first")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Refused(f"is a {'nested' if tensor.is_nested else 'sparse'} tensor. Save it dense, or as its parts")
    dtype = numpy_dtype(tensor.dtype)
    if tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg():
        if tensor.numel() and tensor.untyped_storage().nbytes() <= tensor.storage_offset():
            raise Refused("is a tensor whose storage has been freed")
        return _HostPiece(tensor, dtype, box)
    if tensor.is_meta:
        raise Refused("is on the meta device, so it has no values")
    return _RelayedPiece(tensor, dtype, box)


def _capture(tensor: torch.Tensor) -> Array:
    piece = _piece(tensor)
    return Array(piece.dtype, piece.shape if piece.box is None else tuple(tensor.shape), (piece,), "torch")


def _tie(tensor: torch.Tensor) -> Hashable:
    plain = type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested
    if plain and (address := tensor.data_ptr()):
        return address, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return id(tensor)


def _filling(tensor: torch.Tensor, finish: Any, *, replaces: bool) -> Target:
    array = _capture(tensor)
    return Target(array, array.pieces[0], finish, replaces)  # type: ignore[arg-type]


def _fresh(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cpu and type(tensor) in _PLAIN:
        memory.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def _empty_like(tensor: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    device = tensor.device
    if tensor.is_meta:
        device = tensor.device_mesh.device_type if is_distributed(tensor) else "cpu"
    return _fresh(torch.empty_like(tensor.detach(), dtype=dtype, device=device))


def _target(tensor: torch.Tensor, fresh: bool) -> Target:
    if not fresh and not tensor.is_meta:
        return _filling(tensor, None, replaces=False)
    values = _empty_like(tensor)

    def finish() -> torch.Tensor:
        if isinstance(tensor, torch.nn.Parameter):
            made: torch.Tensor = torch.nn.Parameter(values, tensor.requires_grad)
        else:
            made = values.detach().requires_grad_(tensor.requires_grad)
        if fresh:
            return made
        if tensor.is_meta:  # A tied one has been swapped already.
            made.__dict__.update(tensor.__dict__)
            torch.utils.swap_tensors(tensor, made)  # type: ignore[no-untyped-call]
        return tensor

    return _filling(values, finish, replaces=fresh)


def slot_like(parameter: torch.Tensor, dtype: torch.dtype) -> Target:
    """A new tensor with a parameter's shape, device, strides and sharding."""
    values = _empty_like(parameter, dtype)
    return _filling(values, lambda: values, replaces=True)


def new(array: Array, device: Any = None) -> Target | None:
    """None for a dtype that PyTorch lacks."""
    if (dtype := torch_dtype(array.dtype)) is None:
        return None
    values = torch.empty(array.shape, dtype=dtype, device=device or "cpu")
    if values.is_meta:
        raise ValueError("The meta device cannot hold values. Use statekeep.open to see shapes alone.")
    return _filling(_fresh(values), lambda: values, replaces=True)


TENSOR = ArrayType(_tie, _capture, _target)
