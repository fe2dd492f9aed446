"""What happens between two loop items: the ranks agree on whether to save, and on whether to stop."""

import dataclasses
from collections.abc import Callable

from statekeep.adapters.gradients import Gradients
from statekeep.errors import warn
from statekeep.run.observer import Moment, Observer
from statekeep.run.record import Progress, RankRecord, Resumed
from statekeep.run.schedule import Schedule
from statekeep.run.signals.catching import StopSignals
from statekeep.run.step_checkpointer import StepCheckpointer

_MOST_POSTPONED = 200


class SavePoints:
    """Every rank must make the same calls."""

    def __init__(
        self,
        checkpointer: StepCheckpointer,
        schedule: Schedule,
        gradients: Gradients,
        signals: StopSignals,
        resumed: Resumed | None,
        observer: Observer,
    ) -> None:
        self._observer = observer
        self._checkpointer, self._group = checkpointer, checkpointer.group
        self._schedule, self._gradients, self._signals = schedule, gradients, signals
        self._last_saved = resumed.progress if resumed else None
        self._postponed = 0
        """At how many save points a save that is due has waited for pending gradients."""

    def reach(
        self, progress: Progress, moment: Moment, rank_record: Callable[[], RankRecord], *, must_save: bool = False
    ) -> None:
        """Save if that is due and possible, and exit if a signal has come."""
        self._gradients.end_item()
        if self._observer.before_save_point(progress, moment):
            self._schedule.request({})
        is_due, signal, has_failed = self._group.maximum(
            self._schedule.is_due(), self._signals.received or 0, self._checkpointer.has_failed()
        )
        if has_failed:
            self._checkpointer.wait()
        self._checkpointer.announce()
        saves = bool(is_due or signal or must_save) and self._gradients_allow_saving(must_save)
        if saves:
            self._save(progress, rank_record)
            if signal:
                self._checkpointer.wait()
                self._signals.note_saved()
                raise SystemExit(128 + signal)
        self._observer.after_save_point(progress, moment, has_saved=saves)
        self._gradients.begin_item()

    def agree_on_leaving(self, wants_save: bool) -> tuple[bool, int]:
        """Whether any rank wants a last save, and the signal that any has received, or 0."""
        any_wants_save, signal = self._group.maximum(wants_save, self._signals.received or 0)
        return bool(any_wants_save), signal

    def is_saved(self, progress: Progress) -> bool:
        return progress == self._last_saved

    def add_requested_metrics(self, step: int) -> None:
        self._checkpointer.add_metrics(step, self._schedule.requested or {})

    def save_now(self, progress: Progress, rank_record: Callable[[], RankRecord]) -> None:
        self._gradients_allow_saving(must_save=True)  # For its warning.
        self._save(progress, rank_record)

    def _save(self, progress: Progress, rank_record: Callable[[], RankRecord]) -> None:
        self._checkpointer.save(progress, rank_record, self._schedule.requested or {})
        self._schedule.note_saved()
        self._last_saved, self._postponed = dataclasses.replace(progress), 0

    def _gradients_allow_saving(self, must_save: bool) -> bool:
        accumulating, unreachable = self._group.maximum(
            self._gradients.are_accumulating(), self._gradients.are_unreachable()
        )
        self._postponed += accumulating
        if unreachable and must_save:
            warn("FSDP holds gradients that it has not reduced. This save lacks them, so a resume is not exact.")
        elif self._postponed == _MOST_POSTPONED:
            ending = "It goes on waiting." if unreachable else "It is taken now, with the gradients."
            warn(
                f"A save has waited {_MOST_POSTPONED} items for every optimizer to use or clear its gradients. {ending}"
            )
        return must_save or not accumulating or (self._postponed >= _MOST_POSTPONED and not unreachable)
