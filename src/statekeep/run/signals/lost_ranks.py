"""Obey a stop signal with no save once a rank is lost, since the save that the signal asks for can never be made."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator

from statekeep.distributed.group import Group
from statekeep.distributed.pulse import JointWork, Listener, Pulse
from statekeep.errors import log
from statekeep.run.signals.catching import StopSignals

_SECONDS_TO_ARRIVE = 3.0
"""Before the ranks have met, none can be told from a dead one. But there is nothing to save yet either."""

_SECONDS_TO_LEAVE = 3.0
"""After this long, the training thread is taken to be stuck, as in a collective with the lost rank."""


@contextlib.contextmanager
def watching(group: Group, signals: StopSignals) -> Iterator[None]:
    """Enter this while the signals are being caught."""
    if (pulse := group.pulse) is None:
        yield
        return
    earlier_error = sys.exc_info()[1]
    pulse.tell_whether_left(False)
    with pulse.beating_for(_Watch(group.timeout, pulse, signals)):
        try:
            yield
        finally:
            # This is also the error of the program's own `with` block, which is not thrown in here.
            if (error := sys.exc_info()[1]) is not None and error is not earlier_error:
                if signals.received and isinstance(error, Exception) and (group.is_broken or pulse.lost):
                    log.error("statekeep: stopping on the signal with no further save", exc_info=error)
                    raise SystemExit(128 + signals.received) from error
                if not (isinstance(error, SystemExit) and signals.is_exit_agreed):
                    pulse.tell_whether_left(True)


class _Watch(Listener):
    def __init__(self, timeout: float, pulse: Pulse, signals: StopSignals) -> None:
        super().__init__(timeout)
        self._pulse, self._signals = pulse, signals
        self._doubted_at: float | None = None
        self._lost_at: float | None = None

    def has_doubt(self) -> bool:
        needs_all = not self._signals.ranks_may_leave or any(type(each) is JointWork for each in self._pulse.listeners)
        return needs_all and self._signals.pending() is not None

    def look(self) -> None:
        pulse, now, number = self._pulse, time.monotonic(), self._signals.pending()
        if number is None or not self.has_doubt():
            return
        self._doubted_at = self._doubted_at or now
        if not pulse.has_met and now > self._doubted_at + _SECONDS_TO_ARRIVE:
            pulse.lost = "a signal came before every rank had entered the run."
        if pulse.lost is not None:
            self._lost_at = self._lost_at or now
            if now > self._lost_at + _SECONDS_TO_LEAVE:
                log.error("statekeep: stopping on the signal with no further save, since %s", pulse.lost)
                os._exit(128 + number)
