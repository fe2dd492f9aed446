"""Walk the target beside the file's tree, and match its branches."""

import dataclasses
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from statekeep.adapters import table as adapters
from statekeep.adapters.base import CustomMatch, LiveBranch, Refused, Role
from statekeep.adapters.table import NOT_PLAIN
from statekeep.errors import UnsupportedValueError
from statekeep.objects import match_values, own_facts, reshaping, updates
from statekeep.objects.ledger import Ledger
from statekeep.objects.match_arrays import ArrayMatcher
from statekeep.objects.mode import Mode
from statekeep.objects.updates import Update
from statekeep.snapshot import running
from statekeep.snapshot.tree import Branch, Limits, key_name, place_in_tree, prefix_of
from statekeep.snapshot.values import class_name, untagged


class Walk:
    """Visits each place of the target, and returns the update for it."""

    def __init__(self, ledger: Ledger, arrays: ArrayMatcher) -> None:
        self._ledger, self._stored, self._arrays = ledger, ledger.stored, arrays
        self._limits = Limits()
        self._deep_copies: dict[int, Any] = {}
        self.custom_matches: list[CustomMatch] = []
        self.running_names: set[str] = set()
        self.meta_checks: list[tuple[str, Callable[[], list[str]]]] = []

    def visit(self, value: Any, name: str | None, mode: Mode) -> Update | None:
        try:
            if (
                name is not None
                and self._ledger.may_reshape(name)
                and reshaping.can_be_replaced(self._ledger, value, name)
            ):
                return reshaping.replace(self._ledger, value, name, mode)
            if (array_type := adapters.array_type(value)) is not None:
                if mode.takes_extra_entries and 0 in getattr(value, "shape", ()):  # An empty array that grows.
                    return match_values.take_whole(self._ledger, value, name, mode)
                return self._arrays.match(array_type, value, self._stored_name(name) or "", mode)
            if adapters.as_plain(value) is not NOT_PLAIN:
                return match_values.take_plain(self._ledger, value, name, mode)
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

    def _stored_name(self, name: str | None) -> str | None:
        """Orbax stores each of NNX's variables as a branch of one array, `value`."""
        branch = None if self._ledger.exact_types else self._stored.branches.get(name)
        return f"{name}/value" if name and branch is not None and list(branch.items) == ["value"] else name

    def _deep_copy(self, value: Any, live: LiveBranch, name: str | None) -> Update:
        """A stateful object can only be filled in place, so a copy of it is."""
        for item in live.items.values():
            if (array_type := adapters.array_type(item)) and array_type.has_parts(item):
                self._deep_copies.setdefault(id(item), array_type.copy_parts(item))
                self._deep_copies.setdefault(id(self._deep_copies), []).append(item)  # As `deepcopy` keeps it alive.
        duplicate = deepcopy(value, self._deep_copies)  # One memo, so an optimizer gets its model's copy.
        update = self.visit(duplicate, name, Mode())
        return Update(update.apply if update else lambda: duplicate, True)

    def _branch(self, value: Any, live: LiveBranch, name: str | None, mode: Mode) -> Update | None:
        if live.for_restore is not None:
            live = self._for_restore(live, live.for_restore(self._ledger, name), name)
        self._ledger.allow_missing(prefix_of(name) + key for key in live.may_be_absent)
        if live.role is Role.OPAQUE:
            return self._opaque(value, live, name)
        if live.custom_match is not None:
            self.custom_matches.append(custom := live.custom_match(self._ledger, name))
            return Update(custom.apply, False)
        if live.role is Role.CONTAINER and name is not None and match_values.is_growing_record(live, mode):
            return match_values.take_whole(self._ledger, value, name, mode)
        if live.names_on_meta is not None:
            self.meta_checks.append((prefix_of(name), live.names_on_meta))

        inner, stored = mode.inside(live), self._stored.branches.get(name)
        if stored is not None and live.attrs:
            self._ledger.findings.kept += own_facts.differences(name, stored.attrs, live.attrs)
        keys = reshaping.new_keys(self._ledger, live, stored, name) if stored and self._ledger.leeway.names else None
        if keys is not None:
            live = dataclasses.replace(live, items={key: live.items[key] for key in keys if key in live.items})
        children = self._children(live, name, inner, self._other_names(value, live, name))
        # Orbax stores an empty named tuple, as optax has many, as None.
        is_none = not live.items and not self._ledger.exact_types and self._stored.leaves.get(name, ()) is None
        if is_none or (stored is not None and not stored.items):
            self._ledger.mark_used(name)
        elif stored is not None and inner.takes_extra_entries and live.kind != "object":
            children |= self._extra_entries(live, stored, name)
        elif stored is not None and keys is not None:
            added = stored.with_items({key: node for key, node in stored.items.items() if untagged(key) in keys})
            children |= self._extra_entries(live, added, name)
        attrs = stored.attrs if stored else {}
        update = updates.update_branch(
            value, live, children, attrs, keys, copy=mode.copy, may_change=mode.may_change_containers
        )
        if update is not None and live.backup is not None:
            return self._ledger.undo.guard(update, live.backup, prefix_of(name))
        return update

    def _for_restore(self, live: LiveBranch, adapted: LiveBranch, name: str | None) -> LiveBranch:
        """An array that its owner fills by itself still has its name, by which an optimizer knows it."""
        for key in [key for key in live.items if key not in adapted.items]:
            if (array_type := adapters.array_type(item := live.items[key])) is not None:
                self._ledger.note_array(prefix_of(name) + key_name(key), item, array_type.identity(item))
            elif running.is_key(key):
                self.running_names.add(prefix_of(name) + key)
        return adapted

    def _other_names(self, value: Any, live: LiveBranch, name: str | None) -> dict[Any, str | None]:
        """By key, the names of the items that are not stored under their keys.

        A pickle has a named tuple as its values in order, or as its only value.
        """
        is_bare = live.is_one_array_elsewhere and self._stored_name(name) in self._stored.leaves
        if is_bare or live.role is Role.PER_RANK:
            return dict.fromkeys(live.items, name)
        if (
            self._ledger.exact_types
            or not isinstance(value, tuple)
            or live.kind != "object"
            or name not in self._stored
        ):
            return {}
        if len(value) == 1:
            takes_anything = adapters.as_plain(value[0]) is not NOT_PLAIN and name not in self._stored.leaves
            has_its_key = prefix_of(name) + next(iter(live.items)) in self._stored
            return {} if has_its_key or takes_anything else dict.fromkeys(live.items, name)
        stored = self._stored.branches.get(name)
        is_by_position = stored is not None and stored.kind == "tuple" and len(stored.items) == len(value)
        return {key: f"{prefix_of(name)}{at}" for at, key in enumerate(live.items)} if is_by_position else {}

    def _children(
        self, live: LiveBranch, name: str | None, mode: Mode, other_names: dict[Any, str | None]
    ) -> dict[Any, Update]:
        prefix, children = prefix_of(name), {}
        for key, item in live.items.items():
            child = prefix + (key if type(key) is str else key_name(adapters.as_key(key)))
            if key in live.must_be_equal and (stored := self._stored.leaves.get(child, item)) != item:
                self._ledger.note_mismatch(child, f"{stored} in the file, {item} in the target")
                self._ledger.mark_used(name)
                return {}
            if key in live.any_shape:
                update = match_values.take_whole(self._ledger, item, child, mode)
            elif key in live.read_into_copies:
                update = self.visit(item, child, mode._replace(copy=True))
            else:
                update = self.visit(item, other_names.get(key, child), mode)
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
