"""Read and write a tensor's bytes: in place in host memory, or through a buffer for any other tensor."""

from collections.abc import Callable

import numpy as np
import torch

from statekeep.adapters.placements import Divisible
from statekeep.adapters.torch import hashing
from statekeep.runtime import buffers
from statekeep.snapshot.arrays import LivePiece
from statekeep.snapshot.boxes import Box, Index
from statekeep.snapshot.dtypes import DType, NDArray

_pinned: list[torch.Tensor] = []


class HostPiece(Divisible):
    """Reaches the memory by its address: `Tensor.numpy` would make the storage unresizable for good."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: torch.Tensor, dtype: DType, box: Box | None) -> None:
        self._tensor, self.dtype, self.box = tensor, dtype, box
        self.shape = tuple(tensor.shape)
        self.memory = buffers.at_address(tensor.data_ptr(), tensor.nbytes) if tensor.is_contiguous() else None

    def part(self, index: Index, box: Box) -> LivePiece:
        return HostPiece(self._tensor.detach()[index].view(box.shape), self.dtype, box)

    def view(self) -> NDArray:
        strides = [stride * self.dtype.itemsize for stride in self._tensor.stride()]
        extent = sum((n - 1) * stride for n, stride in zip(self.shape, strides, strict=True))
        buffer = buffers.at_address(self._tensor.data_ptr(), extent + self.dtype.itemsize)
        return np.ndarray(self.shape, self.dtype, buffer, 0, strides)


class RelayedPiece(Divisible):
    """A tensor that only PyTorch can read: one on a device, or with a pending conjugation or negation."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: torch.Tensor, dtype: DType, box: Box | None) -> None:
        self._tensor, self.dtype, self.box = tensor.detach(), dtype, box
        self.shape, self.memory = tuple(tensor.shape), None
        if tensor.is_cuda:
            torch.cuda.synchronize(tensor.device)  # Our threads do not use the stream that computes it.

    @property
    def is_on_device(self) -> bool:
        return not self._tensor.is_cpu

    def start_fingerprint(self) -> Callable[[], bytes]:
        return hashing.start(self._tensor)

    def part(self, index: Index, box: Box) -> LivePiece:
        return RelayedPiece(self._tensor[index].view(box.shape), self.dtype, box)

    def _relay(self, index: Index, host: NDArray, *, to_host: bool) -> None:
        part = self._tensor[index]
        pooled = part.is_cuda and part.nbytes <= buffers.BLOCK
        try:
            buffer = _pinned.pop() if pooled else torch.empty(part.nbytes, dtype=torch.uint8, device="cpu")
        except IndexError:
            buffer = torch.empty(buffers.BLOCK, dtype=torch.uint8, device="cpu", pin_memory=True)
        relay = buffer[: part.nbytes].view(part.dtype).view(part.shape)
        values = HostPiece(relay, self.dtype, None).view()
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
