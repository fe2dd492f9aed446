"""Queue copies on a side stream where PyTorch has streams for a device, and make them at once elsewhere."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from statekeep.errors import warn
from statekeep.runtime import buffers
from statekeep.runtime.devices import Device

WITH_STREAMS = frozenset({"cuda", "xpu"})

_PORTABLE = 1
"""cudaHostRegisterPortable: the memory counts as pinned for every GPU."""


class TorchDevice(Device):
    """Each copy has ended when its call returns."""

    is_asynchronous = False

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def wait_for_program(self) -> None:
        """For its work on every stream: an overlapped optimizer or all-gather may still be writing on its own."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    @contextlib.contextmanager
    def queueing(self) -> Iterator[None]:
        self.wait_for_program()
        with torch.inference_mode():  # Only here may a tensor be changed that was made in that mode.
            yield

    def mark(self) -> Callable[[], None]:
        return lambda: None

    def pin(self, buffer: memoryview) -> None:
        pass


class _WithSideStream(TorchDevice):
    is_asynchronous = True

    @functools.cached_property
    def _stream(self) -> torch.Stream:
        return torch.Stream(self._device)

    def wait_for_program(self) -> None:
        torch.accelerator.synchronize(self._device)

    @contextlib.contextmanager
    def queueing(self) -> Iterator[None]:
        # Setting a stream also makes its device the current one, so the current device's is put back last.
        earlier = torch.accelerator.current_stream(self._device), torch.accelerator.current_stream()
        with super().queueing():
            try:
                torch.accelerator.set_stream(self._stream)
                yield
            finally:
                for stream in earlier:
                    torch.accelerator.set_stream(stream)
                self._stream.synchronize()

    def mark(self) -> Callable[[], None]:
        return self._stream.record_event().synchronize

    def pin(self, buffer: memoryview) -> None:
        if self._device.type == "cuda":
            buffers.pin(buffer, self._register)

    def _register(self, address: int, size: int) -> Callable[[], None]:
        """PyTorch's own pinned memory would round the size up to a power of two, and is never given back."""
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if code := int(runtime.cudaHostRegister(address, size, _PORTABLE)):
            with contextlib.suppress(RuntimeError):  # The next kernel launch reports that error again, and clears it.
                torch.ones(1, device=self._device)
            warn(
                f"CUDA could not pin {size / 1e6:,.0f} MB of host memory (error {code}), so copies between it and the "
                "GPU are slower. Free some memory, or raise the job's limit on locked memory."
            )
            return lambda: None

        def unregister() -> None:
            with torch.cuda.device(self._device):
                runtime.cudaHostUnregister(address)

        return unregister


@functools.cache
def device_for(device: torch.device) -> TorchDevice:
    has_streams = device.type in WITH_STREAMS and hasattr(torch, "accelerator")
    return _WithSideStream(device) if has_streams else TorchDevice(device)
