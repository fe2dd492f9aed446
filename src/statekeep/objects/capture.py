"""Live objects to a snapshot. Arrays are not copied: their pieces point at the live memory."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from statekeep.adapters import table as adapters
from statekeep.adapters.base import WRAPPED_KEY, ArrayType, Attrs, LiveBranch, Refused, Role
from statekeep.adapters.table import NOT_PLAIN
from statekeep.errors import UnsupportedValueError
from statekeep.objects import marks
from statekeep.runtime.collector import gc_paused
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.selection import NameFilter, select
from statekeep.snapshot.tree import Branch, Limits, Node, Snapshot, key_name, place_in_tree, prefix_of
from statekeep.snapshot.values import SCALARS, class_name

_BYTES_AS_ARRAY = 64 << 10


class Walked(NamedTuple):
    """A whole state. What cannot be saved is a `Refused` leaf."""

    state: object
    tree: Node
    live: dict[Branch, LiveBranch]
    """What each branch was made from."""


def walk(state: object, name_filter: NameFilter, rank: int | None = None) -> Walked:
    """With a `rank`, generators and loaders are stored per rank, as `PerRank` always is."""
    walker = _Walk(state, name_filter, rank)
    with gc_paused():
        tree = walker.visit(state, None)
        walker.record_parameter_names()
        walker.record_schedulers(tree)
        marks.cut_slots(tree, walker.live)
    return Walked(state, tree, walker.live)


def to_snapshot(walked: Walked, name_filter: NameFilter) -> Snapshot:
    with gc_paused():
        snapshot = select(Snapshot(walked.tree), name_filter=name_filter)
        for name, leaf in trees.leaves(snapshot.tree).items():  # This also refuses two leaves with one name.
            if type(leaf) is Refused:
                raise UnsupportedValueError(f"{place_in_tree(name)} {leaf}, or leave it out with exclude.")
    name_filter.warn_of_unused()
    return snapshot


def capture(state: object, name_filter: NameFilter, rank: int | None = None) -> Snapshot:
    return to_snapshot(walk(state, name_filter, rank), name_filter)


def stateful_objects(state: object) -> list[Any]:
    """The models, optimizers and other stateful objects in a state."""
    walker = _WalkOverBranches(state, NameFilter(), None)
    with gc_paused():
        walker.visit(state, None)
    return [live.owner for live in walker.live.values() if live.owner is not None]


class _Captured(msgspec.Struct, gc=False):
    array: Node
    first_name: str | None
    value: object
    """Held, so that no other array can get its address, and with that its identity."""


class _Walk:
    def __init__(self, state: object, name_filter: NameFilter, rank: int | None) -> None:
        self._state, self._name_filter, self._rank = state, name_filter, rank
        self._limits = Limits()
        self._arrays: dict[Hashable, _Captured] = {}
        self._is_in_per_rank_state = False
        self.live: dict[Branch, LiveBranch] = {}

    def visit(self, value: Any, name: str | None) -> Node:
        """What cannot be saved becomes a `Refused` leaf, which is an error only if it is not excluded."""
        if type(value) in SCALARS:
            return value
        try:
            if (array_type := adapters.array_type(value)) is not None:
                return self._array(array_type, value, name)
            if type(value) is bytes and len(value) >= _BYTES_AS_ARRAY:
                return Array.of(np.frombuffer(value, np.uint8), "bytes")
            if (leaf := adapters.as_plain(value)) is not NOT_PLAIN:
                return leaf
            if (live := adapters.as_branch(value)) is None:
                raise Refused(
                    f"is a {class_name(type(value))}, which statekeep cannot save without pickling. "
                    "Give it state_dict and load_state_dict, use statekeep.register"
                )
            if live.role is Role.PER_RANK:
                return self._per_rank(live.items[WRAPPED_KEY], name, None)
            if live.differs_by_rank and self._rank is not None and not self._is_in_per_rank_state:
                return self._per_rank(value, name, live.attrs)
            return self._branch(value, live, name)
        except Refused as refusal:
            return refusal
        except UnsupportedValueError as error:
            if name is not None and self._name_filter.excludes(name):
                return Refused(error)
            raise

    def _array(self, array_type: ArrayType, value: object, name: str | None) -> Node:
        identity = array_type.identity(value)
        if (known := self._arrays.get(identity)) is None:
            known = self._arrays[identity] = _Captured(array_type.capture_node(value), name, value)
        return known.array

    def _branch(self, value: object, live: LiveBranch, name: str | None) -> Branch:
        live = self._as_saved(live)
        self._limits.enter(value, len(live.items), name)
        prefix, items = prefix_of(name), {}
        try:
            for live_key, item in live.items.items():
                if type(live_key) is str:
                    items[live_key] = self.visit(item, prefix + live_key)
                elif (key := adapters.as_key(live_key)) is not NOT_PLAIN:
                    items[key] = self.visit(item, prefix + key_name(key))
                else:
                    raise Refused(f"has a {class_name(type(live_key))} as a key. Use plain values as keys")
        finally:
            self._limits.leave(value)
        branch = Branch(live.kind, items, live.attrs)
        self.live[branch] = live
        return branch

    def _as_saved(self, live: LiveBranch) -> LiveBranch:
        live = live.alone() if live.alone and (self._rank is None or self._is_in_per_rank_state) else live
        return live if live.for_save is None else live.for_save(stateful_objects(self._state))

    def _per_rank(self, value: object, name: str | None, attrs: Attrs | None) -> Node:
        if self._is_in_per_rank_state:
            return self.visit(value, name)
        rank = self._rank or 0
        # No tie crosses into per-rank state, since the other ranks may not have that tie.
        shared_arrays, self._arrays, self._is_in_per_rank_state = self._arrays, {}, True
        try:
            return Branch("ranks", {rank: self.visit(value, f"{prefix_of(name)}{rank}")}, attrs)
        finally:
            self._arrays, self._is_in_per_rank_state = shared_arrays, False

    def record_parameter_names(self) -> None:
        """Note with each optimizer what its parameters are called in the state, so that its slots can follow them."""
        for branch, live in self.live.items():
            names = [self._first_name(parameter) for parameter in live.parameters or ()]
            if any(names):
                branch.attrs = {**branch.attrs, "parameters": names}

    def record_schedulers(self, tree: Node) -> None:
        """Note with each its optimizer's name, so that its lists can follow the groups."""
        optimizers = {id(live.owner): branch for branch, live in self.live.items() if "parameters" in branch.attrs}
        scheduled = {
            branch: optimizer
            for branch, live in (self.live.items() if optimizers else ())
            if live.role is Role.STATEFUL and live.parameters is None
            for held in reversed(getattr(live.owner, "__dict__", {}).values())
            if (optimizer := optimizers.get(id(held)))
        }
        names = {branch: name for name, branch in trees.branches(tree)} if scheduled else {}
        for branch, optimizer in scheduled.items():
            branch.attrs = {**branch.attrs, "schedules": names.get(optimizer)}

    def _first_name(self, value: object) -> str | None:
        known = self._arrays.get(adapters.identity(value))
        return known.first_name if known else None


class _WalkOverBranches(_Walk):
    """It passes over arrays, which take most of a walk's time."""

    def _array(self, array_type: ArrayType, value: object, name: str | None) -> Node:
        return None

    def _as_saved(self, live: LiveBranch) -> LiveBranch:
        return live
