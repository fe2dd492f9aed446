"""What copying to and from an accelerator asks of it."""

import abc
import contextlib
from collections.abc import Callable


class Device(abc.ABC):
    """Only the thread that called statekeep may use one. `threads.on_caller` gets there from any other."""

    @abc.abstractmethod
    def queueing(self) -> contextlib.AbstractContextManager[None]:
        """Inside, copies may be queued. They start after the program's own work, and leaving waits for them."""

    @abc.abstractmethod
    def mark(self) -> Callable[[], None]:
        """Inside `queueing`. Call the result to wait for the copies that have been queued so far."""

    @abc.abstractmethod
    def pin(self, buffer: memoryview) -> None:
        """Inside `queueing`: have the device reach this host memory directly, if it can."""
