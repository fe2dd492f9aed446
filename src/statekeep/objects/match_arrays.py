"""Match the target's arrays with the file's: shapes, dtypes and ties."""

import functools
from collections.abc import Hashable, Set
from typing import Any, NamedTuple

import numpy as np

from statekeep.adapters.base import ArrayType, DoesNotFit
from statekeep.objects import updates
from statekeep.objects.ledger import Ledger
from statekeep.objects.updates import Update
from statekeep.snapshot import composites, dtypes, transfer
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node

_ABSENT: Node = object()
_MOST_TO_CONVERT = 64 << 20


class _Place(NamedTuple):
    name: str
    stored: Node
    may_untie: bool


class _Matched(NamedTuple):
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
        self._not_in_file: list[tuple[Hashable, str]] = []

    def match(
        self, array_type: ArrayType, value: Any, name: str, *, copy: bool, is_in_model: bool, may_untie: bool
    ) -> Update | None:
        ledger, identity = self._ledger, array_type.identity(value)
        ledger.note_array(name, value, identity)
        stored = ledger.stored.leaves.get(name, _ABSENT)
        if stored is _ABSENT and composites.description(branch := ledger.stored.branches.get(name or None)):
            stored = branch
        if stored is _ABSENT:
            self._not_in_file.append((identity, name))
            # An array that cannot be filled in place is replaced under all its tied names.
            is_replaced = copy or not array_type.fills_in_place(value)
            return Update(lambda: self._result(identity, value), False) if is_replaced else None

        place = _Place(name, stored, may_untie)
        if name in self._untied:
            identity, copy = (identity, id(stored)), True
        if (tied := self._matched.get(identity)) is not None:
            self._tied.setdefault(identity, [tied.place]).append(place)
            if _same_entry(tied.stored, stored):
                ledger.findings.restored += ledger.mark_used(name)
                return tied.update
            if not copy and array_type.fills_in_place(value):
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
                    stored = self._converted(name, stored, wanted, is_in_model=is_in_model)
                ledger.plan_read(name, stored, target)
                update = updates.finish_array(target)
        except DoesNotFit as reason:
            ledger.note_mismatch(name, str(reason))
            return None
        self._matched.setdefault(identity, _Matched(place, stored, value, update))
        return update

    def _converted(self, name: str, stored: Node, wanted: Array, *, is_in_model: bool) -> Array:
        if is_in_model and type(stored) is Array and (same := _same_values(stored, wanted)) is not None:
            if same.dtype != stored.dtype:
                self._ledger.findings.cast.append(name)
            stored = same
        return _fitted(stored, wanted, exact_types=self._ledger.exact_types)

    def names_to_untie(self) -> set[str]:
        """The places that may be untied, of the arrays that the file does not have tied."""
        broken = (places for places in self._tied.values() if self._are_apart_in_file(places))
        return {place.name for places in broken for place in places if place.may_untie}

    def _are_apart_in_file(self, places: list[_Place]) -> bool:
        """Two equal arrays that were saved apart may each be changed in place later."""
        loose = {id(place.stored) for place in places if place.may_untie}
        if len(loose) > 1 and self._ledger.exact_types:
            return True
        return bool(loose) and not all(_same_entry(places[0].stored, place.stored) for place in places[1:])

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


def _same_values(stored: Array, wanted: Array) -> Array | None:
    """A model's mask or counter in the type that the model has for it now, if that changes no value."""
    if stored.shape == (1,) and not wanted.shape:
        stored = Array(stored.dtype, (), stored.pieces)
    if stored.shape != wanted.shape or stored.dtype == wanted.dtype or wanted.dtype.kind not in "biu":
        return stored
    if stored.nbytes > _MOST_TO_CONVERT or not (stored.dtype.kind in "biu" or dtypes.is_float(stored.dtype)):
        return None
    values = stored.numpy()
    with np.errstate(all="ignore"):
        converted = values.astype(wanted.dtype)
    return Array.of(converted) if (converted == values).all() else None


def _fitted(stored: Node, wanted: Array, *, exact_types: bool) -> Array:
    """A stored entry that differs from `wanted` in type, shape or dtype, as an array that can fill it."""
    if found := composites.description(stored):
        raise DoesNotFit(f"{found} in the file, an ordinary array of shape {wanted.shape} in the target")
    is_one_number = wanted.nbytes == wanted.dtype.itemsize
    if type(stored) is not Array:
        if is_one_number and type(stored) in (bool, int, float):
            with np.errstate(all="ignore"):
                values = np.full(wanted.shape, stored).astype(wanted.dtype)
            if dtypes.is_float(wanted.dtype) or values.item() == stored:
                return Array.of(values)
        raise DoesNotFit(f"a plain value in the file, an array of shape {wanted.shape} in the target")
    # Some formats have no arrays without dimensions, and store them with shape (1,).
    if stored.shape != wanted.shape and not (is_one_number and not exact_types and stored.shape == (1,)):
        raise DoesNotFit(f"shape {stored.shape} in the file, {wanted.shape} in the target")
    if stored.dtype != wanted.dtype and not (dtypes.is_float(stored.dtype) and dtypes.is_float(wanted.dtype)):
        raise DoesNotFit(
            f"dtype {dtypes.name_of(stored.dtype)} in the file, {dtypes.name_of(wanted.dtype)} in the target"
        )
    return stored if stored.shape == wanted.shape else Array(stored.dtype, wanted.shape, stored.pieces)
