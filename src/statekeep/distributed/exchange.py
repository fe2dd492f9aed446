"""One round of messages: each rank tells rank 0 something, rank 0 decides, and each rank gets its answer."""

import contextlib
import enum
import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import msgspec

from statekeep import errors
from statekeep.distributed.messages import Envelope, Failure
from statekeep.distributed.pulse import JointWork, Pulse
from statekeep.distributed.transports.base import poll
from statekeep.errors import CheckpointError
from statekeep.runtime import progress

T = TypeVar("T")

BEGINNING = "begin"
"""The purpose of a rank that has failed before a call's first round. It fits any round that the others are in."""

_LINGER = 5.0
_LINGER_AFTER_A_LOSS = 1.0


class GaveUp(CheckpointError):
    """Rank 0 did not hear what it expected from every rank, so it decided nothing."""


class NotShared(CheckpointError):
    """The ranks see different folders under one path, so nothing was committed."""


_RAISED_ON_ALL_RANKS: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(errors.CorruptCheckpointError, errors.FormatError, errors.MismatchError, errors.ReplacedError),
        *(errors.UnsupportedValueError, FileExistsError, FileNotFoundError, ValueError, GaveUp, NotShared),
    )
}
"""Any other error is raised as itself where it happened, and as a `CheckpointError` on the other ranks."""


class _Stage(enum.Enum):
    WORKING = enum.auto()
    """This rank has sent nothing yet."""
    DECIDING = enum.auto()
    """Rank 0 has every message, and the other ranks are waiting for it."""
    DONE = enum.auto()


class Exchange:
    """A `with` block that every rank runs. Either it ends well on all, or all raise and name the rank at fault.

    ```python
    with group.together("count") as exchange:
        counts = exchange.gather(count_mine(), int)  # A list on rank 0, and None on the others.
        total = exchange.scatter(counts and [sum(counts)] * len(counts), int)
    ```

    A block that needs no messages may leave out either call. With no pulse, there is only this process.
    `timeout` counts from the last time that any rank got on with reading or writing.
    """

    def __init__(self, pulse: Pulse | None, purpose: str, channel: int, timeout: float) -> None:
        self._pulse, self._purpose, self._channel, self._timeout = pulse, purpose, channel, timeout
        self._stage = _Stage.WORKING
        self._arrived: list[int] = []
        """The other ranks that rank 0 has heard from."""
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> "Exchange":
        if (pulse := self._pulse) is not None:
            self._resources.enter_context(pulse.beating_for(JointWork(self._timeout)))
            self._resources.enter_context(progress.awaited(functools.partial(raise_if_lost, pulse, self._purpose)))
        return self

    def gather(self, message: T, kind: type[T]) -> list[T] | None:
        """Every rank's message, on rank 0."""
        if self._pulse is None:
            return [message]
        envelopes = self._gather(self._pulse, self._envelope(message), None)
        if envelopes is None:
            return None
        decode = msgspec.msgpack.Decoder(kind).decode
        return [message, *(decode(envelope.body) for envelope in envelopes[1:])]

    def scatter(self, answers: Sequence[T] | None, kind: type[T]) -> T:
        """This rank's answer. Rank 0 gives one for each rank, and the others give None."""
        if self._pulse is None:
            assert answers is not None
            return answers[0]
        body = self._scatter(self._pulse, [self._envelope(answer) for answer in answers or ()], None)
        return answers[0] if answers else msgspec.msgpack.decode(body, type=kind)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        with self._resources:
            self._finish(error)

    def _finish(self, error: BaseException | None) -> None:
        pulse = self._pulse
        if pulse is None or self._stage is _Stage.DONE or not isinstance(error, Exception | None):
            return
        envelope = self._envelope(None, None if error is None else self._describe(error, pulse.transport.rank))
        if self._stage is _Stage.WORKING:
            self._gather(pulse, envelope, error)
        self._scatter(pulse, [envelope] * pulse.transport.size, error)

    def _envelope(self, message: object, failure: Failure | None = None) -> Envelope:
        return Envelope(self._purpose, msgspec.Raw(msgspec.msgpack.encode(message)), failure)

    def _gather(self, pulse: Pulse, mine: Envelope, own_error: Exception | None) -> list[Envelope] | None:
        with self._using(pulse):
            if pulse.transport.rank != 0:
                pulse.transport.send(self._channel, 0, msgspec.msgpack.encode(mine))
                self._stage = _Stage.DECIDING
                return None
            since, others = time.monotonic(), range(1, pulse.transport.size)
            received = [mine, *(self._receive(pulse, rank, self._timeout, since) for rank in others)]
        self._stage = _Stage.DECIDING
        self._arrived = [rank for rank, envelope in enumerate(received) if rank and envelope]
        if (failure := self._judge(received, pulse.lost)) is not None:
            self._scatter(pulse, [self._envelope(None, failure)] * pulse.transport.size, own_error)
        return [envelope for envelope in received if envelope]

    def _scatter(self, pulse: Pulse, answers: list[Envelope], own_error: Exception | None) -> msgspec.Raw:
        self._stage = _Stage.DONE
        with self._using(pulse):
            mine = self._send_answers(pulse, answers) if pulse.transport.rank == 0 else self._await_answer(pulse)
        if mine.failure is not None:
            _raise(pulse, mine.failure, own_error)
        return mine.body

    def _send_answers(self, pulse: Pulse, answers: list[Envelope]) -> Envelope:
        transport = pulse.transport
        for rank in range(1, transport.size):
            transport.send(self._channel, rank, msgspec.msgpack.encode(answers[rank]))
        sent = time.monotonic()

        def gives_up() -> bool:
            return time.monotonic() > sent + (_LINGER_AFTER_A_LOSS if pulse.lost else _LINGER)

        # Rank 0 may host the store, and be about to exit.
        with contextlib.suppress(RuntimeError):
            for rank in self._arrived:
                poll(functools.partial(transport.delivered, self._channel, rank), gives_up)
        return answers[0]

    def _await_answer(self, pulse: Pulse) -> Envelope:
        # Longer than rank 0 waits, so that its word on who is missing arrives first.
        answer = self._receive(pulse, 0, 1.5 * self._timeout + 1, time.monotonic())
        if answer is None:
            raise_if_lost(pulse, self._purpose)
            raise pulse.transport.give_up(self._purpose, f"rank 0 did not answer within {self._timeout:g} s.")
        return answer

    def _receive(self, pulse: Pulse, sender: int, timeout: float, since: float) -> Envelope | None:
        data = pulse.wait(lambda: pulse.transport.receive(self._channel, sender), timeout, since)
        return msgspec.msgpack.decode(data, type=Envelope) if data else None

    @contextlib.contextmanager
    def _using(self, pulse: Pulse) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._stage = _Stage.DONE
            pulse.note_store_is_gone()
            raise_if_lost(pulse, self._purpose)
            raise pulse.transport.give_up(
                self._purpose, "rank 0, or the store that the ranks share, is gone."
            ) from error

    def _describe(self, error: Exception, rank: int) -> Failure:
        text = f"The ranks could not {self._purpose}: rank {rank} failed with {type(error).__name__}: {error}"
        return Failure(type(error).__name__, text.encode(errors="replace").decode())

    def _judge(self, received: list[Envelope | None], lost: str | None) -> Failure | None:
        could_not = f"The ranks could not {self._purpose}"
        if absent := [str(rank) for rank, envelope in enumerate(received) if envelope is None]:
            if lost is not None:
                return Failure(GaveUp.__name__, f"{could_not}: {lost}")
            who = f"rank {absent[0]}" if len(absent) == 1 else f"ranks {', '.join(absent[:16])}"
            return Failure(GaveUp.__name__, f"{could_not}: {who} did not arrive within {self._timeout:g} s.")
        have_all_begun = all(envelope and envelope.purpose != BEGINNING for envelope in received)
        for rank, envelope in enumerate(received):
            if have_all_begun and envelope and envelope.purpose != self._purpose:
                return Failure(GaveUp.__name__, f"{could_not}: rank {rank} was trying to {envelope.purpose}.")
        failures = [envelope.failure for envelope in received if envelope and envelope.failure]
        # Damage leads to a fallback, so it is the verdict only if nothing else went wrong.
        return min(
            failures, key=lambda failure: failure.error_class == errors.CorruptCheckpointError.__name__, default=None
        )


def raise_if_lost(pulse: Pulse, purpose: str) -> None:
    if (lost := pulse.lost) is not None:
        raise pulse.transport.give_up(purpose, lost)


def _raise(pulse: Pulse, failure: Failure, own_error: Exception | None) -> NoReturn:
    if failure.error_class == GaveUp.__name__:
        pulse.transport.broken = failure.text
    if own_error is not None and type(own_error).__name__ == failure.error_class:
        raise own_error
    raise _RAISED_ON_ALL_RANKS.get(failure.error_class, CheckpointError)(failure.text) from own_error
