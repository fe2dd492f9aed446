"""What happens between two loop items: the ranks agree on whether to save, and on whether to stop or to finish."""

from collections.abc import Callable
from typing import NamedTuple

from statekeep.adapters.gradients import Gradients
from statekeep.errors import warn
from statekeep.run.observer import Moment, Observer
from statekeep.run.pace import Pace
from statekeep.run.record import Progress, RankRecord, Resumed
from statekeep.run.schedule import Schedule
from statekeep.run.signals.catching import StopSignals
from statekeep.run.step_checkpointer import StepCheckpointer
from statekeep.run.step_saver import Reason, StepSaver

STOPPED = 75
"""The exit status for "try again later", which is EX_TEMPFAIL."""

_MOST_POSTPONED = 200


class LastWishes(NamedTuple):
    """What any rank wants on leaving."""

    save: bool
    keep_the_place: bool
    """It has called `stop` or `finish`, which need a save only if there are steps that none has."""
    status: int


class SavePoints:
    """Every rank must make the same calls."""

    def __init__(
        self,
        checkpointer: StepCheckpointer,
        schedule: Schedule,
        pace: Pace,
        gradients: Gradients,
        saver: StepSaver,
        signals: StopSignals,
        observer: Observer,
        resumed: Resumed | None,
    ) -> None:
        self._checkpointer, self._group, self._saver = checkpointer, checkpointer.group, saver
        self._schedule, self._gradients, self._signals, self._observer = schedule, gradients, signals, observer
        self._pace = pace
        self.is_finished = resumed is not None and resumed.step.record.finished
        self._postponed = 0
        """At how many save points a save that is due has waited for pending gradients."""
        self.has_exited = False

    def reach(
        self, progress: Progress, moment: Moment, rank_record: Callable[[], RankRecord], *, must_save: bool = False
    ) -> None:
        """Save if that is due and possible, and exit if a signal or a stop has come."""
        schedule = self._schedule
        self._gradients.end_item()
        is_wanted = self._observer.before_save_point(progress, moment)
        is_due, is_early, is_needed, finishes, status, has_failed = self._group.maximum(
            is_wanted or schedule.is_due(),
            not (schedule.has_unsaved_steps and self._pace.can_afford_a_save()),
            must_save or bool(schedule.wishes.metrics),  # The next update would change the weights.
            schedule.wishes.finish,
            self._exit_status(schedule.must_stop()),
            self._checkpointer.has_failed(),
        )
        if has_failed:
            self._checkpointer.wait_until_durable()
        self._checkpointer.announce()
        self.is_finished |= bool(finishes)
        reason = Reason.METRICS
        if self.is_finished or (must_save and moment not in (Moment.HAND_SAVE, Moment.LOOP_START)):
            reason = Reason.END
        elif must_save or is_wanted or not is_early or schedule.is_time_to_save() or schedule.wishes.save_itself:
            reason = Reason.DUE
        must_save = bool(is_needed or self.is_finished)
        saves = bool(is_due or not is_early or status or must_save) and self._gradients_allow_saving(must_save)
        if saves:
            self._signals.ranks_may_leave |= bool(status)
            self._save(progress, rank_record, reason)
            if status and not (self.is_finished and status == STOPPED):
                self._checkpointer.wait_until_durable()
                self._signals.note_saved()
                self.has_exited = True
                raise SystemExit(status)
        self._observer.after_save_point(progress, has_saved=saves)
        self._gradients.begin_item()

    def _exit_status(self, stops: bool) -> int:
        return 128 + self._signals.received if self._signals.received else STOPPED * stops

    def agree_on_leaving(self) -> LastWishes:
        wishes, self._signals.ranks_may_leave = self._schedule.wishes, True
        saves, finishes, status = self._group.maximum(wishes.save, wishes.finish, self._exit_status(wishes.stop))
        self.is_finished |= bool(finishes)
        return LastWishes(bool(saves), bool(finishes or status == STOPPED), status)

    def save_now(self, progress: Progress, rank_record: Callable[[], RankRecord]) -> None:
        self._gradients_allow_saving(must_save=True)  # For its warning.
        self._save(progress, rank_record, Reason.DUE)

    def _save(self, progress: Progress, rank_record: Callable[[], RankRecord], reason: Reason) -> None:
        with self._pace.saving():
            self._saver.save(progress, rank_record, self._schedule.wishes, is_finished=self.is_finished, reason=reason)
        self._schedule.note_saved()
        self._postponed = 0

    def _gradients_allow_saving(self, must_save: bool) -> bool:
        self._gradients.look_again()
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
