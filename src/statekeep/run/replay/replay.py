"""Lead a resumed program back to where its step was saved, and keep the journal for the next one.

A resumed program runs again from its top. The loops that had ended get an empty pass, but the code around them runs a
second time. That is the replay. Each stretch of it starts with the generators and the small values that it changed as
they were the first time, so it draws and decides the same. On arriving, what the replay changed is undone.
"""

import enum
from typing import Any, NamedTuple

from statekeep.adapters import table as adapters
from statekeep.adapters.gradients import Gradients
from statekeep.distributed.group import Group
from statekeep.errors import log, warn
from statekeep.run.journal import Ending, Event, Journal, Kind, Site, Stretch
from statekeep.run.record import LoopAddress, Progress, Resumed
from statekeep.run.replay.recorder import Recorder
from statekeep.run.replay.route import Action, AddressRoute, Call, Choice, JournalRoute, Route
from statekeep.run.replay.undo import Intent, Undo
from statekeep.run.restorer import Restorer
from statekeep.run.schedule import Schedule
from statekeep.run.state import small_values
from statekeep.run.state.frozen import thaw
from statekeep.run.state.small_values import SmallValues
from statekeep.run.state.switches import Switches


class Phase(enum.Enum):
    OPENING = enum.auto()
    """The state has been restored, and no loop has begun. What the program changes now, it may mean to."""
    REPLAYING = enum.auto()
    """Code that ran before the save is running again. What it changes or asks for will be undone."""
    LIVE = enum.auto()
    """The program is back where the step was saved, or never left."""


class Tools(NamedTuple):
    """What a replay works with."""

    group: Group
    restorer: Restorer
    values: SmallValues
    switches: Switches
    gradients: Gradients
    schedule: Schedule


class Replay:
    def __init__(self, tools: Tools, resumed: Resumed | None) -> None:
        self._tools, self._resumed = tools, resumed
        self._recorder = Recorder(tools.values)
        self._stored = (resumed and resumed.rank_record.notes.journal) or Journal()
        self._route = _route_to(resumed) if resumed and resumed.needs_replay else None
        self._undo: Undo | None = Undo(tools.restorer, tools.group)
        self._is_in_opening = True
        self._has_skipped_a_loop = self._has_replayed_a_stretch = False
        self._may_have_repeated_changes = False
        self._known_functions = {event.site.function for event in self._stored.events if event.site}
        self._is_edited: bool | None = None
        """Whether the last of the step's loops so far is in a function that has changed."""
        if resumed is not None:
            self._restore_generators_and_gradients(resumed)
        if self._route is None:
            tools.values.forget_objects_on_entering()
            self.journal.opening.has_own_loop = self._stored.opening.has_own_loop
        self._on_entering = tools.values.read()
        self.begin_stretch()

    @property
    def journal(self) -> Journal:
        return self._recorder.journal

    @property
    def phase(self) -> Phase:
        return Phase.LIVE if self._route is None else Phase.OPENING if self._is_in_opening else Phase.REPLAYING

    @property
    def expects_a_loop(self) -> bool:
        return self._route is not None and self._route.has_loops_left()

    # Loops.

    def choose(self, call: Call, address: LoopAddress, progress: Progress) -> Choice:
        return self._route.choose(call, address, progress) if self._route else Choice(Action.BEGIN, call.limit)

    def begin_loop(self, call: Call, address: LoopAddress, progress: Progress) -> tuple[Choice, Event]:
        """Returns what is to happen, and the loop's event in the journal."""
        choice = self.choose(call, address, progress)
        event = choice.event or Event(call.kind, None, address.in_epoch, self._recorder.stretch_so_far(), progress.step)
        if choice.event is not None and isinstance(self._route, AddressRoute):
            event.before = self._recorder.stretch_so_far()
        elif choice.event is not None:  # A resumed program may make objects here that it first made elsewhere.
            event.before.made = list(dict.fromkeys(event.before.made + self._recorder.stretch_so_far().made))
        self._note_stop(event)
        if self._is_in_opening:
            self._end_opening(call)
        if event.limit != choice.limit and choice.action is not Action.SKIP:
            event.first_step = progress.step
        if self._is_edited is None or choice.event is not None:
            self._is_edited = bool(self._known_functions) and call.site.function not in self._known_functions
        event.site, event.limit = call.site, choice.limit
        event.ending = (event.ending or Ending.EXHAUSTED) if choice.action is Action.SKIP else Ending.NOT_YET
        self._recorder.add(event)
        self.warn_of_repeated_changes("before this loop", "before entering the run")
        if self._route is not None:
            self._route.pass_loop(choice)
            self._has_skipped_a_loop |= choice.action is Action.SKIP
            if choice.has_strayed:
                self._tell_of_straying()
            if choice.action in (Action.REENTER, Action.BEGIN):
                self.arrive()
            self._tools.switches.put_back()
        return choice, event

    def _add(self, event: Event) -> None:
        self._note_stop(event)
        self._recorder.add(event)

    def _note_stop(self, event: Event) -> None:
        schedule = self._tools.schedule
        if self._route is not None:
            schedule.settle_stop(is_new=not event.before.stops)
        event.before.stops |= schedule.wishes.stop

    def begin_stretch(self, *, is_top_of_epoch: bool = False) -> dict[str, Any]:
        """Returns the global generators' states."""
        route = self._route
        if route is not None and (own_loop := route.take_event(Kind.OWN_LOOP)):
            self._recorder.add(own_loop)
            if route.is_at_its_end():
                self.arrive()
        if self._route is not None:
            self._has_replayed_a_stretch = not self._is_in_opening
            stretch = self._route.next_stretch(is_top_of_epoch=is_top_of_epoch)
            if self._is_edited and not self._route.has_loops_left():  # What it saves by hand now is new.
                self.arrive()
            if stretch is not None:
                self._rewind(stretch)
        return self._recorder.begin_stretch()

    def end_epoch(self) -> None:
        if self._route is not None:
            if isinstance(self._route, JournalRoute):
                self._tell_of_straying()
            self.arrive()
        self._recorder.end_epoch()

    def _rewind(self, stretch: Stretch) -> None:
        assert self._resumed is not None
        if self._was_saved_by_this_rank(self._resumed):
            if stretch.generators is not None:
                adapters.set_generator_states(thaw(stretch.generators))
            values = [earlier for earlier in stretch.values if not (self._undo and self._undo.keeps(earlier))]
            self._tools.values.rewind(values, sources_only=self._is_in_opening)

    # The opening.

    def _end_opening(self, first: Call) -> None:
        tools, route, opening = self._tools, self._route, self.journal.opening
        self._is_in_opening = False
        tools.switches.note_before_training()
        opening.changed, opening.requests = self._undo.end_opening() if self._undo else {}, tools.schedule.requests
        if route is None or self._undo is None:
            self._undo = None
            return
        stretch = route.next_stretch(is_top_of_epoch=False) or Stretch()
        intent = route.intent_of_opening(first)
        self._undo.judge_opening(opening.changed, self._stored.opening, stretch, intent)
        if intent is Intent.REPEATS or self._stored.opening.requests:
            tools.schedule.drop_requests()
        tools.schedule.hold_requests()
        if isinstance(route, JournalRoute):
            self.journal.opening = self._stored.opening

    def put_back_what_the_opening_was_lent(self) -> None:
        """For a program that runs none of the loops that the step knows."""
        values = self._tools.values
        lent = {earlier.path for earlier in self._stored.events[0].before.values} if self._stored.events else set()
        changed = small_values.changed(self._on_entering, values.read())
        values.rewind((earlier for earlier in changed if earlier.path in lent), sources_only=True)

    # Saves by hand, outside the loops.

    def note_hand_save(self, site: Site, step: int, *, sets_the_step: bool) -> bool:
        """Returns whether to save now. If not, the request waits, or is part of the replay."""
        route, schedule = self._route, self._tools.schedule
        if route is not None and self._is_in_opening:
            if not sets_the_step and schedule.requests <= self._stored.opening.requests + 1:
                return False
            self.put_back_what_the_opening_was_lent()  # The program has a loop of its own now.
            self._route = None
        elif route is not None and sets_the_step:
            self._tell_of_straying()
            self.arrive()
            return False
        elif route is not None:
            if event := route.take_event(Kind.SAVE):
                self._add(event)
                if route.is_at_its_end():
                    self.arrive()
                self.begin_stretch()
            return False
        self._record_hand_save(site, step, sets_the_step=sets_the_step)
        return True

    def _record_hand_save(self, site: Site, step: int, *, sets_the_step: bool) -> None:
        journal = self.journal
        is_in_own_loop = not journal.events or journal.events[-1].kind is Kind.OWN_LOOP
        journal.follows_changes = False
        if sets_the_step:
            self._undo, self._may_have_repeated_changes = None, False
            if not is_in_own_loop:
                self._recorder.add(Event(Kind.OWN_LOOP, site, False, Stretch(), step))
            elif journal.events:
                journal.events[-1].limit = step
            else:
                journal.opening.has_own_loop = True
            self.begin_stretch()
        elif is_in_own_loop:  # It may be that loop's, or one that a resumed program passes again. Time will tell.
            stretch = self._recorder.stretch_so_far()
            journal.follows_changes = bool(stretch.generators or stretch.values)
            self._may_have_repeated_changes = journal.follows_changes and self._stored.follows_changes
        else:
            self._add(Event(Kind.SAVE, site, False, self._recorder.stretch_so_far(), step))
            self.begin_stretch()

    def note_save_on_leaving(self, step: int) -> None:
        if self.journal.events:
            self._recorder.add(Event(Kind.LEAVING, None, False, self._recorder.stretch_so_far(), step))

    def warn_of_repeated_changes(self, place: str, better_place: str) -> None:
        if self._may_have_repeated_changes:
            self._may_have_repeated_changes = False
            warn(
                f"The run resumed from a run.save that came {place}, and the code before that save has run twice, so "
                f"the resume may not be exact. Make such changes {better_place}."
            )

    # Arriving.

    def arrive(self) -> None:
        resumed, tools = self._resumed, self._tools
        assert resumed is not None
        assert self._undo is not None
        self._undo.put_back(resumed, has_gone_past_the_opening=self._has_replayed_a_stretch)
        self._route = self._undo = None
        tools.values.forget_objects_on_entering()
        tools.schedule.drop_requests()
        self._restore_generators_and_gradients(resumed)
        tools.gradients.begin_item()

    def leave(self) -> None:
        """The `with` block has ended with the replay under way."""
        route = self._route
        assert route is not None
        if leaving := route.take_event(Kind.LEAVING):
            self._recorder.add(leaving)
        elif route.has_loops_left() and self._has_skipped_a_loop and route.leaves_a_loop_unfinished():
            warn(
                "The run skipped its loops and never reached the one that it was saved in. "
                "A resumed program must run the same loops from the start; run.epochs does the skipping."
            )
        self.arrive()

    def _tell_of_straying(self) -> None:
        if self._is_edited:
            log.warning("statekeep: the program has other loops than the step knows, and goes on from the step's count")
            return
        warn(
            "The resumed program has not come to the loop that its step was saved in, so the resume is not exact. A "
            "condition before that loop probably reads a value that training has changed since. Decide by the epoch's "
            "number, or at the end of the epoch before."
        )

    def _was_saved_by_this_rank(self, resumed: Resumed) -> bool:
        return self._tools.group.rank < resumed.saved_ranks

    def _restore_generators_and_gradients(self, resumed: Resumed) -> None:
        if self._was_saved_by_this_rank(resumed):
            adapters.set_generator_states(resumed.rank_record.generators)
        group, gradients, record = self._tools.group, self._tools.gradients, resumed.rank_record
        is_same_world = resumed.saved_ranks == group.size
        if self._tools.restorer.is_whole:  # The gradients are stored by position.
            gradients.load(record.gradients, with_values=is_same_world)
        # DDP takes a layout only once, and the replay may yet make the wrapper, or use it.
        if self._route is None and is_same_world and group.maximum(bool(record.notes.ddp))[0]:
            gradients.put_back_ddp(record.notes.ddp, group.size, group.maximum)


def _route_to(resumed: Resumed) -> Route:
    journal, record = resumed.rank_record.notes.journal, resumed.step.record
    if journal is None:
        return AddressRoute(resumed)
    if record.goes_on:
        journal.go_back_into_left_loop()
    return JournalRoute(journal, may_go_further=not record.finished)
