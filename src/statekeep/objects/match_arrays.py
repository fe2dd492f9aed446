"""Match the target's arrays with the file's, ties included."""

import functools
from collections.abc import Hashable, Set
from typing import Any

import msgspec

from statekeep.adapters.base import ArrayType, DoesNotFit
from statekeep.objects import casts, updates
from statekeep.objects.ledger import Ledger
from statekeep.objects.mode import Mode
from statekeep.objects.updates import Update
from statekeep.snapshot import composites, transfer
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node

_ABSENT: Node = object()


class _Place(msgspec.Struct):
    name: str
    stored: Node
    mode: Mode


class _Matched(msgspec.Struct):
    place: _Place
    stored: Node
    """As it is read, after any conversion."""
    value: object
    update: Update | None


class ArrayMatcher:
    def __init__(self, ledger: Ledger, untied: Set[str]) -> None:
        """`untied` is what `names_to_untie` gave for an earlier match. Those are tied as in the file, in new arrays."""
        self._ledger, self._untied = ledger, untied
        self._tied: dict[Hashable, list[_Place]] = {}
        """By identity, the places of each array that the file has under several of its names."""
        self._matched: dict[Hashable, _Matched] = {}
        """By identity, each live array under the first of its names that the file has."""
        self._overwritten: set[Hashable] = set()
        """The identities of a model's weights that the file has several values for."""
        self._not_in_file: list[tuple[Hashable, str]] = []

    def match(self, array_type: ArrayType, value: Any, name: str, mode: Mode) -> Update | None:
        ledger, identity, copy = self._ledger, array_type.identity(value), mode.copy
        ledger.note_array(name, value, identity)
        stored = ledger.stored.leaves.get(name, _ABSENT)
        if stored is _ABSENT and composites.description(branch := ledger.stored.branches.get(name or None)):
            stored = branch
        if stored is _ABSENT:
            self._not_in_file.append((identity, name))
            # An array that cannot be filled in place is replaced under all its tied names.
            is_replaced = copy or not array_type.fills_in_place(value)
            return Update(lambda: self._result(identity, value), False) if is_replaced else None

        place = _Place(name, stored, mode)
        if name in self._untied:
            identity, copy = (identity, id(stored)), True
        overwrites = False
        if (tied := self._matched.get(identity)) is not None:
            self._tied.setdefault(identity, [tied.place]).append(place)
            if identity not in self._overwritten and _same_entry(tied.place.stored, stored):
                ledger.findings.restored += ledger.mark_used(name)
                return tied.update
            if overwrites := mode.is_in_model and tied.place.mode.is_in_model and not ledger.leeway.keeps_ties:
                copy = True  # The model's own loader then copies it over the other.
            elif not copy and array_type.fills_in_place(value):
                ledger.note_mismatch(
                    name, f"tied to {tied.place.name} in the target, and different from it in the file"
                )
                return None

        update: Update | None
        try:
            if array_type.has_parts(value):
                update = Update(functools.cache(array_type.plan_parts(value, name, ledger, copy=copy)), copy)
            else:
                target = array_type.target(value, copy=copy)
                wanted = target.array
                if type(stored) is not Array or stored.shape != wanted.shape or stored.dtype != wanted.dtype:
                    is_weight = "parameter" in array_type.traits(value).split()
                    stored = casts.fitted(
                        stored,
                        wanted,
                        exact_types=ledger.exact_types,
                        is_in_model=mode.is_in_model,
                        is_weight=is_weight,
                    )
                ledger.plan_read(name, stored, target)
                if target.replaces and getattr(value, "shape", None) == wanted.shape:
                    ledger.findings.replaced.append((functools.partial(array_type.capture, value), target.pieces))
                update = updates.finish_array(target)
        except DoesNotFit as reason:
            ledger.note_mismatch(name, str(reason))
            return None
        if tied is not None and overwrites:
            self._overwritten.add(identity)
            ledger.findings.overwriting.append((name, tied.place.name))
        self._matched.setdefault(identity, _Matched(place, stored, value, update))
        return update

    def names_to_untie(self) -> set[str]:
        """The places that may be untied, of the arrays that the file does not have tied."""
        broken = (places for places in self._tied.values() if self._are_apart_in_file(places))
        return {place.name for places in broken for place in places if place.mode.may_untie}

    def _are_apart_in_file(self, places: list[_Place]) -> bool:
        """Two equal arrays that were saved apart may each be changed in place later."""
        untiable = {id(place.stored) for place in places if place.mode.may_untie}
        if len(untiable) > 1 and self._ledger.exact_types:
            return True
        return bool(untiable) and not all(_same_entry(places[0].stored, place.stored) for place in places[1:])

    def note_missing(self) -> None:
        """Called after the walk, since a tied array needs only one of its names in the file."""
        for identity, name in self._not_in_file:
            if identity not in self._matched:
                self._ledger.note_missing(name)

    def share_with_new_entries(self) -> None:
        for identity, matched in self._matched.items():
            self._ledger.share_memory(matched.stored, functools.partial(self._result, identity, matched.value))

    def _result(self, identity: Hashable, value: object) -> Any:
        update = self._matched[identity].update if identity in self._matched else None
        return update.apply() if update else value


def _same_entry(first: Node, second: Node) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) is Branch:
        same_keys = first.items.keys() == second.items.keys()
        return same_keys and all(_same_entry(node, second.items[key]) for key, node in first.items.items())
    return transfer.same_bytes(first, second) if type(first) is Array else bool(first == second)
