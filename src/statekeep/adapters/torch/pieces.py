"""Read and write a tensor's bytes: in place in host memory, or by PyTorch's copies for any other tensor."""

from collections.abc import Callable

import numpy as np
import torch

from statekeep.adapters.placements import Divisible
from statekeep.adapters.torch import hashing
from statekeep.adapters.torch.devices import TorchDevice, device_for
from statekeep.runtime import buffers, threads
from statekeep.snapshot.arrays import LivePiece, bytes_of, read_by_boxes
from statekeep.snapshot.boxes import Box, Index
from statekeep.snapshot.dtypes import DType, NDArray


class HostPiece(Divisible):
    """Reaches the memory by its address: `Tensor.numpy` would make the storage unresizable for good."""

    __slots__ = ("_address", "_nbytes", "_tensor")

    def __init__(self, tensor: torch.Tensor, dtype: DType, box: Box | None) -> None:
        self._tensor, self.dtype, self.box = tensor, dtype, box
        self.shape = tuple(tensor.shape)
        self._address, self._nbytes = tensor.data_ptr() if tensor.is_contiguous() else None, tensor.nbytes

    @property
    def memory(self) -> memoryview | None:
        """Made when asked for, since thousands of views that all stay alive cost more than making them."""
        return buffers.at_address(self._address, self._nbytes) if self._address is not None else None

    def part(self, index: Index, box: Box) -> LivePiece:
        return HostPiece(self._tensor.detach()[index].view(box.shape), self.dtype, box)

    def view(self) -> NDArray:
        strides = [stride * self.dtype.itemsize for stride in self._tensor.stride()]
        extent = sum((n - 1) * stride for n, stride in zip(self.shape, strides, strict=True))
        buffer = buffers.at_address(self._tensor.data_ptr(), extent + self.dtype.itemsize)
        return np.ndarray(self.shape, self.dtype, buffer, 0, strides)


class RelayedPiece(Divisible):
    """A tensor that only PyTorch can read: one on a device, or with a pending conjugation or negation."""

    __slots__ = ("_tensor", "device")
    device: TorchDevice

    def __init__(self, tensor: torch.Tensor, dtype: DType, box: Box | None) -> None:
        self._tensor, self.dtype, self.box = tensor.detach(), dtype, box
        self.shape, self.device = tuple(tensor.shape), device_for(tensor.device)

    @property
    def is_on_device(self) -> bool:
        return not self._tensor.is_cpu

    def start_fingerprint(self) -> Callable[[], bytes]:
        self.device.wait_for_program()
        return hashing.start(self._tensor)

    def part(self, index: Index, box: Box) -> LivePiece:
        return RelayedPiece(self._tensor[index].view(box.shape), self.dtype, box)

    def _as_tensor(self, host: NDArray) -> torch.Tensor:
        """`host` is contiguous, and not empty."""
        return torch.frombuffer(bytes_of(host), dtype=torch.uint8).view(self._tensor.dtype).view(host.shape)

    def queue_get(self, index: Index, out: NDArray) -> None:
        self._as_tensor(out).copy_(self._tensor[index], non_blocking=self.device.is_asynchronous)

    def queue_put(self, index: Index, values: NDArray) -> None:
        self._tensor[index].copy_(self._as_tensor(values), non_blocking=self.device.is_asynchronous)

    def read_into(self, offset: int, out: memoryview) -> None:
        whole = Box.whole(self.shape)

        def copy(box: Box, to: NDArray) -> None:
            with self.device.queueing():
                self.device.pin(out)
                self.queue_get(box.index_in(whole), to)

        threads.on_caller(lambda: read_by_boxes(whole, self.dtype, offset, out, copy))
