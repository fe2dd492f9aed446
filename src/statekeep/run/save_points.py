"""What happens between two loop items: the ranks agree on whether to save, and on whether to stop or to finish."""

from collections.abc import Callable
from typing import NamedTuple

from statekeep.adapters.gradients import Gradients
from statekeep.errors import printable, warn
from statekeep.run.history import Labels
from statekeep.run.observer import Moment, Observer
from statekeep.run.record import Progress, RankRecord, Resumed
from statekeep.run.schedule import Schedule
from statekeep.run.signals.catching import StopSignals
from statekeep.run.state.parts import Parts
from statekeep.run.step_checkpointer import StepCheckpointer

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
        gradients: Gradients,
        parts: Parts,
        signals: StopSignals,
        observer: Observer,
        resumed: Resumed | None,
    ) -> None:
        self._checkpointer, self._group, self._parts = checkpointer, checkpointer.group, parts
        self._schedule, self._gradients, self._signals, self._observer = schedule, gradients, signals, observer
        self.is_finished = resumed is not None and resumed.step.record.finished
        self.last_saved = (resumed.progress.step, resumed.progress.epoch) if resumed else None
        self._saved_weights = resumed.rank_record.notes.weights if resumed else None
        self._all_saved_weights = resumed.rank_record.notes.all_weights if resumed else None
        self._postponed = 0
        """At how many save points a save that is due has waited for pending gradients."""
        self._misplaced_metrics: set[str] = set()
        self.has_exited = False

    def reach(
        self, progress: Progress, moment: Moment, rank_record: Callable[[], RankRecord], *, must_save: bool = False
    ) -> None:
        """Save if that is due and possible, and exit if a signal or a stop has come."""
        schedule = self._schedule
        self._gradients.end_item()
        is_wanted = self._observer.before_save_point(progress, moment)
        is_due, is_needed, finishes, status, has_failed = self._group.maximum(
            is_wanted or schedule.is_due(),
            must_save or bool(schedule.wishes.metrics),  # The next update would change the weights.
            schedule.wishes.finish,
            self._exit_status(schedule.must_stop()),
            self._checkpointer.has_failed(),
        )
        if has_failed:
            self._checkpointer.wait()
        self._checkpointer.announce()
        self.is_finished |= bool(finishes)
        must_save = bool(is_needed or self.is_finished)
        saves = bool(is_due or status or must_save) and self._gradients_allow_saving(must_save)
        if saves:
            self._save(progress, rank_record)
            if status and not (self.is_finished and status == STOPPED):
                self._checkpointer.wait()
                self._signals.note_saved()
                self.has_exited = True
                raise SystemExit(status)
        self._observer.after_save_point(progress, moment, has_saved=saves)
        self._gradients.begin_item()

    def _exit_status(self, stops: bool) -> int:
        return 128 + self._signals.received if self._signals.received else STOPPED * stops

    def agree_on_leaving(self) -> LastWishes:
        wishes = self._schedule.wishes
        saves, finishes, status = self._group.maximum(wishes.save, wishes.finish, self._exit_status(wishes.stop))
        self.is_finished |= bool(finishes)
        return LastWishes(bool(saves), bool(finishes or status == STOPPED), status)

    def label_last_step(self) -> None:
        """Add what the program has asked for to the step that is saved already."""
        assert self.last_saved is not None
        wishes, step, ranking = self._schedule.wishes, self.last_saved[0], self._checkpointer.ranking_metric
        others = [name for name, mark in wishes.measured_on.items() if self._saved_weights not in (None, mark.sample)]
        if others:
            fate = f"{printable(ranking)} is left out, since it ranks the steps" if ranking in others else "it is added"
            warn(
                f"The weights have changed since the last loop saved step {step}, so {printable(', '.join(others))} "
                f"was not measured on that step's; {fate}. run.save(metrics=...) replaces the step with the state as "
                "it is now."
            )
        metrics = {name: value for name, value in wishes.metrics.items() if name != ranking or name not in others}
        self._checkpointer.relabel(step, Labels(metrics, self.is_finished))

    def save_now(self, progress: Progress, rank_record: Callable[[], RankRecord]) -> None:
        self._gradients_allow_saving(must_save=True)  # For its warning.
        self._save(progress, rank_record)

    def _save(self, progress: Progress, rank_record: Callable[[], RankRecord]) -> None:
        weights = self._parts.weights_mark()
        metrics = self._metrics_for_this_step(weights.sample)

        def with_weights() -> RankRecord:
            record = rank_record()
            record.notes.weights, record.notes.all_weights = weights.sample, weights.of_all
            return record

        has_other_weights = self._saved_weights not in (None, weights.sample)
        self._checkpointer.save(progress, with_weights, Labels(metrics, self.is_finished, has_other_weights))
        self._schedule.note_saved()
        self.last_saved, self._postponed = (progress.step, progress.epoch), 0
        self._saved_weights, self._all_saved_weights = weights.sample, weights.of_all

    def _metrics_for_this_step(self, sample: int) -> dict[str, float]:
        """One that was reported before an update goes to the last step, if that has the weights it was measured on."""
        wishes = self._schedule.wishes
        outdated = {name: mark for name, mark in wishes.measured_on.items() if mark.sample != sample}
        saved = self._all_saved_weights
        of_last_step = {name: wishes.metrics[name] for name, mark in outdated.items() if mark.of_all == saved}
        if self._group.maximum(bool(of_last_step))[0]:
            assert self.last_saved is not None
            self._checkpointer.relabel(self.last_saved[0], Labels(of_last_step))
        for name, mark in outdated.items():
            if name not in of_last_step and (mark.is_certain or name == self._checkpointer.ranking_metric):
                self._warn_of_other_weights(name)
        return {name: value for name, value in wishes.metrics.items() if name not in of_last_step}

    def _warn_of_other_weights(self, metric: str) -> None:
        if metric not in self._misplaced_metrics:
            self._misplaced_metrics.add(metric)
            warn(
                f"The metric {printable(metric)} is stored with other weights than the state had when it was "
                "reported. A step is saved between two loop items, so report after an item's update, not before it."
            )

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
