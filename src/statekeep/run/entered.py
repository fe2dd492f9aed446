"""A run while it is entered: what the program asks of it outside the loops' own course, and what leaving does."""

import contextlib
import math
import sys
import time
from collections.abc import Mapping
from types import FrameType
from typing import Any

from statekeep.adapters import table as adapters
from statekeep.distributed.group import Group
from statekeep.errors import log, printable, warn
from statekeep.run.data.passes import Passes
from statekeep.run.history import History
from statekeep.run.journal import Ending, Event, Kind, Site
from statekeep.run.loops import Loops
from statekeep.run.measurements import Measurer
from statekeep.run.observer import Moment, Observer, RunView
from statekeep.run.pace import Pace
from statekeep.run.record import Resumed
from statekeep.run.replay.replay import Phase, Replay, Tools
from statekeep.run.replay.route import Call, StepRead
from statekeep.run.save_points import STOPPED, SavePoints
from statekeep.run.schedule import Schedule, as_numbers
from statekeep.run.settings import Settings
from statekeep.run.signals import lost_ranks
from statekeep.run.signals.catching import StopSignals
from statekeep.run.state.parts import Parts
from statekeep.run.state.small_values import SmallValues
from statekeep.run.state.switches import Switches
from statekeep.run.state.weights import Weights
from statekeep.run.step_checkpointer import StepCheckpointer
from statekeep.run.step_saver import StepSaver

_LINES_OF_A_CALL = 4


class EnteredRun:
    def __init__(
        self,
        state: object,
        group: Group,
        settings: Settings,
        observer: Observer,
        resources: contextlib.ExitStack,
        caller: FrameType,
    ) -> None:
        """Locks the folder and resumes. Closing `resources` undoes all that it sets up."""
        entered, self._entered_at, self._error_on_entering = time.monotonic(), Site.of(caller), sys.exc_info()[1]
        resources.callback(group.close)
        self.signals = StopSignals(settings.signals)
        resources.enter_context(self.signals.catching())
        resources.enter_context(lost_ranks.watching(group, self.signals))
        self.history = History(settings.folder, settings.key, settings.name, settings.keep)
        parts = Parts(state, settings.name_filter)
        values, weights = SmallValues(parts), Weights(parts, settings.name_filter, has_other_ranks=group.size > 1)
        self.checkpointer = checkpointer = StepCheckpointer(self.history, state, group, settings)
        self.resumed = resumed = checkpointer.open(settings.resume, resources)
        if resumed is not None and group.rank == 0:
            _tell_of(resumed, group)
        record = resumed.rank_record if resumed else None
        switches = Switches(parts, record.notes.switched if record else {})
        gradients = adapters.watch_gradients(parts.objects_and_arrays)
        resources.callback(gradients.close)
        self.schedule = schedule = Schedule(settings.every, settings.time_limit, entered)
        if record is not None and record.notes.next_metrics is not None:  # It was killed between two saves.
            schedule.take_over_save(record.notes.next_metrics)
        self._gradients = gradients
        self._measurer = Measurer(weights)
        self._saver = saver = StepSaver(checkpointer, self._measurer, resumed)
        tools = Tools(group, checkpointer.restorer, values, switches, gradients, schedule)
        self._replay = Replay(tools, resumed)
        pace = Pace(checkpointer, settings)
        self._save_points = SavePoints(checkpointer, schedule, pace, gradients, saver, self.signals, observer, resumed)
        passes = Passes(group, parts, values, record, strict=settings.strict)
        self.loops = Loops(tools, self._replay, passes, self._save_points, resumed)
        resources.callback(self.loops.close)
        self._step_read: tuple[int, int, int] | None = None
        """How many loops had begun, the frame's `id` and the line, when a replay last read `run.step`."""
        self._interrupted_in: int | None = None
        """How many loops had begun when a save was refused, since an exception had left a step half done."""
        step = resumed.progress.step if resumed else None
        observer.note_entered(RunView(group, step, checkpointer.fingerprints, checkpointer.wait_until_durable))

    def read_step(self, caller: FrameType) -> int:
        if self._replay.phase is not Phase.LIVE:
            self._step_read = self.loops.begun, id(caller), caller.f_lineno
        return self.loops.progress.step

    def read_resumed(self) -> Resumed | None:
        self._step_read = self._step_read or (self.loops.begun, 0, 0)
        return self.resumed

    def call(self, kind: Kind, limit: int | None, caller: FrameType) -> Call:
        step_read = StepRead.NOWHERE
        if self._step_read is not None and self._step_read[0] == self.loops.begun:
            _, frame, line = self._step_read
            is_in_call = frame == id(caller) and 0 <= line - caller.f_lineno < _LINES_OF_A_CALL
            step_read = StepRead.IN_THE_CALL if is_in_call else StepRead.EARLIER
        whole = None if limit is None else math.ceil(min(limit, sys.maxsize))  # It may be a float, or infinite.
        return Call(kind, Site.of(caller, self._entered_at), whole, step_read)

    def report(self, metrics: Mapping[str, Any], caller: FrameType, step: int | None = None) -> None:
        numbers, progress, measurement = as_numbers(metrics), self.loops.progress, None
        if numbers:
            measurement = self._measurer.measure(
                Site.of(caller),
                progress.step if step is None else step,
                progress.epoch,
                update_is_to_come=self.loops.item_is_unfinished and self._gradients.await_an_update(),
            )
        self.schedule.request_save(numbers, measurement)

    def note_refused_save(self) -> None:
        if not self.loops.is_surely_inside:  # Inside a loop, no other rank waits for this call.
            self.checkpointer.refused_saves += 1

    def save(self, step: int | None, metrics: Mapping[str, Any], caller: FrameType) -> None:
        """With a bad metric a rank still takes part, or the others would take its next save for this one."""
        try:
            numbers, refusal = as_numbers(metrics), None
        except TypeError as error:
            numbers, refusal = {}, error
        if refusal is None or self.checkpointer.group.size > 1:
            self._save(step, numbers, caller)
        if refusal is not None:
            raise refusal

    def _save(self, step: int | None, metrics: Mapping[str, float], caller: FrameType) -> None:
        """Save now if the program is in none of the loops, and otherwise at the next save point."""
        loops, replay, progress = self.loops, self._replay, self.loops.progress
        loops.leave_paused_bars(sets_the_step=step not in (None, progress.step))
        if loops.is_inside and loops.item_is_unfinished:
            if step not in (None, progress.step, progress.step + 1):
                raise ValueError(f"The run's own loop counts the steps and is at {progress.step}, so leave step out.")
            step = None
        is_replayed = replay.phase is not Phase.LIVE and step is not None and step <= progress.step
        sets_the_step = step is not None and step != progress.step and not is_replayed
        self.checkpointer.steps_are_given |= sets_the_step
        if self._save_points.has_exited and sys.exc_info()[1] is not None:  # A `finally` block, after a stop's save.
            return
        if self._is_interrupted(sets_the_step=sets_the_step):
            self._interrupted_in = loops.begun
            warn("An exception left the step half done, so it is not saved.")
            return
        if loops.is_inside:
            self.report(metrics, caller, step)
            if step is not None:
                progress.step, loops.step_was_given = step, True
            return
        self.schedule.request_save(metrics)
        if replay.note_hand_save(Site.of(caller, self._entered_at), progress.step, sets_the_step=sets_the_step):
            progress.step = progress.step if step is None else step
            self.schedule.note_own_step()
            loops.save_point(Moment.HAND_SAVE, must_save=True, reads_switches=sets_the_step)

    def _is_interrupted(self, *, sets_the_step: bool) -> bool:
        """Whether an exception is being handled, which may have cut short an item or the code after a loop."""
        loops, events = self.loops, self._replay.journal.events
        if sys.exc_info()[1] in (None, self._error_on_entering) or not events or loops.is_surely_inside:
            return False
        is_own_loop = sets_the_step or events[-1].kind is Kind.OWN_LOOP
        return not is_own_loop or (events[-1].kind.is_loop and events[-1].ending is not Ending.EXHAUSTED)

    # Leaving.

    def leave(self) -> int:
        """Save what the program has asked for since the last save. Returns the status to exit with, or 0."""
        replay, save_points = self._replay, self._save_points
        if replay.phase is Phase.REPLAYING:
            replay.leave()
        elif replay.phase is Phase.OPENING:
            replay.put_back_what_the_opening_was_lent()
        was_finished, wishes = save_points.is_finished, save_points.agree_on_leaving()
        is_half_done = self._interrupted_in == self.loops.begun
        if (wishes.save or wishes.keep_the_place) and not is_half_done:
            self._save_on_leaving(was_asked_for=wishes.save, was_finished=was_finished)
        elif not is_half_done:
            self._warn_of_unsaved_steps()
        if replay.journal.opening.has_own_loop:
            replay.warn_of_repeated_changes("after the program's own loop", "after leaving the run")
        if not wishes.status:
            self._saver.warn_if_the_last_weights_are_hidden()
        if wishes.status in (0, STOPPED):
            self._note_that_the_left_loop_goes_on()
        return wishes.status

    def leave_by_exception(self, error: BaseException) -> None:
        self.signals.ranks_may_leave = True
        if isinstance(error, SystemExit) and not self._save_points.has_exited:
            self._note_that_the_left_loop_goes_on()

    def _save_on_leaving(self, *, was_asked_for: bool, was_finished: bool) -> None:
        loops, save_points, journal, progress = self.loops, self._save_points, self._replay.journal, self.loops.progress
        if self.resumed is not None and self._replay.phase is Phase.OPENING and was_asked_for:
            record = self.resumed.rank_record  # The step keeps its place.
            save_points.save_now(self.resumed.progress, lambda: record)
            return
        left = None if was_finished else self._left_loop()
        is_in_epoch = left is not None and left.kind is Kind.EPOCHS and progress.address.in_epoch
        is_cut_short = (
            left is not None and journal.events[-1].kind.is_loop and (loops.item_is_unfinished or is_in_epoch)
        )
        is_saved = not is_cut_short and self._saver.last is not None and self._saver.last.is_at(progress)
        if is_saved and (journal.events or not was_asked_for):
            # A launch with a higher limit goes on from this step, so the state must stay as the last loop left it.
            self._saver.label_last_step(self.schedule.wishes, is_finished=save_points.is_finished)
            return
        if is_cut_short and loops.item_is_unfinished:  # The program asked and then left, as early stopping does.
            loops.finish_item()
        if is_cut_short and is_in_epoch:
            loops.finish_epoch()
        if save_points.is_finished or left is None:  # Otherwise the next launch goes on in that loop.
            self._replay.note_save_on_leaving(progress.step)
        save_points.save_now(progress, lambda: loops.rank_record(reads_switches=False))

    def _left_loop(self) -> Event | None:
        loop = self._replay.journal.last_outer_loop()
        return loop if loop is not None and loop.ending is not Ending.EXHAUSTED else None

    def _warn_of_unsaved_steps(self) -> None:
        step, saved = self.loops.progress.step, self._saver.last.reached[0] if self._saver.last else 0
        if step > saved and self._replay.journal.events and self.checkpointer.group.rank == 0:
            which = f"step {step} is" if step == saved + 1 else f"steps {saved + 1} to {step} are"
            warn(
                f"The program left the run's loop early, and {which} not saved. The next launch goes on from step "
                f"{saved}. In place of break, call run.finish() to end training for good, or run.stop() to go on later."
            )

    def _note_that_the_left_loop_goes_on(self) -> None:
        """A save after a `break` says that the loop has ended. If no loop follows, the program has only paused."""
        save_points = self._save_points
        is_saved_after_break = self._replay.journal.has_saves_after_a_break() and self._replay.phase is Phase.LIVE
        if is_saved_after_break and self._saver.last is not None and not save_points.is_finished:
            self.checkpointer.mark_as_going_on(self._saver.last.number)
            if self.loops.item_is_unfinished and self.checkpointer.group.rank == 0:
                log.warning(
                    "statekeep: the item that was left by break is not counted: run.steps will hand it out again, and "
                    "run.batches will not. To pause exactly, call run.stop() in place of break"
                )


def _tell_of(resumed: Resumed, group: Group) -> None:
    if resumed.step.record.finished:
        log.warning("statekeep: the run was ended by run.finish, so its loops do no step. start_from goes on from it")
    elif _goes_on_after_a_break(resumed):
        log.warning(
            "statekeep: the step was saved after a break out of the program's last loop, and this launch goes on in "
            "that loop. If the break is meant to end training, call run.finish() before it"
        )
    if resumed.saved_ranks != group.size:
        warn(
            f"The step was saved by {resumed.saved_ranks} ranks and is resumed by {group.size}. The run goes on "
            "from the same place in the epoch, but is no longer bit-identical."
        )
    if resumed.cast:
        warn(f"{printable(resumed.cast[0])} was saved in another float type, so the run is no longer bit-identical.")


def _goes_on_after_a_break(resumed: Resumed) -> bool:
    journal = resumed.rank_record.notes.journal
    loop = journal.last_outer_loop() if journal else None
    if journal is None or loop is None or loop.ending is not Ending.LEFT:
        return False
    last = journal.events[-1]
    return resumed.step.record.goes_on or (last.kind.is_loop and (last is loop or last.in_epoch))
