"""Which of the loops that a step knows a resumed program has come to, and what is to happen there."""

import abc
import enum
from collections.abc import Iterator
from typing import NamedTuple

from statekeep.run.journal import Ending, Event, Journal, Kind, Site, Stretch
from statekeep.run.record import LoopAddress, Progress, Resumed
from statekeep.run.replay.undo import Intent
from statekeep.run.state.frozen import freeze


class StepRead(enum.IntEnum):
    """Where the program has read `run.step` in this stretch, which a loop's limit may then depend on."""

    NOWHERE = 0
    EARLIER = 1
    IN_THE_CALL = 2


class Call(NamedTuple):
    """A call of `run.epochs`, `run.batches` or `run.steps`."""

    kind: Kind
    site: Site
    limit: int | None
    step_read: StepRead

    @property
    def is_one_pass(self) -> bool:
        return self.kind is Kind.BATCHES and self.limit is None


class Action(enum.Enum):
    SKIP = enum.auto()
    """The loop had ended, and gets an empty pass."""
    REPLAY_EPOCH = enum.auto()
    """The step was saved inside the epoch that is under way."""
    REENTER = enum.auto()
    """The step was saved in this loop."""
    BEGIN = enum.auto()
    """The loop is new to the run."""


class Choice(NamedTuple):
    action: Action
    limit: int | None
    event: Event | None = None
    has_strayed: bool = False
    """Whether the program is surely not on the way that it took before."""


class Route(abc.ABC):
    @abc.abstractmethod
    def choose(self, call: Call, address: LoopAddress, progress: Progress) -> Choice:
        """This changes nothing."""

    def pass_loop(self, choice: Choice) -> None:  # noqa: B027
        pass

    def take_event(self, kind: Kind) -> Event | None:
        """Pass the next event, if it is of this kind."""
        return None

    @abc.abstractmethod
    def next_stretch(self, *, is_top_of_epoch: bool) -> Stretch | None: ...

    @abc.abstractmethod
    def intent_of_opening(self, first: Call) -> Intent: ...

    def is_at_its_end(self) -> bool:
        return False

    def has_loops_left(self) -> bool:
        return True

    def leaves_a_loop_unfinished(self) -> bool:
        """Whether work is lost if the program never reaches the rest of the route."""
        return True


class JournalRoute(Route):
    def __init__(self, journal: Journal, *, may_go_further: bool) -> None:
        self._events, self._opening, self._may_go_further = journal.events, journal.opening, may_go_further
        self._next = 0
        loops = [event for event in self._events if event.kind.is_loop]
        self._first_loop, self._last_loop, self._last_outer_loop = loops[0], loops[-1], journal.last_outer_loop()

    def choose(self, call: Call, address: LoopAddress, progress: Progress) -> Choice:
        expected = next(self._loops_to_come(address.in_epoch), None)
        if expected is None:
            return Choice(Action.BEGIN, call.limit, has_strayed=self.leaves_a_loop_unfinished())

        def likeness(event: Event) -> tuple[bool, bool]:
            return event.site == call.site, self._limit(call, event, progress) == event.limit

        # The program may have a guard of its own around loops that have ended.
        of_its_kind = (event for event in self._loops_to_come(address.in_epoch) if event.kind is call.kind)
        is_expected = expected.kind is call.kind and all(likeness(expected))
        event = expected if is_expected else max(of_its_kind, key=likeness, default=None)
        is_unedited = expected.site is not None and expected.site.function == call.site.function
        has_strayed = is_unedited and (event is None or event.site != call.site)
        if has_strayed and expected.site is not None and call.site.line < expected.site.line:
            return Choice(Action.SKIP, call.limit)  # A condition that was false then is true of the restored state.
        if event is None:
            return Choice(Action.BEGIN, call.limit, has_strayed=self.leaves_a_loop_unfinished())
        limit = self._limit(call, event, progress)
        return Choice(self._action(event, limit, progress), limit, event, has_strayed)

    def _loops_to_come(self, in_epoch: bool) -> Iterator[Event]:
        rest = (self._events[index] for index in range(self._next, len(self._events)))
        return (event for event in rest if event.kind.is_loop and event.in_epoch == in_epoch)

    def _action(self, event: Event, limit: int | None, progress: Progress) -> Action:
        goal = self._events[-1]
        if event is goal:
            return Action.REENTER
        if goal.in_epoch and event is self._last_outer_loop:
            return Action.REPLAY_EPOCH
        reached = progress.epoch if event.kind is Kind.EPOCHS else progress.step
        is_raised = limit is not None and limit > reached and limit != event.limit
        return Action.BEGIN if is_raised and event.ending is Ending.EXHAUSTED and self._may_go_further else Action.SKIP

    def _limit(self, call: Call, event: Event, progress: Progress) -> int | None:
        """`run.steps(run.step + 10)` meant 10 from where the loop first began, and `run.step` has moved on since."""
        if call.kind is Kind.EPOCHS or call.limit is None or event.limit is None:
            return call.limit
        if call.limit - progress.step != event.limit - event.first_step:
            return call.limit
        # Where the loop is all that the run has done, or the sums may agree by chance, it is a wish for more steps.
        has_just_ended = event is self._last_loop and event.ending is Ending.EXHAUSTED and not event.in_epoch
        doubts = [event is self._first_loop and not self._opening.has_own_loop, has_just_ended]
        if call.step_read is StepRead.IN_THE_CALL:
            return call.limit if all(doubts) else event.limit
        return event.limit if call.step_read is StepRead.EARLIER and not any(doubts) else call.limit

    def pass_loop(self, choice: Choice) -> None:
        if choice.event is None:
            return
        while self._events[self._next] is not choice.event:
            self._next += 1
        self._next += 1
        if choice.action is Action.SKIP and not choice.event.in_epoch:
            while not self.is_at_its_end() and self._events[self._next].in_epoch:
                self._next += 1

    def take_event(self, kind: Kind) -> Event | None:
        if self.is_at_its_end() or self._events[self._next].kind is not kind:
            return None
        self._next += 1
        return self._events[self._next - 1]

    def next_stretch(self, *, is_top_of_epoch: bool) -> Stretch | None:
        return None if self.is_at_its_end() else self._events[self._next].before

    def intent_of_opening(self, first: Call) -> Intent:
        loop = self._first_loop
        comes_again = any(
            event is not loop and not event.in_epoch and event.site == loop.site for event in self._events
        )
        if first.is_one_pass or (comes_again and loop.kind is not Kind.EPOCHS):
            return Intent.REPEATS
        has_asked = first.step_read is not StepRead.NOWHERE and not self._opening.has_own_loop
        is_the_same = comes_again or (loop.site == first.site and not has_asked)
        return Intent.SAME_AS_BEFORE if is_the_same else Intent.MAY_DIFFER

    def is_at_its_end(self) -> bool:
        return self._next == len(self._events)

    def has_loops_left(self) -> bool:
        return any(event.kind.is_loop for event in self._events[self._next :])

    def leaves_a_loop_unfinished(self) -> bool:
        goal = self._events[-1]
        return goal.kind.is_loop and (goal.ending is Ending.NOT_YET or goal.in_epoch)


class AddressRoute(Route):
    """For a step from an early release, which says only how many loops had begun."""

    def __init__(self, resumed: Resumed) -> None:
        self._goal, self._record = resumed.progress.address, resumed.rank_record

    def choose(self, call: Call, address: LoopAddress, progress: Progress) -> Choice:
        if call.kind is Kind.EPOCHS:
            assert call.limit is not None
            if progress.epoch >= call.limit:
                return Choice(Action.BEGIN if address == self._goal else Action.SKIP, call.limit)
            return Choice(Action.REPLAY_EPOCH if self._goal.in_epoch else Action.BEGIN, call.limit)
        if address < self._goal and (call.limit is None or call.limit <= progress.step):
            return Choice(Action.SKIP, call.limit)
        goes_on = address == self._goal or (call.kind is Kind.BATCHES and call.limit is not None)
        if goes_on and self._goal == self._record.loader_address:
            event = Event(call.kind, call.site, address.in_epoch, Stretch(), progress.step, call.limit, loader=0)
            return Choice(Action.REENTER, call.limit, event)
        return Choice(Action.BEGIN, call.limit)

    def next_stretch(self, *, is_top_of_epoch: bool) -> Stretch | None:
        generators = self._record.epoch_generators
        return Stretch(freeze(generators)) if is_top_of_epoch and generators else None

    def intent_of_opening(self, first: Call) -> Intent:
        repeats = first.is_one_pass and self._record.loaders and self._goal.loop > 0 and not self._goal.in_epoch
        return Intent.REPEATS if repeats else Intent.MAY_DIFFER
