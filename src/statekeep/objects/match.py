"""A restore's first step: compare the target with a snapshot by name, changing nothing."""

import collections
import dataclasses
from collections.abc import Callable, Set
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from statekeep.adapters import table as adapters
from statekeep.adapters.base import CustomMatch, LiveBranch, Refused, Role
from statekeep.adapters.registered import PerRank
from statekeep.adapters.table import NOT_PLAIN
from statekeep.errors import UnsupportedValueError
from statekeep.objects import updates
from statekeep.objects.ledger import Findings, Ledger
from statekeep.objects.leeway import NO_LEEWAY, Leeway
from statekeep.objects.match_arrays import ArrayMatcher
from statekeep.objects.running import excuse_running_values
from statekeep.objects.updates import Update
from statekeep.runtime.collector import gc_paused
from statekeep.snapshot import running
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, LivePiece
from statekeep.snapshot.renaming import renamed
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import SEQUENCES, Branch, Limits, Snapshot, key_name, place_in_tree, prefix_of
from statekeep.snapshot.values import SCALARS, class_name, untagged


@dataclasses.dataclass(frozen=True)
class Match:
    """What a restore would do."""

    target: object
    snapshot: Snapshot
    copy: bool
    """Whether the result is a new object like the target, which is left alone."""
    findings: Findings
    reads: list[tuple[Array, LivePiece]]
    update: Update | None
    meta_checks: list[tuple[str, Callable[[], list[str]]]]
    """For each model: its names' prefix, and what lists its arrays that have no memory behind them."""


def match(
    target: object, snapshot: Snapshot, name_filter: NameFilter, *, copy: bool = False, leeway: Leeway = NO_LEEWAY
) -> Match:
    """`name_filter` is the one that the snapshot was selected with."""
    with gc_paused():
        found = _match_as_named(target, snapshot, name_filter, copy, leeway)
        if found.findings.unused and (
            names := adapters.unwrap_names(trees.leaves(snapshot.tree), found.findings.wanted)
        ):
            return _match_as_named(
                target, renamed(snapshot, lambda name: names.get(name, name)), name_filter, copy, leeway
            )
    return found


def _match_as_named(
    target: object,
    snapshot: Snapshot,
    name_filter: NameFilter,
    copy: bool,
    leeway: Leeway,
    untied: Set[str] = frozenset(),
) -> Match:
    ledger = Ledger(snapshot, name_filter, leeway)
    arrays = ArrayMatcher(ledger, untied)
    walk = _Walk(ledger, arrays)
    ledger.visit = lambda item, name: walk.visit(item, name, _Mode(in_reported_state=True, takes_extra_entries=True))
    update = walk.visit(target, None, _Mode(copy=copy))
    if not untied and (names := arrays.names_to_untie()):
        return _match_as_named(target, snapshot, name_filter, copy, leeway, names)
    for custom in walk.custom_matches:
        custom.match()
    arrays.note_missing()
    if leeway.keeps_ties:
        arrays.share_with_new_entries()
    findings = ledger.close()
    excuse_running_values(findings, snapshot, walk.running_names)
    return Match(target, snapshot, copy, findings, ledger.reads, update, walk.meta_checks)


class _Mode(NamedTuple):
    copy: bool = False
    in_reported_state: bool = False
    """These containers came from an object's `state_dict`, and may be its own, so they must not be changed."""
    takes_extra_entries: bool = False
    """Entries that only the file has are handed over too."""
    is_in_model: bool = False
    may_untie: bool = False
    """A tie here does not bind: `load_state_dict` can be handed two arrays where the object has one."""

    @property
    def may_change_containers(self) -> bool:
        return not (self.copy or self.in_reported_state)


class _Walk:
    """Visits each place of the target, and returns the update for it."""

    def __init__(self, ledger: Ledger, arrays: ArrayMatcher) -> None:
        self._ledger, self._stored, self._arrays = ledger, ledger.stored, arrays
        self._limits = Limits()
        self._deep_copies: dict[int, Any] = {}
        self.custom_matches: list[CustomMatch] = []
        self.running_names: set[str] = set()
        self.meta_checks: list[tuple[str, Callable[[], list[str]]]] = []

    def visit(self, value: Any, name: str | None, mode: _Mode) -> Update | None:
        try:
            if name is not None and self._ledger.may_reshape(name) and self._can_be_replaced(value, name):
                return self._replace(value, name, mode)
            if (array_type := adapters.array_type(value)) is not None:
                if mode.takes_extra_entries and 0 in getattr(value, "shape", ()):  # An empty array that grows.
                    return self._take_whole(value, name, mode)
                return self._arrays.match(
                    array_type,
                    value,
                    name or "",
                    copy=mode.copy,
                    is_in_model=mode.is_in_model,
                    may_untie=mode.may_untie,
                )
            if adapters.as_plain(value) is not NOT_PLAIN:
                return self._plain(value, name, mode)
            if (live := adapters.as_branch(value)) is None:
                raise Refused(f"is a {class_name(type(value))}, which statekeep cannot fill. Register its type")
        except Refused as refusal:
            if name is not None and self._stored.is_excluded(name):
                return None
            raise UnsupportedValueError(f"{place_in_tree(name)} {refusal}, or leave it out with exclude.") from None
        if mode.copy and live.load and (live.role.reports_its_state or live.role is Role.OPAQUE):
            return self._deep_copy(value, live, name)
        self._limits.enter(value, len(live.items), name)
        update = self._branch(value, live, name, mode)
        self._limits.leave(value)
        return update

    def _can_be_replaced(self, value: Any, name: str) -> bool:
        """An object with a state of its own stays, and is handed the file's, unless the file has no such state."""
        if name not in self._stored or isinstance(value, PerRank):
            return False
        if type(self._stored[name]) is not Branch or adapters.array_type(value) is not None:
            return True
        live = adapters.as_branch(value)
        return live is None or not live.role.reports_its_state

    def _replace(self, value: Any, name: str, mode: _Mode) -> Update:
        """A container of the file's kind is refilled, since the program may hold it under another name."""
        stored = self._stored[name]
        if (array_type := adapters.array_type(value)) is not None:
            self._ledger.note_array(name, value, array_type.identity(value))
        new_value = self._ledger.plan_build(name, stored, None)
        if mode.may_change_containers and updates.can_refill(value, stored):
            return updates.refill(value, new_value)
        return Update(new_value, True)

    def _deep_copy(self, value: Any, live: LiveBranch, name: str | None) -> Update:
        """A stateful object can only be filled in place, so a copy of it is."""
        for item in live.items.values():
            if (array_type := adapters.array_type(item)) and array_type.has_parts(item):
                self._deep_copies.setdefault(id(item), array_type.copy_parts(item))
                self._deep_copies.setdefault(id(self._deep_copies), []).append(item)  # As `deepcopy` keeps it alive.
        duplicate = deepcopy(value, self._deep_copies)  # One memo, so an optimizer gets its model's copy.
        update = self.visit(duplicate, name, _Mode())
        return Update(update.apply if update else lambda: duplicate, True)

    def _plain(self, value: Any, name: str | None, mode: _Mode) -> Update | None:
        stored = self._stored.leaves.get(name)
        takes_one_value = type(value) in SCALARS and value is not None and not mode.takes_extra_entries
        if (
            takes_one_value
            and type(stored) is Array
            and stored.kind != "bytes"
            and stored.nbytes != stored.dtype.itemsize
        ):
            reason = f"shape {stored.shape} in the file, a plain value in the target (None takes anything)"
            self._ledger.note_mismatch(name or "", reason)
            return None
        return self._take_whole(value, name, mode)

    def _take_whole(self, value: Any, name: str | None, mode: _Mode) -> Update | None:
        """Put whatever the file has at this name in the value's place."""
        ledger = self._ledger
        ledger.findings.wanted.add(name or "")
        if name not in self._stored:
            is_empty = isinstance(value, list | tuple | dict) and not value  # Other formats cannot store one.
            if ledger.exact_types or not is_empty:
                ledger.note_missing(name or "")
            return None
        try:
            new_value = ledger.plan_build(name, self._stored[name], value)
        except ValueError as error:
            ledger.note_mismatch(name or "", str(error))
            return None
        if mode.may_change_containers and isinstance(value, list | dict | set | collections.deque):
            return updates.refill(value, new_value)
        return Update(new_value, True)

    def _branch(self, value: Any, live: LiveBranch, name: str | None, mode: _Mode) -> Update | None:
        if live.for_restore is not None:
            live = self._for_restore(live, live.for_restore(self._ledger, name), name)
        self._ledger.allow_missing(prefix_of(name) + key for key in live.may_be_absent)
        if live.role is Role.OPAQUE:
            return self._opaque(value, live, name)
        if live.custom_match is not None:
            self.custom_matches.append(custom := live.custom_match(self._ledger, name))
            return Update(custom.apply, False)
        if live.role is Role.CONTAINER and name is not None and _is_growing_record(live, mode):
            return self._take_whole(value, name, mode)
        if live.names_on_meta is not None:
            self.meta_checks.append((prefix_of(name), live.names_on_meta))

        inner = mode
        if live.role.reports_its_state:
            inner = _Mode(
                in_reported_state=True,
                takes_extra_entries=live.role is Role.STATEFUL,
                is_in_model=live.has_fixed_keys,
                may_untie=not live.has_fixed_keys and hasattr(live.owner, "load_state_dict"),
            )
        if inner.may_untie and "_metadata" in live.attrs:  # A model's state dict, which the object passes on.
            inner = inner._replace(may_untie=False)
        stored = self._stored.branches.get(name)
        keys = self._keys_after_reshaping(live, stored, name) if stored and self._ledger.leeway.names else None
        if keys is not None:
            live = dataclasses.replace(live, items={key: live.items[key] for key in keys if key in live.items})
        children = self._children(live, name, inner)
        if stored is not None and not stored.items:
            self._ledger.mark_used(name)
        elif stored is not None and inner.takes_extra_entries and live.kind != "object":
            children |= self._extra_entries(live, stored, name)
        elif stored is not None and keys is not None:
            added = stored.with_items({key: node for key, node in stored.items.items() if untagged(key) in keys})
            children |= self._extra_entries(live, added, name)
        attrs = stored.attrs if stored else {}
        return updates.update_branch(
            value, live, children, attrs, keys, copy=mode.copy, may_change=mode.may_change_containers
        )

    def _for_restore(self, live: LiveBranch, adapted: LiveBranch, name: str | None) -> LiveBranch:
        """An array that its owner fills by itself still has its name, by which an optimizer knows it."""
        for key in [key for key in live.items if key not in adapted.items]:
            if (array_type := adapters.array_type(item := live.items[key])) is not None:
                self._ledger.note_array(prefix_of(name) + key_name(key), item, array_type.identity(item))
            elif running.is_key(key):
                self.running_names.add(prefix_of(name) + key)
        return adapted

    def _keys_after_reshaping(self, live: LiveBranch, stored: Branch, name: str | None) -> dict[Any, None] | None:
        """In their order. None if the branch keeps the keys that it has."""
        if live.has_fixed_keys or live.role is Role.PER_RANK:
            return None
        own = {adapters.as_key(key): key for key in live.items}
        changing = {key for key in own.keys() ^ stored.items.keys() if self._may_come_or_go(name, key)}
        if not changing and not self._ledger.may_reshape(f"{name or ''}/"):
            return None
        in_file = [own.get(key, untagged(key)) for key in stored.items if key in own or key in changing]
        return dict.fromkeys([*in_file, *(own[key] for key in own if key not in changing)])

    def _may_come_or_go(self, parent: str | None, key: Any) -> bool:
        name = prefix_of(parent) + key_name(key)
        return self._ledger.may_reshape(name) and (name in self._stored or not self._stored.is_excluded(name))

    def _children(self, live: LiveBranch, name: str | None, mode: _Mode) -> dict[Any, Update]:
        prefix, children = prefix_of(name), {}
        for key, item in live.items.items():
            child = prefix + (key if type(key) is str else key_name(adapters.as_key(key)))
            if key in live.must_be_equal and (stored := self._stored.leaves.get(child, item)) != item:
                self._ledger.note_mismatch(child, f"{stored} in the file, {item} in the target")
                self._ledger.mark_used(name)
                return {}
            if key in live.any_shape:
                update = self._take_whole(item, child, mode)
            elif key in live.read_into_copies:
                update = self.visit(item, child, mode._replace(copy=True))
            else:
                update = self.visit(item, name if live.role is Role.PER_RANK else child, mode)
            if update is not None:
                children[key] = update
        return children

    def _extra_entries(self, live: LiveBranch, stored: Branch, name: str | None) -> dict[Any, Update]:
        extra = {}
        for key, node in stored.items.items():
            child = prefix_of(name) + key_name(key)
            if key not in live.items and self._ledger.is_unused(child, node):
                extra[untagged(key)] = Update(self._ledger.plan_build(child, node, None), True)
        return extra

    def _opaque(self, value: Any, live: LiveBranch, name: str | None) -> Update | None:
        if (stored := self._stored.branches.get(name)) is None:
            self._ledger.note_missing(name or "")
            return None
        wanted_type = live.attrs.get("type")
        if (stored_type := stored.attrs.get("type", wanted_type)) != wanted_type:
            self._ledger.note_mismatch(name or "", f"type {stored_type} in the file, {wanted_type} in the target")
            return None
        state = self._ledger.plan_build(name, Branch(stored.kind, stored.items, live.attrs), None)
        return Update(state, True) if live.load is None else updates.load_whole(value, live.load, state, stored.attrs)


def _is_growing_record(live: LiveBranch, mode: _Mode) -> bool:
    """Whether a container is empty, or a record of plain values such as a list of losses. It takes the file's whole."""
    if live.kind == "object" or (live.kind == "tuple" and not mode.takes_extra_entries):
        return False
    may_grow = mode.takes_extra_entries or live.kind in SEQUENCES or live.kind in ("counter", "defaultdict")
    return not live.items or (may_grow and _holds_only_values(live.items, 0))


def _holds_only_values(value: Any, depth: int) -> bool:
    if isinstance(value, dict | list | collections.deque) or type(value) is tuple:
        if isinstance(value, dict) and any(adapters.as_key(key) != key for key in value):
            return False
        items = value.values() if isinstance(value, dict) else value
        return depth < 20 and all(_holds_only_values(item, depth + 1) for item in items)
    return type(value) in SCALARS or isinstance(value, np.generic | bytes | set)
