"""A run's loops: they count, give each loop its address, and pass a save point between any two items."""

import dataclasses
import enum
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from statekeep.adapters import table as adapters
from statekeep.adapters.gradients import Gradients
from statekeep.errors import warn
from statekeep.run.loader import rest_of_pass
from statekeep.run.observer import Moment, Observer
from statekeep.run.passes import Passes, Start
from statekeep.run.record import START, LoopAddress, Progress, RankRecord, Resumed
from statekeep.run.replay import Phase, Replay
from statekeep.run.save_points import SavePoints
from statekeep.run.schedule import Schedule
from statekeep.run.signals.catching import StopSignals
from statekeep.run.step_checkpointer import StepCheckpointer

T = TypeVar("T")


class _Where(enum.Enum):
    """Where the program is, as far as the run's loops can see."""

    OUTSIDE = enum.auto()
    IN_EPOCH = enum.auto()
    """In an epoch's body, and in no item."""
    IN_ITEM = enum.auto()
    """In an unfinished item, or in the rest of an epoch whose item was left by `break`. The two look the same."""
    LEFT_ITEM = enum.auto()
    """Outside every loop, after a `break` or an exception that left an item unfinished."""


class Loops:
    def __init__(
        self,
        checkpointer: StepCheckpointer,
        schedule: Schedule,
        gradients: Gradients,
        signals: StopSignals,
        resumed: Resumed | None,
        observer: Observer,
    ) -> None:
        self._schedule, self._gradients = schedule, gradients
        self._save_points = SavePoints(checkpointer, schedule, gradients, signals, resumed, observer)
        self._replay = Replay(checkpointer, schedule, gradients, resumed)
        self._passes = Passes(checkpointer.group, resumed.rank_record if resumed else None)
        self._progress = dataclasses.replace(resumed.progress, address=START) if resumed else Progress()
        self._epoch_generators: dict[str, Any] | None = None
        self._depth = 0
        """How many of the run's loops the program is in."""
        self._item_is_unfinished = False
        self._step_was_given = False
        """Whether the program has set this epoch's step number itself."""

    @property
    def step(self) -> int:
        return self._progress.step

    @property
    def progress(self) -> Progress:
        return self._progress

    @property
    def _where(self) -> _Where:
        if self._item_is_unfinished:
            return _Where.IN_ITEM if self._depth else _Where.LEFT_ITEM
        return _Where.IN_EPOCH if self._depth else _Where.OUTSIDE

    # The loops.

    def epochs(self, count: int) -> Iterator[int]:
        progress, replay = self._progress, self._replay
        if self._depth:
            raise RuntimeError("run.epochs must be the outermost of the run's loops.")
        progress.address = LoopAddress(min(count, progress.epoch))
        if progress.epoch >= count and progress.address == replay.goal:
            replay.arrive()
        elif progress.epoch >= count:
            replay.skip_loop(is_one_pass=False)
        while progress.epoch < count:
            if replay.phase is not Phase.LIVE and replay.goal.in_epoch:
                replay.begin_epoch_again()
            else:
                replay.arrive()
            self._epoch_generators = adapters.generator_states()
            progress.address = LoopAddress(progress.epoch, in_epoch=True)
            self._step_was_given = self._item_is_unfinished = False
            yield from self._hand_out(progress.epoch)
            replay.arrive()
            self._finish_epoch()
            self._save_point(Moment.EPOCH_END, must_save=progress.epoch >= count)

    def steps(self, count: int) -> Iterator[int]:
        if self._enter_loop(count) and self.step < count:
            yield from self._items(range(self.step, count), count)

    def batches(self, source: Iterable[T], until: int | None) -> Iterator[T]:
        progress = self._progress
        saved_at = None if self._replay.phase is Phase.LIVE else self._replay.goal
        if not self._enter_loop(until):
            return
        loader, start = self._passes.begin_loop(source, progress, spans_passes=until is not None, saved_at=saved_at)

        def one_pass(start: Start) -> Iterator[T]:
            if start is not Start.REST_OF_PASS:
                loader.epoch, loader.position = progress.passes, 0
            progress.passes = loader.epoch + 1
            return self._items(rest_of_pass(loader), until)

        if until is None:
            before = progress.step
            if start is not Start.AFTER_PASS:
                yield from one_pass(start)
            if not self._depth and progress.step > before:  # An outermost loop leaves a final checkpoint.
                self._save_point(Moment.PASS_END, must_save=True)
            return
        while (before := progress.step) < until:
            yield from one_pass(start)
            if progress.step == before and start is not Start.REST_OF_PASS:
                raise ValueError(f"The loader gave no batch, so step {until} cannot be reached.")
            start = Start.NEW_PASS

    def _enter_loop(self, until: int | None) -> bool:
        """Give a `batches` or `steps` loop its address. False if it had ended before the step was saved."""
        progress, replay = self._progress, self._replay
        epoch_loops = 1 if progress.address.in_epoch else 0
        if self._depth > epoch_loops:
            raise RuntimeError("run.batches and run.steps count steps, so one cannot run inside another.")
        progress.address, self._item_is_unfinished = progress.address.next_loop(), False
        is_one_pass = until is None
        if is_one_pass and not progress.address.in_epoch:
            replay.begin_from_the_top()
        goes_further = until is not None and until > progress.step
        if replay.phase is not Phase.LIVE and progress.address < replay.goal and not goes_further:
            replay.skip_loop(is_one_pass=is_one_pass)
            return False
        replay.arrive()
        return True

    def _items(self, items: Iterable[T], until: int | None) -> Iterator[T]:
        self._save_point(Moment.LOOP_START)
        for item in items:
            self._item_is_unfinished = True
            yield from self._hand_out(item)
            self._finish_item()
            has_ended = until is not None and self.step >= until
            self._save_point(Moment.ITEM_END, must_save=has_ended and not self._depth)
            if has_ended:
                return

    def _hand_out(self, item: T) -> Iterator[T]:
        self._depth += 1
        try:
            yield item
        finally:
            self._depth -= 1

    def _finish_item(self) -> None:
        self._progress.step += 1
        self._item_is_unfinished = False
        self._schedule.note_step(self._progress.step)

    def _finish_epoch(self) -> None:
        progress = self._progress
        if not progress.address.loop and not self._step_was_given:  # With no loop inside, the epoch is the item.
            self._finish_item()
        progress.epoch += 1
        progress.address, self._item_is_unfinished = LoopAddress(progress.epoch), False

    # Saving.

    def _save_point(self, moment: Moment, *, must_save: bool = False) -> None:
        self._save_points.reach(self._progress, moment, self._rank_record, must_save=must_save)

    def _rank_record(self) -> RankRecord:
        return RankRecord(
            generators=adapters.generator_states(),
            epoch_generators=self._epoch_generators if self._progress.address.in_epoch else None,
            gradients=self._gradients.state(),
            seeds=self._passes.seeds,
            loader=self._passes.loader_state(),
            loader_address=self._passes.address,
        )

    def report(self, metrics: Mapping[str, Any]) -> None:
        self._schedule.request(metrics)

    def save(self, step: int | None, metrics: Mapping[str, Any]) -> None:
        """Save now if the program is in none of the loops, and otherwise at the next save point."""
        where = self._where
        if where is _Where.IN_ITEM:
            if step not in (None, self.step, self.step + 1):
                raise ValueError(f"The run's own loop counts the steps and is at {self.step}, so leave step out.")
        elif where is _Where.LEFT_ITEM and sys.exc_info()[1] is not None:
            warn("An exception left the step half done, so it is not saved.")
            return
        elif step is not None:
            self._progress.step, self._step_was_given = step, True
        self._schedule.request(metrics)
        if where in (_Where.OUTSIDE, _Where.LEFT_ITEM) and self._replay.phase is not Phase.REPLAYING:
            self._replay.go_live()
            self._save_point(Moment.HAND_SAVE, must_save=True)

    def leave(self) -> int:
        """Save what the program has reported since the last save. Returns the signal that any rank has got, or 0."""
        progress = self._progress
        has_reported = self._schedule.requested is not None and self._replay.phase is not Phase.REPLAYING
        has_reported, signal = self._save_points.agree_on_leaving(has_reported)
        if not has_reported:
            return signal
        if not self._item_is_unfinished and progress.address != START and self._save_points.is_saved(progress):
            # A rerun repeats the code after the last loop, so the state must stay as that loop left it.
            self._save_points.add_requested_metrics(progress.step)
            return signal
        # The program reported and then left its loops, as early stopping does.
        if self._item_is_unfinished:
            self._finish_item()
        if progress.address.in_epoch:
            self._finish_epoch()
        self._save_points.save_now(progress, self._rank_record)
        return signal

    def warn_if_never_resumed(self) -> None:
        self._replay.warn_if_never_arrived()
