"""The ranks' agreement on a few numbers. It is cheap enough for every step, and uses no device."""

import time

from statekeep.distributed.exchange import Exchange
from statekeep.distributed.pulse import SECONDS_TO_ANSWER, JointWork, Listener, Pulse
from statekeep.distributed.transports.base import CALLER_CHANNEL, Reducer
from statekeep.errors import CheckpointError, warn
from statekeep.runtime import threads

PURPOSE = "agree on a save point"

KEEP_IN_STEP = (
    "Give every rank's loops the same number of items, and restart the job after an error that only some ranks had."
)

_PADDED_COUNT = 8
"""Gloo aborts the process if two ranks' messages differ in length."""

_SLICE = 0.1
"""A signal's handler cannot run while a collective is being waited for, so that is done a little at a time."""

_ROLL_CALL = SECONDS_TO_ANSWER + 5


class _FailedConnection(Listener):
    def has_doubt(self) -> bool:
        return True


class Agreement:
    """For the training loop's thread alone."""

    def __init__(self, pulse: Pulse) -> None:
        self._transport, self._pulse = pulse.transport, pulse
        self._reducer: Reducer | None = None
        self._has_connected = False

    def maximum(self, numbers: list[int], timeout: float) -> list[int]:
        """Ranks that give different counts of numbers are at different calls."""
        count = len(numbers)
        most, negated_least, *found = self._maximum([count, -count, *numbers, *[0] * (_PADDED_COUNT - count)], timeout)
        if most != -negated_least:
            raise self._transport.give_up(PURPOSE, f"they are at different places in the program. {KEEP_IN_STEP}")
        return found[:count]

    def _maximum(self, numbers: list[int], timeout: float) -> list[int]:
        if not self._has_connected:
            self._reducer, self._has_connected = self._connect(timeout), True
        if self._reducer is not None:
            return self._reduce(self._reducer, numbers, timeout)
        with self._exchange(timeout) as exchange:
            given = exchange.gather(numbers, list[int])
            return exchange.scatter(given and [list(map(max, zip(*given, strict=True)))] * len(given), list[int])

    def _exchange(self, timeout: float) -> Exchange:
        return Exchange(self._pulse, PURPOSE, CALLER_CHANNEL, timeout)

    def _connect(self, timeout: float) -> Reducer | None:
        """Either every rank gets a reducer, or none does."""
        transport = self._transport
        with self._exchange(timeout):  # Once they are connecting, no one could say which rank is missing.
            pass
        limit = 30 + transport.size / 50
        with self._exchange(max(timeout, 2 * limit)) as exchange:
            reducer, failure = None, ""
            try:
                reducer = threads.Detached(lambda: transport.open_reducer(limit)).result()
            except RuntimeError as error:
                failure = f"Rank {transport.rank} {error}"
            failures = exchange.gather(failure, str)
            failure = exchange.scatter(failures and [next(filter(None, failures), "")] * transport.size, str)
        if failure and transport.rank == 0:
            warn(f"{failure} Until then, the ranks agree at each save point through their store, which is slower.")
        return None if failure else reducer

    def _reduce(self, reducer: Reducer, numbers: list[int], timeout: float) -> list[int]:
        since = time.monotonic()
        try:
            reducer.start(numbers)
            if (result := reducer.wait(_SLICE)) is None:
                with self._pulse.beating_for(JointWork(timeout)):
                    while (result := reducer.wait(_SLICE)) is None and not self._pulse.is_in_vain(timeout, since):
                        pass
        except RuntimeError as error:
            reducer.abandon()
            with self._pulse.beating_for(_FailedConnection(timeout)):
                raise self._error(timeout, "a connection between them failed.") from error
        except BaseException:
            reducer.abandon()
            raise
        if result is None:
            reducer.abandon()
            raise self._error(timeout, f"not all of them arrived within {timeout:g} s.")
        return result

    def _error(self, timeout: float, cause: str) -> CheckpointError:
        """If a rank is missing, this raises an error that names it."""
        with self._exchange(min(timeout, _ROLL_CALL)):
            pass
        return self._transport.give_up(PURPOSE, cause)
