"""The processes that share a checkpoint, and the steps that they take together."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from statekeep.distributed import agreement
from statekeep.distributed.exchange import Exchange, raise_if_lost, roll_call
from statekeep.distributed.pulse import Pulse, pulse_of
from statekeep.distributed.transports.base import CALLER_CHANNEL, SAVE_CHANNELS, Transport
from statekeep.distributed.transports.table import transport_for
from statekeep.errors import CheckpointError

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0


class Group:
    """With no transport, it is this process alone."""

    def __init__(self, transport: Transport | None = None, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._transport = transport
        self.timeout = timeout
        self.rank, self.size = (transport.rank, transport.size) if transport else (0, 1)
        self.is_local = transport is None

    @classmethod
    def of(cls, group: object, timeout: float | timedelta | None = None) -> "Group":
        """From a user's arguments."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds is not None and not seconds > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        return cls(None if group is None else transport_for(group), seconds or DEFAULT_TIMEOUT)

    @property
    def is_broken(self) -> bool:
        return self._transport is not None and self._transport.broken is not None

    @property
    def pulse(self) -> Pulse | None:
        """None if there is no other rank."""
        return pulse_of(self._transport) if self._transport is not None and self.size > 1 else None

    def raise_if_a_rank_is_lost(self) -> None:
        if self._transport is not None:
            raise_if_lost(self._transport, "go on")

    def check_background_saves(self) -> None:
        if self._transport and not self._transport.allows_threads:
            raise ValueError("A background save needs MPI_THREAD_MULTIPLE. Pass background=False.")

    def new_channel(self) -> int:
        """For one save, which may go on in the background beside others. Every rank must ask, in the same order."""
        if self._transport is None:
            return CALLER_CHANNEL
        self._transport.saves_begun += 1
        return 1 + self._transport.saves_begun % SAVE_CHANNELS

    def together(self, purpose: str, channel: int = CALLER_CHANNEL) -> Exchange:
        """A `with` block that raises on all ranks if it fails on one. `purpose` completes "could not ..."."""
        return Exchange(self._ready_transport(purpose), purpose, channel, self.timeout)

    def on_leader(self, purpose: str, work: Callable[[], T], kind: Any = None) -> T:
        """Do work on rank 0 alone, and give every rank its result, which is of type `kind`."""
        with self.together(purpose) as exchange:
            is_leader = exchange.gather(None, type(None)) is not None
            return exchange.scatter([work()] * self.size if is_leader else None, kind)

    def maximum(self, *numbers: int) -> list[int]:
        """For each number or flag, the largest that any rank gave."""
        if (transport := self._ready_transport(agreement.PURPOSE)) is None:
            return list(numbers)
        return agreement.agreement_of(transport).maximum(list(map(int, numbers)), self.timeout)

    def _ready_transport(self, purpose: str) -> Transport | None:
        """None if there is no other rank to talk to."""
        if (transport := self._transport) is None or self.size == 1:
            return None
        if transport.broken:
            raise CheckpointError(f"The ranks are out of step, so restart the job. Earlier: {transport.broken}")
        raise_if_lost(transport, purpose)
        if not transport.is_isolated:
            roll_call(transport, purpose, self.timeout)
            transport.isolate()
        return transport
