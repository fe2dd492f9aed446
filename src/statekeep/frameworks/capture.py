"""Live objects to a snapshot. Arrays are not copied: their pieces point at the live memory."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from statekeep.errors import UnsupportedValueError
from statekeep.frameworks import adapters
from statekeep.frameworks.adapters import NOT_PLAIN
from statekeep.frameworks.base import BOX, ArrayType, Opened, Refused
from statekeep.state import memory
from statekeep.state import tree as trees
from statekeep.state.arrays import Array
from statekeep.state.selection import Filter, select
from statekeep.state.tree import Branch, Limits, Node, Snapshot, key_name, place_in_tree, prefix_of
from statekeep.state.values import class_name

_BYTES_AS_ARRAY = 64 << 10


def capture(state: object, keep: Filter, rank: int | None = None) -> Snapshot:
    """With a `rank`, generators and loaders are marked as that process's own, as `PerRank` always is."""
    walk = _Walk(keep, rank)
    with memory.gc_paused():
        snapshot = Snapshot(walk.visit(state, None))
        walk.name_parameters()
        snapshot = select(snapshot, keep=keep)
        for name, leaf in trees.leaves(snapshot.tree).items():  # This also refuses two leaves with one name.
            if type(leaf) is Refused:
                raise UnsupportedValueError(f"{place_in_tree(name)} {leaf}, or leave it out with exclude.")
    keep.warn_of_unused()
    return snapshot


def find_objects(state: object) -> list[Any]:
    """The models, optimizers and other stateful objects in a state."""
    walk = _Walk(Filter(), None)
    walk.visit(state, None)
    return walk.objects


class _Walk:
    def __init__(self, keep: Filter, rank: int | None) -> None:
        self._keep, self._rank = keep, rank
        self._limits = Limits()
        self._arrays: dict[Hashable, tuple[Array, str | None, object]] = {}
        self._optimizers: list[tuple[Branch, Opened]] = []
        self._in_own = False
        self.objects: list[Any] = []

    def visit(self, value: Any, name: str | None) -> Node:
        """What cannot be saved becomes a `Refused` leaf, which is an error only if it is not excluded."""
        try:
            if (kind := adapters.array_type(value)) is not None:
                return self._array(kind, value, name)
            if type(value) is bytes and len(value) >= _BYTES_AS_ARRAY:
                return Array.of(np.frombuffer(value, np.uint8), "bytes")
            if (leaf := adapters.plain(value)) is not NOT_PLAIN:
                return leaf
            if (opened := adapters.open_branch(value)) is None:
                raise Refused(
                    f"is a {class_name(type(value))}, which statekeep cannot save without pickling. "
                    "Give it state_dict and load_state_dict, use statekeep.register"
                )
            if opened.role == "per-rank" or (opened.per_rank and self._rank is not None and not self._in_own):
                return self._own(value, opened, name)
            return self._branch(value, opened, name)
        except Refused as refusal:
            return refusal
        except UnsupportedValueError as error:
            if name is not None and self._keep.excludes(name):
                return Refused(error)
            raise

    def _array(self, kind: ArrayType, value: object, name: str | None) -> Array:
        tie = kind.tie(value)
        if (known := self._arrays.get(tie)) is None:
            known = self._arrays[tie] = (
                kind.capture(value),
                name,
                value,
            )  # Held, so that no address is reused.
        return known[0]

    def _branch(self, value: object, opened: Opened, name: str | None) -> Branch:
        self._limits.enter(value, len(opened.items), name)
        prefix, items = prefix_of(name), {}
        try:
            for live_key, item in opened.items.items():
                if type(live_key) is str:
                    items[live_key] = self.visit(item, prefix + live_key)
                elif (key := adapters.key(live_key)) is not NOT_PLAIN:
                    items[key] = self.visit(item, prefix + key_name(key))
                else:
                    raise Refused(f"has a {class_name(type(live_key))} as a key. Use plain values as keys")
        finally:
            self._limits.leave(value)
        branch = Branch(opened.kind, items, opened.attrs)
        if opened.source is not None:
            self.objects.append(opened.source)
        if opened.parameters is not None:
            self._optimizers.append((branch, opened))
        return branch

    def _own(self, value: object, opened: Opened, name: str | None) -> Node:
        marked = opened.role == "per-rank"
        if self._in_own:
            return self.visit(opened.items[BOX], name)
        rank = self._rank or 0
        shared, self._arrays, self._in_own = self._arrays, {}, True  # No tie crosses into a rank's own state.
        try:
            child = self.visit(opened.items[BOX] if marked else value, f"{prefix_of(name)}{rank}")
        finally:
            self._arrays, self._in_own = shared, False
        return Branch("ranks", {rank: child}, None if marked else opened.attrs)

    def name_parameters(self) -> None:
        for branch, opened in self._optimizers:
            ties = (kind.tie(p) if (kind := adapters.array_type(p)) else None for p in opened.parameters or ())
            names = [known[1] if (known := self._arrays.get(tie)) else None for tie in ties]
            if any(names):
                branch.attrs = {**branch.attrs, "parameters": names}
