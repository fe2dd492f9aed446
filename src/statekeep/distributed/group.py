"""Steps that all ranks take together: either all get a result, or all raise and name the rank at fault."""

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from statekeep import errors
from statekeep.distributed.transports import Transport, poll, transport_for
from statekeep.errors import CheckpointError

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0
CONTROL, WRITES = 0, 1
"""Channels. The first belongs to the caller's thread, and the second to the one save that is under way."""

_LINGER = 5.0


class GaveUp(CheckpointError):
    """Rank 0 did not hear what it expected from every rank, so it decided nothing."""


_SHARED: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(errors.CorruptCheckpointError, errors.FormatError, errors.MismatchError, errors.ReplacedError),
        *(errors.UnsupportedValueError, FileExistsError, FileNotFoundError, ValueError, GaveUp),
    )
}


class _Message(msgspec.Struct, array_like=True):
    purpose: str
    body: Any = None
    failure: tuple[str, str] | None = None
    """An error's class and text."""


class Group:
    """The processes that share a checkpoint. With no transport, it is this process alone."""

    def __init__(self, transport: Transport | None = None, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._transport = transport
        self.timeout = timeout
        self.rank, self.size = (transport.rank, transport.size) if transport else (0, 1)
        self.is_local = transport is None

    @classmethod
    def of(cls, group: object, timeout: Any = None) -> "Group":
        seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
        if seconds is not None and not seconds > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        return cls(None if group is None else transport_for(group), seconds or DEFAULT_TIMEOUT)

    @property
    def is_broken(self) -> bool:
        return self._transport is not None and self._transport.broken is not None

    def check_threads(self) -> None:
        if self._transport and not self._transport.allows_threads:
            raise ValueError("A background save needs MPI_THREAD_MULTIPLE. Pass background=False.")

    def exchange(
        self,
        purpose: str,
        offer: Callable[[], Any],
        decide: Callable[[list[Any]], Sequence[Any]],
        channel: int = CONTROL,
    ) -> Any:
        """Every rank makes an offer, rank 0 decides on them all, and each gets its own answer.

        Offers and answers are plain data. `purpose` completes "could not ...", and must be the same on all.
        """
        transport = self._transport
        if transport is None or self.size == 1:
            return decide([offer()])[0]
        self._prepare(transport, purpose)
        return self._exchange(transport, purpose, offer, decide, channel, self.timeout)

    def together(self, purpose: str, work: Callable[[], T]) -> T:
        """Do local work on every rank; if it fails on one, raise on all."""
        result: list[T] = []
        self.exchange(purpose, lambda: result.append(work()), lambda offers: offers)
        return result[0]

    def by_leader(self, purpose: str, work: Callable[[], T]) -> T:
        """Do work on rank 0 alone, and give every rank its result."""
        return self.exchange(purpose, lambda: None, lambda offers: [work()] * len(offers))  # type: ignore[no-any-return]

    def maximum(self, *numbers: int) -> list[int]:
        """For each number or flag, the largest that any rank gave."""
        if (transport := self._transport) is None or self.size == 1:
            return list(numbers)
        purpose = "agree on a save point"
        self._prepare(transport, purpose)
        try:
            return transport.maximum(list(map(int, numbers)), self.timeout)
        except RuntimeError:
            self._exchange(transport, purpose, lambda: None, list, CONTROL, min(self.timeout, 10))  # Who is gone?
            raise

    def _prepare(self, transport: Transport, purpose: str) -> None:
        if transport.broken:
            raise CheckpointError(f"The ranks are out of step, so restart the job. Earlier: {transport.broken}")
        if not transport.ready:
            self._exchange(transport, purpose, lambda: None, list, CONTROL, self.timeout)
            transport.isolate()

    def _exchange(
        self,
        transport: Transport,
        purpose: str,
        offer: Callable[[], Any],
        decide: Callable[[list[Any]], Sequence[Any]],
        channel: int,
        timeout: float,
    ) -> Any:
        own_error: Exception | None = None
        try:
            mine = _Message(purpose, offer())
        except Exception as error:
            own_error, mine = error, _Message(purpose, failure=_describe(error, self.rank, purpose))
        try:
            if self.rank == 0:
                answer, own_error = self._lead(transport, mine, own_error, decide, channel, timeout)
            else:
                answer = self._follow(transport, mine, channel, timeout)
        except RuntimeError as error:
            transport.broken = f"could not {purpose}: rank 0, or the store that the ranks share, is gone."
            raise CheckpointError(f"The ranks {transport.broken}") from error
        if answer.failure is None:
            return answer.body
        name, text = answer.failure
        if name == "GaveUp":
            transport.broken = text
        if own_error is not None and type(own_error).__name__ == name:
            raise own_error
        raise _SHARED.get(name, CheckpointError)(text) from own_error

    def _follow(self, transport: Transport, mine: _Message, channel: int, timeout: float) -> _Message:
        transport.send(channel, 0, msgspec.msgpack.encode(mine))
        # Longer than rank 0 waits, so that its word on who is missing arrives first.
        answer = _receive(transport, channel, 0, time.monotonic() + 1.5 * timeout + 1)
        if answer is None:
            transport.broken = f"could not {mine.purpose}: rank 0 did not answer within {timeout:g} s."
            raise CheckpointError(f"The ranks {transport.broken}")
        return answer

    def _lead(
        self,
        transport: Transport,
        mine: _Message,
        own_error: Exception | None,
        decide: Callable[[list[Any]], Sequence[Any]],
        channel: int,
        timeout: float,
    ) -> tuple[_Message, Exception | None]:
        purpose, deadline = mine.purpose, time.monotonic() + timeout
        offers = [mine, *(_receive(transport, channel, rank, deadline) for rank in range(1, self.size))]
        failure = _verdict(offers, purpose, timeout)
        bodies: Sequence[Any] = [None] * self.size
        if failure is None:
            try:
                bodies = decide([offer.body for offer in offers if offer])
            except Exception as error:
                own_error, failure = error, _describe(error, 0, purpose)
        for rank in range(1, self.size):
            transport.send(channel, rank, msgspec.msgpack.encode(_Message(purpose, bodies[rank], failure)))
        deadline = time.monotonic() + _LINGER  # Rank 0 may host the store, and be about to exit.
        with contextlib.suppress(RuntimeError):
            for rank in (rank for rank in range(1, self.size) if offers[rank]):
                poll(lambda: transport.delivered(channel, rank), deadline)  # noqa: B023
        return _Message(purpose, bodies[0], failure), own_error


def _receive(transport: Transport, channel: int, sender: int, deadline: float) -> _Message | None:
    found: list[bytes] = []

    def arrived() -> bool:
        if (data := transport.receive(channel, sender)) is not None:
            found.append(data)
        return bool(found)

    return msgspec.msgpack.decode(found[0], type=_Message) if poll(arrived, deadline) else None


def _describe(error: Exception, rank: int, purpose: str) -> tuple[str, str]:
    text = f"The ranks could not {purpose}: rank {rank} failed with {type(error).__name__}: {error}"
    return type(error).__name__, text.encode(errors="replace").decode()


def _verdict(offers: list[_Message | None], purpose: str, timeout: float) -> tuple[str, str] | None:
    if absent := [str(rank) for rank, offer in enumerate(offers) if offer is None]:
        who = f"rank {absent[0]}" if len(absent) == 1 else f"ranks {', '.join(absent[:16])}"
        return "GaveUp", f"The ranks could not {purpose}: {who} did not arrive within {timeout:g} s."
    for rank, offer in enumerate(offers):
        if offer and offer.purpose != purpose:
            return "GaveUp", f"The ranks could not {purpose}: rank {rank} was trying to {offer.purpose}."
    failures = [offer.failure for offer in offers if offer and offer.failure]
    # Damage leads to a fallback, so it is the verdict only if nothing else went wrong.
    return min(failures, key=lambda failure: failure[0] == "CorruptCheckpointError", default=None)


def default_group() -> object:
    """PyTorch's default process group, if the program has one."""
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist and dist.is_available() and dist.is_initialized() else None
