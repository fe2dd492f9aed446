"""Obey a stop signal with no save once a rank is lost, since the save that the signal asks for can never be made."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator

from statekeep.distributed.exchange import JointWork
from statekeep.distributed.group import Group
from statekeep.distributed.pulse import Doubt, Listener, Pulse
from statekeep.run.signals.catching import StopSignals

_log = logging.getLogger("statekeep")

_SECONDS_TO_LEAVE = 5.0
"""After this long, the training thread is taken to be stuck, as in a collective with the lost rank."""

_waits_for_writes: list[None] = []


@contextlib.contextmanager
def waiting_for_a_write() -> Iterator[None]:
    _waits_for_writes.append(None)
    try:
        yield
    finally:
        _waits_for_writes.pop()


@contextlib.contextmanager
def watching(group: Group, signals: StopSignals) -> Iterator[None]:
    """Enter this while the signals are being caught."""
    if (pulse := group.pulse) is None:
        yield
        return
    with pulse.beating_for(_Watch(group.timeout, pulse, signals)):
        try:
            yield
        except Exception as error:
            if not (signals.received and (group.is_broken or pulse.lost)):
                raise
            _log.error("statekeep: stopping on the signal with no further save", exc_info=error)
            raise SystemExit(128 + signals.received) from error


class _Watch(Listener):
    def __init__(self, timeout: float, pulse: Pulse, signals: StopSignals) -> None:
        super().__init__(timeout)
        self._pulse, self._signals = pulse, signals
        self._deadline: float | None = None

    def doubt(self) -> Doubt:
        if not self._signals.pending():
            return Doubt.NONE
        joint = [each for each in self._pulse.listeners if isinstance(each, JointWork)]
        if joint and (_waits_for_writes or any(work.is_holding_up_the_job for work in joint)):
            return Doubt.MUCH
        return Doubt.SOME if joint or not self._signals.ranks_may_leave else Doubt.NONE

    def note_loss(self, lost: str) -> None:
        if (number := self._signals.pending()) is None:
            return
        self._deadline = self._deadline or time.monotonic() + _SECONDS_TO_LEAVE
        if time.monotonic() > self._deadline:
            _log.error("statekeep: stopping on the signal with no further save, since %s", lost)
            os._exit(128 + number)
