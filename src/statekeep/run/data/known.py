"""Know a loader again: in this launch by its identity, and in the next by where it was used and how it looks.

The second is a guess. So the run watches the loaders that come later, and warns if they cast doubt on it.
"""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from statekeep.adapters.loaders import Loader
from statekeep.adapters.samples import spread_hash
from statekeep.errors import warn
from statekeep.run.data import resumable
from statekeep.run.data.resumable import Resumable
from statekeep.run.record import LoaderFacts, Slot
from statekeep.run.state.parts import Parts, name_of

_STATELESS_KEPT = 4
"""How many loaders without a state of their own are remembered, so that their persistent workers live on."""
_MOST_LISTED = 64

_WAY_OUT = "Wrap each such loader once with statekeep.resumable, and put it in the state, where it has a name."


class _Likeness(enum.IntEnum):
    """Of a loader to a stored one."""

    NONE = 0
    OUTWARD = 1
    """It is a stream with the same line and looks, but did not give the stored batches when it was tried."""
    FULL = 2


class _Guess(NamedTuple):
    """The stored loader that one was taken for."""

    facts: LoaderFacts
    state: dict[str, Any]
    likeness: _Likeness


@dataclasses.dataclass(eq=False)
class Known:
    facts: LoaderFacts
    loader: Loader | None = None
    """None until a resumed program has shown it again."""
    wrapper: Resumable[Any] | None = None
    stored: dict[str, Any] | None = None
    """The wrapper's state in the resumed step, until a loop takes over."""
    is_temporary: bool = False
    last_order: tuple[int, int] | None = None
    """Of a sequence when its last pass began: a hash that ignores the order, and one that does not."""
    guess: _Guess | None = None
    guess_matters: bool = False
    """Whether it has taken over the stored one's state, or the rest of its pass."""
    passed_over: list[LoaderFacts] = dataclasses.field(default_factory=list)
    """The stored loaders that it may be after all, and whose state or pass it would then have taken over."""

    @property
    def is_abandoned(self) -> bool:
        return self.is_temporary or (self.loader is not None and self.loader.is_abandoned())

    @property
    def has_own_state(self) -> bool:
        if self.loader is None:
            return self.stored is not None and self.facts.has_own_state
        return isinstance(self.loader.source, Resumable) or self.loader.stateful_dataset() is not None


class KnownLoaders:
    def __init__(self, stored: list[tuple[LoaderFacts, dict[str, Any]]], rank: int, parts: Parts) -> None:
        self._rank, self._parts = rank, parts
        for facts, _ in stored:
            if facts.name is not None and facts.looks is not None:  # `rename` may have changed it.
                facts.looks = _hash(facts.name)
        self._known = [Known(facts, stored=state) for facts, state in stored]
        """The one that was used last comes last."""
        self._next_number = max((facts.number + 1 for facts, _ in stored), default=0)
        self.current = self._known[-1] if stored else None
        """The one that was used last by a loop that was not skipped."""

    def recognise(
        self, loader: Loader, slot: Slot | None, number: int | None = None, *, spans_passes: bool = False
    ) -> Known:
        """`number` is the one that this loop's loader had, if the resumed step knows the loop."""
        is_temporary = loader.is_abandoned()
        same = next((each for each in self._known if each.loader and each.loader.source is loader.source), None)
        waiting = [each for each in self._known if each.loader is None]
        known = next((each for each in waiting if each.facts.number == number), same)
        passed_over = []
        if known is None and number is None and not is_temporary:
            self._warn_if_another_took_its_place(loader, slot)
            if (known := self._guess(loader, slot, waiting)) is None:
                passed_over = self._near_misses(loader, slot, waiting, spans_passes=spans_passes)
        if known is None:
            known = self._add(loader, slot, number)
            known.passed_over = passed_over
        elif known is same:
            self._warn_if_it_was_not_new(known, loader)
            known.facts.is_remade = False
        elif same is not None:
            self._known.remove(same)
        if known.loader is None:
            known.loader, known.is_temporary = loader, is_temporary
            known.facts.kind, known.facts.looks = loader.kind(), None if loader.is_in_memory else self._looks(loader)
            known.facts.name = self._name_in_state(loader)
        if slot is not None and slot not in known.facts.slots:
            known.facts.slots.append(slot)
        return known

    def use(self, known: Known) -> None:
        self.current = known
        others = [each for each in self._known if each is not known and not each.is_abandoned]
        stateless = [each for each in others if not each.has_own_state][:-_STATELESS_KEPT]
        self._known = [*(each for each in others if each not in stateless), known]

    def _add(self, loader: Loader, slot: Slot | None, number: int | None) -> Known:
        number = self._next_number if number is None else number
        self._next_number = max(self._next_number, number + 1)
        predecessors = [each for each in self._known if slot in each.facts.slots]
        for each in predecessors:
            if each.wrapper is not None and each.loader is not None and each.loader.source is not each.wrapper:
                resumable.close_pass(each.wrapper)  # An open pass holds on to its loader.
        replaced = [each for each in predecessors if each.is_abandoned or (each.facts.is_remade and not each.loader)]
        if any(each.guess and each.guess_matters for each in replaced):
            warn(
                "This loop gets a new loader in each epoch. The resume took the last one for the loader of the epoch "
                "before it, and went on from that one's place, so it was not exact. Make the loader in the call to "
                "run.batches, or once before the epochs."
            )
        self._known = [each for each in self._known if each not in replaced or each is self.current]
        known = Known(LoaderFacts(number, loader.kind(), is_remade=bool(replaced)))
        self._known.append(known)
        return known

    # Guessing.

    def _guess(self, loader: Loader, slot: Slot | None, waiting: list[Known]) -> Known | None:
        """Identity does not outlive a process, and the loop that used the stored loader has not run again."""
        of_its_kind = (each for each in waiting if each.facts.kind in (loader.kind(), None))
        if not (candidates := [each for each in of_its_kind if not each.facts.is_remade]):
            return None
        looks, best, best_likeness = self._looks(loader), None, _Likeness.NONE
        candidates.sort(
            key=lambda each: (each.facts.looks == looks, _was_used_at(slot, each.facts), slot in each.facts.slots),
            reverse=True,
        )
        for known in candidates:
            assert known.stored is not None
            is_evident = len(candidates) == 1 and known.facts.looks == looks and _was_used_at(slot, known.facts)
            likeness = _Likeness.FULL if is_evident else self._likeness(loader, slot, known.facts, known.stored)
            if likeness > best_likeness:
                best, best_likeness = known, likeness
            if likeness is _Likeness.FULL:
                break
        if best is not None and best.stored is not None:
            best.guess = _Guess(
                msgspec.structs.replace(best.facts, slots=[*best.facts.slots]), best.stored, best_likeness
            )
            best.guess_matters = best.has_own_state
        return best

    def _likeness(self, loader: Loader, slot: Slot | None, facts: LoaderFacts, state: dict[str, Any]) -> _Likeness:
        was_used_here = _was_used_at(slot, facts)
        if facts.kind is None:  # An early release stored it.
            return _Likeness.FULL if was_used_here else _Likeness.NONE
        if facts.kind != loader.kind():
            return _Likeness.NONE
        looks_the_same = facts.looks == self._looks(loader)
        if not self._can_be_tried(loader):
            return _Likeness.FULL if looks_the_same else _Likeness.NONE
        if (was_used_here or looks_the_same) and resumable.could_have_given(loader, state, self._rank):
            return _Likeness.FULL
        return _Likeness.OUTWARD if was_used_here and looks_the_same else _Likeness.NONE

    def _can_be_tried(self, loader: Loader) -> bool:
        """Whether it is a stream that is best known by the batches which a stored state makes it give."""
        is_stream = loader.stateful_dataset() is not None and not isinstance(loader.source, Resumable)
        return is_stream and self._name_in_state(loader) is None

    def _near_misses(
        self, loader: Loader, slot: Slot | None, waiting: list[Known], *, spans_passes: bool
    ) -> list[LoaderFacts]:
        found = []
        for known in waiting:
            facts, state = known.facts, known.stored
            assert state is not None
            would_matter = known.has_own_state or (spans_passes and known is self.current and state["position"])
            if not would_matter or facts.looks is None or facts.kind != loader.kind() or not _was_used_at(slot, facts):
                continue
            if facts.is_remade:
                may_be_it = self._likeness(loader, slot, facts, state) is _Likeness.FULL
            else:  # Its attributes may have changed.
                may_be_it = not loader.is_in_memory and loader.stateful_dataset() is None
            if may_be_it:
                found.append(facts)
        return found

    def _warn_if_another_took_its_place(self, loader: Loader, slot: Slot | None) -> None:
        for known in self._known:
            guess, taker = known.guess, known.loader
            if guess is None or taker is None or not known.guess_matters or known.is_abandoned:
                continue
            is_certain = guess.facts.kind is None or self._name_in_state(taker) is not None
            if not is_certain and self._likeness(loader, slot, guess.facts, guess.state) >= guess.likeness:
                known.guess = None
                warn(
                    "The run cannot tell this loader from another, which has gone on from a place that the step holds. "
                    f"If that place was not the other's, the resume was not exact. {_WAY_OUT}"
                )

    def _warn_if_it_was_not_new(self, known: Known, loader: Loader) -> None:
        """It has come a second time, so the program does not make it anew. And its attributes may prove to change."""
        passed_over, known.passed_over = known.passed_over, []
        if any(facts.is_remade or self._looks(loader) != known.facts.looks for facts in passed_over):
            warn(
                "The resume took this loader for a new one, and started it afresh. If the program had used it before "
                f"the step was saved, the resume was not exact. {_WAY_OUT}"
            )

    # Storing.

    def to_store(self) -> list[tuple[LoaderFacts, dict[str, Any]]]:
        """The current one comes last."""
        wanted = [each for each in self._known if each.has_own_state and not each.is_abandoned]
        wanted = [*(each for each in wanted if each is not self.current), *filter(None, [self.current])]
        states = [(each, each.wrapper.state_dict() if each.wrapper else each.stored) for each in wanted]
        return [(self._facts_now(known), state) for known, state in states if state is not None]

    def _facts_now(self, known: Known) -> LoaderFacts:
        facts, loader = known.facts, known.loader
        if loader is not None and loader.is_in_memory:
            facts = msgspec.structs.replace(facts, looks=self._looks(loader), name=self._name_in_state(loader))
        looks = None if known.is_abandoned else facts.looks  # No later loader can be this one.
        is_remade = facts.is_remade or known.is_abandoned
        return msgspec.structs.replace(facts, looks=looks, is_remade=is_remade, has_own_state=known.has_own_state)

    def _looks(self, loader: Loader) -> int:
        """One that is in the state has a name there."""
        if (name := self._name_in_state(loader)) is not None:
            return _hash(name)
        if loader.is_in_memory:
            return spread_hash(loader.source)
        # Programs tell a dataset each epoch's number, as with `set_epoch`.
        attributes = {name: value for name, value in loader.attributes().items() if name.strip("_") != "epoch"}
        return _hash([loader.outline(), attributes])

    def _name_in_state(self, loader: Loader) -> str | None:
        parts = self._parts.all()
        if hasattr(loader.source, "state_dict") or isinstance(loader.source, Iterator):  # A list of such is one part.
            lists = {path: part for path, part in parts.items() if type(part) in (list, tuple)}
            parts |= {(*path, at): item for path, part in lists.items() for at, item in enumerate(part[:_MOST_LISTED])}
        return next((name_of(path) for path, value in parts.items() if value is loader.source), None)


def _hash(value: object) -> int:
    return xxh3_64_intdigest(ascii(value).encode())


def _was_used_at(slot: Slot | None, facts: LoaderFacts) -> bool:
    return slot is not None and any(slot.may_be(other) for other in facts.slots)
