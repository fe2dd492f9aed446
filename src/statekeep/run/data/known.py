"""Know a loader again: in this launch by its identity, and in the next by where it was used and how it looks."""

import dataclasses
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from statekeep.adapters.loaders import Loader
from statekeep.adapters.samples import spread_hash
from statekeep.errors import warn
from statekeep.run.data import resumable
from statekeep.run.data.resumable import Resumable
from statekeep.run.record import LoaderFacts, Slot
from statekeep.run.state.parts import Parts

_STATELESS_KEPT = 4
"""Besides the loaders that have a state of their own, so that persistent workers persist."""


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
    is_guessed: bool = False
    """Whether it was taken for the stored one by its looks, and that made a difference."""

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
        self._known = [Known(facts, stored=state) for facts, state in stored]
        """The one that was used last comes last."""
        self._next_number = max((facts.number + 1 for facts, _ in stored), default=0)
        self.current = self._known[-1] if stored else None
        """The one that was used last by a loop that was not skipped."""

    def recognise(self, loader: Loader, slot: Slot | None, number: int | None = None) -> Known:
        """`number` is the one that this loop's loader had, if the resumed step knows the loop."""
        is_temporary = loader.is_abandoned()
        same = next((each for each in self._known if each.loader and each.loader.source is loader.source), None)
        waiting = [each for each in self._known if each.loader is None]
        known = next((each for each in waiting if each.facts.number == number), same)
        if known is None and number is None and waiting and not is_temporary:
            known = self._guess(loader, slot, waiting)
        if known is None:
            known = self._add(loader, slot, number)
        elif known is same:
            known.facts.is_remade = False
        elif same is not None:
            self._known.remove(same)
        if known.loader is None:
            known.loader, known.is_temporary = loader, is_temporary
            known.facts.kind, known.facts.looks = loader.kind(), None if loader.is_in_memory else self._looks(loader)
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
        if any(each.is_guessed for each in replaced):
            warn(
                "This loop gets a new loader in each epoch. The resume took the last one for the loader of the epoch "
                "before it, and went on from that one's place, so it was not exact. Make the loader in the call to "
                "run.batches, or once before the epochs."
            )
        self._known = [each for each in self._known if each not in replaced or each is self.current]
        known = Known(LoaderFacts(number, loader.kind(), is_remade=bool(replaced)))
        self._known.append(known)
        return known

    def _guess(self, loader: Loader, slot: Slot | None, waiting: list[Known]) -> Known | None:
        """Identity does not outlive a process, and the loop that used the stored loader has not run again."""
        kind, looks = loader.kind(), self._looks(loader)

        def evidence(known: Known) -> tuple[bool, bool]:
            return slot is not None and any(
                slot.may_be(other) for other in known.facts.slots
            ), known.facts.looks == looks

        candidates = [each for each in waiting if not each.facts.is_remade and each.facts.kind in (kind, None)]
        for known in sorted(
            candidates, key=lambda each: (evidence(each)[::-1], slot in each.facts.slots), reverse=True
        ):
            assert known.stored is not None
            was_used_here, looks_the_same = evidence(known)
            if known.facts.kind is None:  # An early release stored it.
                return known if was_used_here else None
            is_the_same = was_used_here and looks_the_same
            if not is_the_same and (was_used_here or looks_the_same):
                is_stream = loader.stateful_dataset() is not None
                is_the_same = (
                    resumable.could_have_given(loader, known.stored, self._rank) if is_stream else looks_the_same
                )
            if is_the_same:
                known.is_guessed = known.has_own_state
                return known
        return None

    def to_store(self) -> list[tuple[LoaderFacts, dict[str, Any]]]:
        """The current one comes last."""
        wanted = [each for each in self._known if each.has_own_state and not each.is_abandoned]
        wanted = [*(each for each in wanted if each is not self.current), *filter(None, [self.current])]
        states = [(each, each.wrapper.state_dict() if each.wrapper else each.stored) for each in wanted]
        return [(self._facts_now(known), state) for known, state in states if state is not None]

    def _facts_now(self, known: Known) -> LoaderFacts:
        facts, loader = known.facts, known.loader
        looks = self._looks(loader) if loader is not None and loader.is_in_memory else facts.looks
        is_remade = facts.is_remade or known.is_abandoned
        return msgspec.structs.replace(facts, looks=looks, is_remade=is_remade, has_own_state=known.has_own_state)

    def _looks(self, loader: Loader) -> int:
        """One that is in the state has a name there."""
        path = next((path for path, value in self._parts.all().items() if value is loader.source), None)
        if path is None and loader.is_in_memory:
            return spread_hash(loader.source)
        return xxh3_64_intdigest(ascii(path or [loader.outline(), loader.attributes()]).encode())
