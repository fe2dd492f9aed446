"""Save the state at a save point as one step, or as two if a metric was measured on weights that have changed since."""

import enum
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from statekeep.errors import printable, warn
from statekeep.run.earlier_weights import EarlierWeights
from statekeep.run.history import Labels
from statekeep.run.measurements import EarlierStep, Measurement, Measurer, choose_earlier_step
from statekeep.run.record import Progress, RankRecord, Resumed
from statekeep.run.schedule import Wishes
from statekeep.run.state.weights import WeightsMark
from statekeep.run.step_checkpointer import StepCheckpointer


class Reason(enum.Enum):
    """The strongest one for a save."""

    METRICS = enum.auto()
    DUE = enum.auto()
    END = enum.auto()
    """Training may end here, and metrics may then be added to the step."""


class LastStep(NamedTuple):
    number: int
    reached: tuple[int, int]
    """The step and the epoch that a resume from it goes on at."""
    weights: WeightsMark | None
    """Of those that it shows. Steps of early releases have none."""

    def shows_other_weights_than(self, mark: WeightsMark) -> bool:
        return self.weights is not None and not self.weights.has_main_weights_of(mark)

    def is_at(self, progress: Progress) -> bool:
        return self.number == progress.step and self.reached == (progress.step, progress.epoch)


class StepSaver:
    """Every rank must make the same calls. The metrics that are recorded are rank 0's."""

    def __init__(self, checkpointer: StepCheckpointer, measurer: Measurer, resumed: Resumed | None) -> None:
        self._checkpointer, self._group, self._measurer = checkpointer, checkpointer.group, measurer
        self._ranking = checkpointer.ranking_metric
        self.last: LastStep | None = None
        if resumed is not None:
            notes, reached = resumed.rank_record.notes, (resumed.progress.step, resumed.progress.epoch)
            weights = None if notes.weights is None else WeightsMark(notes.weights, *notes.weight_hashes)
            self.last = LastStep(resumed.step.number, reached, weights)
        self._hiding_later_weights: list[str] = []
        """The metrics for which the last step shows earlier weights, if no other step of its number can exist."""
        self._misplaced: set[str] = set()

    def save(
        self,
        progress: Progress,
        rank_record: Callable[[], RankRecord],
        wishes: Wishes,
        *,
        is_finished: bool,
        reason: Reason,
    ) -> None:
        def save_step(
            metrics: Mapping[str, float],
            shown: WeightsMark,
            earlier: EarlierWeights | None = None,
            next_metrics: dict[str, float] | None = None,
        ) -> None:
            def with_notes() -> RankRecord:
                record = rank_record()
                notes = record.notes
                notes.weights, notes.weight_hashes, notes.next_metrics = shown.sample, shown[1:], next_metrics
                return record

            has_other_weights = self.last is not None and self.last.shows_other_weights_than(shown)
            self._checkpointer.save(progress, with_notes, Labels(metrics, is_finished, has_other_weights), earlier)
            self.last = LastStep(earlier.step if earlier else progress.step, (progress.step, progress.epoch), shown)

        metrics, self._hiding_later_weights = dict(wishes.metrics), []
        may_have_metrics = (
            bool(metrics) or reason is Reason.END or bool(self.last and self.last.number == progress.step)
        )
        now, names = self._measurer.at_save(wishes.measurements, is_exact=may_have_metrics)
        outdated = {name: wishes.measurements[name] for name in names}
        if not self._group.maximum(bool(outdated))[0]:
            save_step(metrics, now)
            return
        self._add_to_last_step(progress, metrics, outdated)
        names, earlier = self._find_earlier_weights(progress, metrics, outdated)
        shown = outdated[names[0]].mark if earlier and names[0] in outdated else now
        measured = {name: metrics.pop(name) for name in names if name in metrics} if earlier else {}
        if earlier and earlier.step == progress.step:
            save_step(measured | self._warn_of_misplaced(metrics, metrics), shown, earlier)
            self._hiding_later_weights = names
            return
        metrics = self._warn_of_misplaced(metrics, outdated)
        needs_own_step = not earlier or self._group.maximum(bool(metrics) or reason is not Reason.METRICS)[0]
        if earlier:
            save_step(measured, shown, earlier, metrics if needs_own_step else None)
        if needs_own_step:
            save_step(metrics, now)

    def _add_to_last_step(
        self, progress: Progress, metrics: dict[str, float], outdated: dict[str, Measurement]
    ) -> None:
        """If that was saved just before the report, it has the weights already. Those metrics leave both mappings."""
        last = self.last
        if last is None or last.weights is None or last.number == progress.step:
            return
        names = [
            name for name, at in outdated.items() if (at.step, at.mark.of_all) == (last.number, last.weights.of_all)
        ]
        if self._group.maximum(bool(names))[0]:
            self._checkpointer.relabel(last.number, Labels({name: metrics.pop(name) for name in names}))
        for name in names:
            del outdated[name]

    def _find_earlier_weights(
        self, progress: Progress, metrics: Mapping[str, float], outdated: Mapping[str, Measurement]
    ) -> tuple[list[str], EarlierWeights | None]:
        """With the metrics that were measured on them. A step's number has one set of weights."""

        def choose() -> EarlierStep | None:
            if (chosen := choose_earlier_step(outdated, self._ranking)) is None:
                return None
            if chosen.step >= progress.step:
                chosen.step, chosen.epoch = progress.step, progress.epoch
                is_taken = any(name not in outdated for name in metrics)
            else:
                is_taken = self._checkpointer.is_ranked(chosen.step)
            return None if is_taken and self._ranking not in chosen.metrics else chosen

        self._checkpointer.wait()
        if (chosen := self._group.on_leader("find the weights of a metric", choose, EarlierStep | None)) is None:
            return [], None
        own = outdated.get(chosen.metrics[0])
        return chosen.metrics, self._checkpointer.earlier_weights(chosen.step, chosen.epoch, own and own.copy)

    def _warn_of_misplaced(self, metrics: dict[str, float], misplaced: Collection[str]) -> dict[str, float]:
        """The metrics to store, which lack the ranking one if it is misplaced."""
        others = [name for name in metrics if name in misplaced]
        for name in others:
            if name not in self._misplaced:
                self._misplaced.add(name)
                fate = "left out, since it ranks the steps" if name == self._ranking else "stored with other weights"
                warn(
                    f"No step can hold the weights that the metric {printable(name)} was measured on, so it is "
                    f"{fate}. Report it after the item's last change to the weights, and on every "
                    "rank if they are sharded."
                )
        return {name: value for name, value in metrics.items() if name != self._ranking or name not in others}

    def label_last_step(self, wishes: Wishes, *, is_finished: bool) -> None:
        """Add what the program has asked for to the step that is saved already."""
        assert self.last is not None
        last, ranking = self.last, self._ranking
        others = [name for name, at in wishes.measurements.items() if last.shows_other_weights_than(at.mark)]
        if others:
            fate = f"{printable(ranking)} is left out, since it ranks the steps" if ranking in others else "it is added"
            warn(
                f"The weights have changed since the last loop saved step {last.number}, so "
                f"{printable(', '.join(others))} was not measured on that step's; {fate}. run.save(metrics=...) "
                "replaces the step with the state as it is now."
            )
        metrics = {name: value for name, value in wishes.metrics.items() if name != ranking or name not in others}
        self._checkpointer.relabel(last.number, Labels(metrics, is_finished))

    def warn_if_the_last_weights_are_hidden(self) -> None:
        if self._hiding_later_weights and self.last is not None and self._group.rank == 0:
            warn(
                f"Step {self.last.number}, the last, shows the weights that "
                f"{printable(', '.join(self._hiding_later_weights))} was measured on, and the program changed them "
                "after the report. Only a resume gets the later ones. To have those too, pass the model to "
                "statekeep.save."
            )
