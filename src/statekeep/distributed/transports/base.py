"""What a transport is: messages between two ranks that any thread may use, and that never block.

Collectives would not do: they belong to the training loop, and cannot say which rank is missing.
"""

import abc
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def poll(attempt: Callable[[], T], deadline: float) -> T:
    """Call `attempt` until its result is true or the deadline has passed, and return its last result."""
    pause = 0.00005
    while not (result := attempt()) and time.monotonic() <= deadline:
        time.sleep(pause)
        pause = min(pause * 1.3, 0.01)
    return result


class Transport(abc.ABC):
    """Messages between two ranks on one channel arrive in order."""

    rank: int
    size: int
    broken: str | None = None
    """Why the ranks can no longer be trusted to be at the same call."""
    is_isolated = True
    """If not, `isolate` must be called before the first real message."""
    allows_threads = True
    saves_begun = 0

    @abc.abstractmethod
    def send(self, channel: int, to: int, data: bytes) -> None: ...

    @abc.abstractmethod
    def receive(self, channel: int, sender: int) -> bytes | None: ...

    @abc.abstractmethod
    def delivered(self, channel: int, to: int) -> bool:
        """Whether this process may exit without the last message to that rank being lost."""

    @abc.abstractmethod
    def maximum(self, numbers: list[int], timeout: float) -> list[int]:
        """A real collective, for the training loop's thread alone: it is cheap enough for every step."""

    def isolate(self) -> None:  # noqa: B027
        """Once every rank is known to be here, move off the caller's own communicator."""
