"""What a transport is: messages between two ranks that any thread may use, and that never block.

Collectives would not do: they belong to the training loop, and cannot say which rank is missing.
"""

import abc
import time
from collections.abc import Callable
from typing import TypeVar

from statekeep.errors import CheckpointError

T = TypeVar("T")

CALLER_CHANNEL = 0
SAVE_CHANNELS = 500
"""They are numbered from 1. MPI promises only so many tags."""
PULSE_CHANNEL = SAVE_CHANNELS + 1
LASTING_CHANNELS = range(PULSE_CHANNEL + 1, PULSE_CHANNEL + 101)


def poll(attempt: Callable[[], T], gives_up: Callable[[], bool], ranks: int = 1) -> T:
    """Call `attempt` until its result is true, and return its last result. In a large job, each rank polls slower."""
    crowd = max(1, ranks / 100)
    pause = 0.00005 * crowd
    while not (result := attempt()) and not gives_up():
        time.sleep(pause)
        pause = min(pause * 1.3, 0.01 * crowd, 0.5)
    return result


class Reducer(abc.ABC):
    """A real collective on the host, which finds the largest that any rank gave of each number."""

    @abc.abstractmethod
    def start(self, numbers: list[int]) -> None: ...

    @abc.abstractmethod
    def wait(self, seconds: float) -> list[int] | None:
        """None if it has not ended yet. Raises a RuntimeError if it has failed."""

    def abandon(self) -> None:  # noqa: B027
        """It may never end, and that must not keep the process from exiting."""


class Transport(abc.ABC):
    """Messages between two ranks on one channel arrive in order."""

    rank: int
    size: int
    broken: str | None = None
    """Why the ranks can no longer be trusted to be at the same call."""
    allows_threads = True
    saves_begun = lasting_channels_taken = 0

    def give_up(self, purpose: str, cause: str) -> CheckpointError:
        """Mark it as broken, and return the error to raise."""
        self.broken = f"could not {purpose}: {cause}"
        return CheckpointError(f"The ranks {self.broken}")

    @abc.abstractmethod
    def send(self, channel: int, to: int, data: bytes) -> None: ...

    @abc.abstractmethod
    def receive(self, channel: int, sender: int) -> bytes | None: ...

    @abc.abstractmethod
    def delivered(self, channel: int, to: int) -> bool:
        """Whether this process may exit without the last message to that rank being lost."""

    def open_reducer(self, timeout: float) -> Reducer | None:
        """Every rank calls this together, and only once. With None, messages do the reducer's work.

        The text of a RuntimeError follows "Rank 3", and ends with advice.
        """
        return None

    def isolate(self, name: str) -> None:  # noqa: B027
        """Move to where no one else sends. Every rank calls this together, with one new name, after a first round."""
