"""What saves cost training: when `every="auto"` can afford the next, and the warning of a run that mostly waits."""

import contextlib
import os
import time
from collections.abc import Iterator

from statekeep.errors import warn
from statekeep.run.settings import Settings
from statekeep.run.step_checkpointer import StepCheckpointer

_SHARE = 0.008
"""Of the time, for the cost that is measured. The rest of the 1% is for what is not, such as cold caches."""

_FIRST_SAVE = 3
"""A launch's first save costs about this many of its later ones: it takes memory, imports code and makes the plan."""

_MOST_WAITING = 0.1
_LEAST_TO_MENTION = 1.0
_LEAST_WAIT = 0.005


class Pace:
    def __init__(self, checkpointer: StepCheckpointer, settings: Settings) -> None:
        self._checkpointer, self._settings = checkpointer, settings
        self._cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._began = self._last_save = time.monotonic()
        self._stall = self._cpu_before = 0.0
        self._waited, self._waits, self._saves = 0.0, 0, 0
        self._may_warn = checkpointer.group.rank == 0 and settings.every != "auto"

    def can_afford_a_save(self) -> bool:
        """The last one cost its stall, and the CPU time of all background work since, shared out over the cores."""
        if self._settings.every != "auto":
            return False
        cost = self._stall + (self._checkpointer.background_cpu.seconds - self._cpu_before) / self._cores
        if self._saves == 1:
            cost /= _FIRST_SAVE
        return cost <= _SHARE * (time.monotonic() - self._last_save) and not self._checkpointer.would_wait()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        checkpointer, self._last_save = self._checkpointer, time.monotonic()
        self._cpu_before, waited_before = checkpointer.background_cpu.seconds, checkpointer.seconds_waited
        yield
        taken, waited = time.monotonic() - self._last_save, checkpointer.seconds_waited - waited_before
        self._stall, self._saves = taken - waited, self._saves + 1
        self._note_waiting(waited if self._settings.background else taken)

    def _note_waiting(self, seconds: float) -> None:
        """One wait says nothing yet: two saves may follow each other once, as at the end of a loop."""
        self._waited, self._waits = self._waited + seconds, self._waits + (seconds >= _LEAST_WAIT)
        elapsed = time.monotonic() - self._began
        if self._may_warn and self._waits > 1 and self._waited > max(_MOST_WAITING * elapsed, _LEAST_TO_MENTION):
            self._may_warn = False
            warn(
                f"The run has spent {self._waited:.1f} of its {elapsed:.1f} seconds waiting for checkpoints to be "
                f"written. {self._way_out()}"
            )

    def _way_out(self) -> str:
        settings = self._settings
        ways = ["Call run.report and run.save less often"]
        if settings.every is not None:
            ways = ['Pass every="auto" or a longer interval, and call run.report and run.save less often if you do']
        if not settings.background:
            ways.append("pass background=True")
        if settings.local is None:
            ways.append("pass a folder on a fast disk as local, from which steps are copied while training goes on")
        return f"{'; or '.join(ways)}."
