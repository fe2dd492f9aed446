"""The processes that share a checkpoint, and the steps that they take together."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from statekeep.distributed import agreement, processes
from statekeep.distributed.exchange import BEGINNING, Exchange, raise_if_lost
from statekeep.distributed.processes import Process
from statekeep.distributed.pulse import Listener, Pulse
from statekeep.distributed.transports.base import CALLER_CHANNEL, LASTING_CHANNELS, SAVE_CHANNELS, Transport
from statekeep.distributed.transports.table import transport_for
from statekeep.errors import CheckpointError
from statekeep.runtime import progress

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0


class _Connection:
    """What lasts from one call on a user's group to the next."""

    def __init__(self, transport: Transport) -> None:
        self.transport, self.pulse = transport, Pulse(transport)
        self.agreement = agreement.Agreement(self.pulse)

    def make_ready(self, purpose: str, timeout: float) -> None:
        if self.transport.broken:
            raise CheckpointError(f"The ranks are out of step, so restart the job. Earlier: {self.transport.broken}")
        raise_if_lost(self.pulse, purpose)
        if not self.pulse.has_met:
            self._meet(purpose, timeout)

    def _meet(self, purpose: str, timeout: float) -> None:
        with Exchange(self.pulse, purpose, CALLER_CHANNEL, timeout) as exchange:
            everyone, name = exchange.gather(processes.this_process(), Process), os.urandom(8).hex()
            answers = [(name, nearby) for nearby in processes.to_watch(everyone)] if everyone else None
            name, nearby = exchange.scatter(answers, tuple[str, dict[int, Process]])
        self.transport.isolate(name)
        self.pulse.note_meeting(nearby)


_connections: dict[int | str, _Connection] = {}


def _connection_for(group: object) -> _Connection:
    key = group if isinstance(group, str) else id(group)
    if key not in _connections:
        _connections[key] = _Connection(transport_for(group))
        if not isinstance(group, str):
            # A destroyed group's store must go. If it stayed, the next `init_process_group` would find it, and hang.
            weakref.finalize(group, _connections.pop, key).atexit = False
    return _connections[key]


class Group:
    """With no connection, it is this process alone."""

    def __init__(self, connection: _Connection | None = None, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._connection = connection
        self.timeout = timeout
        self.rank, self.size = (connection.transport.rank, connection.transport.size) if connection else (0, 1)
        self.is_local = connection is None

    @classmethod
    def of(cls, group: object, timeout: float | timedelta | None = None) -> "Group":
        """From a user's arguments."""
        ranks = cls(None if group is None else _connection_for(group))
        ranks.set_timeout(timeout)
        return ranks

    def set_timeout(self, timeout: float | timedelta | None) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds is not None and not seconds > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self.timeout = seconds or DEFAULT_TIMEOUT

    def close(self) -> None:
        """Let go of the user's group. Only `rank` and `size` may be used after this."""
        self._connection = None

    @property
    def is_broken(self) -> bool:
        return self._connection is not None and self._connection.transport.broken is not None

    @property
    def pulse(self) -> Pulse | None:
        """None if there is no other rank."""
        return self._connection.pulse if self._connection is not None and self.size > 1 else None

    def raise_if_a_rank_is_lost(self) -> None:
        if (pulse := self.pulse) is not None:
            raise_if_lost(pulse, "go on")

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        """Keep the other ranks waiting while this one reads or writes outside any `together`."""
        if (pulse := self.pulse) is None:
            yield
            return
        with pulse.beating_for(Listener(self.timeout)), progress.awaited():
            yield

    def check_background_saves(self, way_out: str = "Pass background=False") -> None:
        if self._connection and not self._connection.transport.allows_threads:
            raise ValueError(f"A background save needs MPI_THREAD_MULTIPLE. {way_out}.")

    def new_channel(self) -> int:
        """For one save, which may go on in the background beside others. Every rank must ask, in the same order."""
        if self._connection is None:
            return CALLER_CHANNEL
        transport = self._connection.transport
        transport.saves_begun += 1
        return 1 + transport.saves_begun % SAVE_CHANNELS

    def lasting_channel(self) -> int:
        """As `new_channel`, for work that goes on beside any number of saves."""
        if self._connection is None:
            return CALLER_CHANNEL
        transport = self._connection.transport
        transport.lasting_channels_taken += 1
        return LASTING_CHANNELS[transport.lasting_channels_taken % len(LASTING_CHANNELS)]

    def together(self, purpose: str, channel: int = CALLER_CHANNEL) -> Exchange:
        """A `with` block that raises on all ranks if it fails on one. `purpose` completes "could not ..."."""
        return Exchange(self._ready(purpose).pulse if self.size > 1 else None, purpose, channel, self.timeout)

    @contextlib.contextmanager
    def beginning(self, *, is_save: bool = False) -> Iterator[None]:
        """For what a rank does alone before a call's first `together`, such as checking its arguments.

        It sends nothing unless it fails, and then the others raise too. If they went on waiting, this rank's next call
        would join their last one.
        """
        try:
            yield
        except Exception:
            channel = self.new_channel() if is_save else CALLER_CHANNEL
            with contextlib.suppress(Exception), self.together(BEGINNING, channel):
                raise
            raise

    def on_leader(self, purpose: str, work: Callable[[], T], kind: Any = None) -> T:
        """Do work on rank 0 alone, and give every rank its result, which is of type `kind`."""
        with self.together(purpose) as exchange:
            is_leader = exchange.gather(None, type(None)) is not None
            return exchange.scatter([work()] * self.size if is_leader else None, kind)

    def maximum(self, *numbers: int) -> list[int]:
        """For each number or flag, the largest that any rank gave."""
        if self.size == 1:
            return list(numbers)
        return self._ready(agreement.PURPOSE).agreement.maximum(list(map(int, numbers)), self.timeout)

    def _ready(self, purpose: str) -> _Connection:
        if self._connection is None:
            raise RuntimeError("The run has been left, so its ranks can do nothing more together.")
        self._connection.make_ready(purpose, self.timeout)
        return self._connection
