"""A run's loops: they count, tell the replay where the program is, and pass a save point between any two items."""

import dataclasses
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from statekeep.adapters import table as adapters
from statekeep.adapters.loaders import Loader
from statekeep.run.data.passes import Passes, Start
from statekeep.run.journal import Ending, Kind
from statekeep.run.loop import Loop, Visit
from statekeep.run.observer import Moment
from statekeep.run.record import START, LoopAddress, Notes, Progress, RankRecord, Resumed, Slot
from statekeep.run.replay.replay import Phase, Replay, Tools
from statekeep.run.replay.route import Action, Call, Choice
from statekeep.run.save_points import SavePoints

T = TypeVar("T")

_LEFT_UNSEEN = " If the other was left by break, do not keep an iterator over it, such as an enumerate, under a name."


class Loops:
    def __init__(
        self, tools: Tools, replay: Replay, passes: Passes, save_points: SavePoints, resumed: Resumed | None
    ) -> None:
        self._tools, self._replay, self._passes, self._save_points = tools, replay, passes, save_points
        self.progress = dataclasses.replace(resumed.progress, address=START) if resumed else Progress()
        self._loader_address = resumed.rank_record.loader_address if resumed else None
        self._epoch_generators: dict[str, Any] | None = None
        self._open: list[Visit] = []
        """The loops that the program is in, outermost first."""
        self.item_is_unfinished = False
        self.step_was_given = False
        """Whether the program has set this epoch's step number itself."""
        self.begun = 0

    @property
    def is_inside(self) -> bool:
        return bool(self._open)

    @property
    def is_surely_inside(self) -> bool:
        return bool(self._open) and not self._open[0].is_paused

    @property
    def is_in_epoch(self) -> bool:
        return bool(self._open) and _is_epochs(self._open[0])

    # What the program calls.

    def epochs(self, call: Call) -> Loop[int]:
        visit = Visit()
        return self._loop(self._epochs(call, visit), visit, lambda: self._length(call))

    def steps(self, call: Call) -> Loop[int]:
        visit = Visit()
        return self._loop(self._steps(call, visit), visit, lambda: self._length(call))

    def batches(self, call: Call, loader: Loader) -> Loop[Any]:
        visit, holder = Visit(), [loader]
        return self._loop(self._batches(call, visit, holder), visit, lambda: self._length(call, *holder))

    def _loop(self, items: Generator[T, None, None], visit: Visit, length: Callable[[], int | None]) -> Loop[T]:
        def until_left() -> Generator[T, None, None]:
            try:
                yield from items
            finally:
                self._leave(visit)

        return Loop(until_left(), visit, length, self._pause)

    def _length(self, call: Call, loader: Loader | None = None) -> int | None:
        choice = self._replay.choose(call, self._next_address(call), self.progress)
        if choice.action is Action.SKIP or self._save_points.is_finished:
            return int(choice.action is Action.REPLAY_EPOCH)
        if choice.limit is not None:
            return choice.limit - (self.progress.epoch if call.kind is Kind.EPOCHS else self.progress.step)
        reenters = choice.action is Action.REENTER
        return self._passes.batches_left(loader, self.progress, reenters=reenters) if loader else 0

    # The loops.

    def _epochs(self, call: Call, visit: Visit) -> Generator[int, None, None]:
        progress, replay = self.progress, self._replay
        if (choice := self._begin(call, visit, None)) is None:
            return
        assert choice.limit is not None
        if replay.phase is Phase.LIVE and progress.epoch < choice.limit and not self._save_points.is_finished:
            self.save_point(Moment.LOOP_START, must_save=replay.journal.follows_changes)
        while progress.epoch < choice.limit and (replay.phase is not Phase.LIVE or not self._save_points.is_finished):
            self._epoch_generators = replay.begin_stretch(is_top_of_epoch=True)
            progress.address = LoopAddress(progress.epoch, in_epoch=True)
            self.step_was_given = self.item_is_unfinished = False
            yield from self._hand_out(progress.epoch, visit)
            if (
                self._save_points.is_finished
            ):  # The step stays as it was saved, in this epoch, for a fork to go on from.
                break
            self.finish_epoch()
            self._note_limit(visit, has_reached_it=progress.epoch >= choice.limit)
            self.save_point(Moment.EPOCH_END, must_save=progress.epoch >= choice.limit)
        if replay.phase is not Phase.LIVE:  # The program now has fewer epochs than were finished.
            replay.arrive()
        self._end(visit)

    def _steps(self, call: Call, visit: Visit) -> Generator[int, None, None]:
        if (choice := self._begin(call, visit, None)) is None:
            return
        assert choice.limit is not None
        if self.progress.step < choice.limit and not self._save_points.is_finished:
            yield from self._items(range(self.progress.step, choice.limit), choice.limit, visit)
        self._end(visit)

    def _batches(self, call: Call, visit: Visit, holder: list[Loader]) -> Generator[Any, None, None]:
        """The loader comes in a list, so that the loop's own reference to it can be dropped."""
        progress, passes = self.progress, self._passes
        if (choice := self._begin(call, visit, holder[0])) is None:
            holder.clear()
            return
        assert visit.event is not None
        until, reenters = choice.limit, visit.event.loader if choice.action is Action.REENTER else None
        known, start = passes.begin_loop(
            holder.pop(), self._slot(call), progress, spans_passes=until is not None, reenters=reenters
        )
        visit.event.loader, self._loader_address, before = known.facts.number, progress.address, progress.step
        if until is None:
            if start is not Start.AFTER_PASS and not self._save_points.is_finished:
                yield from self._items(passes.batches(known, start, progress), None, visit)
            if visit is self._open[0] and progress.step > before and not self._save_points.is_finished:
                self._note_limit(visit, has_reached_it=True)
                self.save_point(Moment.PASS_END, must_save=True)  # An outermost loop leaves a final checkpoint.
        empty_passes = 0  # The rest of a pass may be empty, and so may a new one over a stream that keeps its place.
        while until is not None and (before := progress.step) < until and not self._save_points.is_finished:
            yield from self._items(passes.batches(known, start, progress), until, visit)
            empty_passes = empty_passes + 1 if progress.step == before else 0
            if empty_passes > 2:
                raise ValueError(f"The loader gave no batch, so step {until} cannot be reached.")
            start = Start.NEW_PASS
        self._end(visit)

    def _items(self, items: Iterable[T], until: int | None, visit: Visit) -> Generator[T, None, None]:
        self.save_point(Moment.LOOP_START, must_save=self._replay.journal.follows_changes)
        if self._save_points.is_finished:
            return
        for item in items:
            self.item_is_unfinished = True
            yield from self._hand_out(item, visit)
            self.finish_item()
            has_ended = until is not None and self.progress.step >= until
            self._note_limit(visit, has_reached_it=has_ended)
            self.save_point(Moment.ITEM_END, must_save=has_ended and visit is self._open[0])
            if has_ended or self._save_points.is_finished:
                return

    def _hand_out(self, item: T, visit: Visit) -> Generator[T, None, None]:
        visit.items_left = visit.items_left and visit.items_left - 1
        yield item
        if visit not in self._open:
            raise RuntimeError(_nesting_rule(visit.displaced_by))
        for inner in self._open[self._open.index(visit) + 1 :]:
            self._leave(inner)

    def finish_item(self) -> None:
        self.progress.step += 1
        self.item_is_unfinished = False
        self._tools.schedule.note_step(self.progress.step)

    def finish_epoch(self) -> None:
        progress = self.progress
        self._replay.end_epoch()
        if not progress.address.loop and not self.step_was_given:  # With no loop inside, the epoch is the item.
            self.finish_item()
        progress.epoch += 1
        progress.address, self.item_is_unfinished = LoopAddress(progress.epoch), False

    # Beginning and ending.

    def _begin(self, call: Call, visit: Visit, loader: Loader | None) -> Choice | None:
        """None if the loop gets an empty pass."""
        self._leave_loops_that_cannot_hold(call)
        progress, replay, length = self.progress, self._replay, self._length(call, loader)
        progress.address = self._next_address(call)
        if self._save_points.is_finished and not replay.expects_a_loop:
            return None
        self.item_is_unfinished, self.begun = False, self.begun + 1
        choice, visit.event = replay.begin_loop(call, progress.address._replace(in_epoch=self.is_in_epoch), progress)
        if choice.action is Action.SKIP:
            if loader is not None and visit.event.loader is not None:
                self._passes.loaders.recognise(loader, self._slot(call), visit.event.loader)
            visit.items_left = 0
            replay.begin_stretch()
            return None
        visit.items_left = length
        self._open.append(visit)
        self._tools.gradients.look_again()
        return choice

    def _leave_loops_that_cannot_hold(self, call: Call) -> None:
        for visit in self._open[::-1]:
            can_hold = _is_epochs(visit) and call.kind is not Kind.EPOCHS
            if visit.is_paused or (visit.is_wrapped and not can_hold):
                visit.displaced_by = call.kind
                self._leave(visit, is_in_time=False)
            elif not can_hold:
                raise RuntimeError(_nesting_rule(call.kind) + _LEFT_UNSEEN)

    def leave_paused_bars(self, *, sets_the_step: bool) -> None:
        """A bar that was left by `break` still holds its loop. One over items may go on in a later chunk."""
        for visit in self._open[::-1]:
            if visit.is_paused and visit.is_wrapped and (sets_the_step or _is_epochs(visit)):
                self._leave(visit)

    def _next_address(self, call: Call) -> LoopAddress:
        if call.kind is Kind.EPOCHS:
            return LoopAddress(min(call.limit or 0, self.progress.epoch))
        return self.progress.address.next_loop()

    def _slot(self, call: Call) -> Slot | None:
        return Slot(call.site, self.progress.address.loop) if self.is_in_epoch else None

    def _note_limit(self, visit: Visit, *, has_reached_it: bool) -> None:
        if visit.event is not None and has_reached_it:
            visit.event.ending = Ending.EXHAUSTED

    def _end(self, visit: Visit) -> None:
        assert visit.event is not None
        self._open.remove(visit)
        visit.event.ending, visit.items_left = Ending.LEFT if self._save_points.is_finished else Ending.EXHAUSTED, 0
        self._begin_stretch()

    def _pause(self, visit: Visit) -> None:
        if visit in self._open:
            visit.is_paused = True
            self._begin_stretch()

    def _leave(self, visit: Visit, *, is_in_time: bool = True) -> None:
        """`is_in_time` is false if code may have run since the program left the loop."""
        if visit not in self._open:
            return
        index = self._open.index(visit)
        for left in self._open[index:]:
            assert left.event is not None
            left.event.ending = Ending.LEFT
        del self._open[index:]
        if is_in_time and not visit.is_paused:
            self._begin_stretch()

    def _begin_stretch(self) -> None:
        if self._replay.phase is Phase.LIVE:
            if not self._open or self._open[0].is_paused:  # A save by hand may follow, which has them as they are now.
                self._tools.switches.read()
            self._replay.begin_stretch()

    def close(self) -> None:
        """A loop that the program still holds can do nothing more."""
        self._open.clear()
        self._passes.close()

    # Saving.

    def save_point(self, moment: Moment, *, must_save: bool = False, reads_switches: bool = True) -> None:
        if moment is not Moment.HAND_SAVE:
            self._replay.journal.follows_changes = False
        self._save_points.reach(
            self.progress, moment, lambda: self.rank_record(reads_switches=reads_switches), must_save=must_save
        )

    def rank_record(self, *, reads_switches: bool) -> RankRecord:
        switches = self._tools.switches
        if reads_switches:
            switches.read()
        return RankRecord(
            generators=adapters.generator_states(),
            epoch_generators=self._epoch_generators if self.progress.address.in_epoch else None,
            gradients=self._tools.gradients.state(),
            seeds=self._passes.seeds,
            loaders=self._passes.loaders.to_store(),
            loader_address=self._loader_address,
            notes=Notes(
                self._replay.journal,
                before_the_pass=self._passes.drawn_from,
                switched=switches.switched,
                ddp=self._tools.gradients.ddp_records(self._tools.group.size),
            ),
        )


def _nesting_rule(inner: Kind | None) -> str:
    if inner is Kind.EPOCHS:
        return "run.epochs must be the outermost of the run's loops."
    return "run.batches and run.steps count steps, so one cannot run inside another."


def _is_epochs(visit: Visit) -> bool:
    return visit.event is not None and visit.event.kind is Kind.EPOCHS
