"""A rank's share of a checkpoint: the entries that are not other ranks' alone, with its own values where they differed.

A strict restore of its share on every rank is a strict restore over all ranks. What no rank has a place for stays in
the shares, and so is reported.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
from xxhash import xxh3_64_intdigest

from statekeep.distributed import optimizers
from statekeep.distributed.group import Group
from statekeep.distributed.optimizers import Parameter
from statekeep.distributed.own_values import OwnValues
from statekeep.errors import MismatchError
from statekeep.snapshot import selection
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node, Snapshot, key_name, prefix_of

_GONE: Node = object()


class Shares:
    def __init__(self, group: Group, stored: Snapshot, target: Callable[[], Node], *, loose_values_too: bool) -> None:
        """Every rank must call this. `target` gives this rank's as a tree. The flag is as for `OwnValues`."""
        self._group, self.stored, self._target = group, stored, target
        self.own_values = OwnValues(stored, group, loose_values_too=loose_values_too)
        self._claims = _claims_of_all(group, target) if group.size > 1 else frozenset()
        """Hashes of all that the ranks have a place for. It is empty if they all have the same."""

    def of(self, select: Callable[[Snapshot], Snapshot]) -> Snapshot:
        """`select` gives the entries that are wanted of a snapshot, under the target's names."""
        rank, ranks = self._group.rank, self.stored.ranks
        own = self.own_values.applied(has_branch=lambda name: name in dict(trees.branches(self._target())))
        snapshot = select(selection.for_rank(own, rank))
        stored_optimizers = optimizers.find(snapshot.tree)
        not_held = ranks.not_held_by(rank) if ranks and ranks.count == self._group.size else ()
        is_joined = any(optimizers.JOINED in branch.attrs for branch in stored_optimizers.values())
        if not (self._claims or not_held or is_joined) or type(snapshot.tree) is not Branch:
            return snapshot
        cutter = _Cutter(snapshot.tree, self._target(), self._claims, self._names_after(select, not_held))
        tree = cutter.cut(snapshot.tree, None, stored_optimizers)
        return dataclasses.replace(snapshot, tree=tree, excluded=snapshot.excluded + cutter.placeholders)

    def _names_after(self, select: Callable[[Snapshot], Snapshot], names: Collection[str]) -> Collection[str]:
        with contextlib.suppress(MismatchError):  # None of them is under the root.
            tree = _only(self.stored.tree, None, names)
            return trees.leaves(select(dataclasses.replace(self.stored, tree=tree)).tree) if names else ()
        return ()


def _only(branch: Branch, name: str | None, names: Collection[str]) -> Branch:
    items = {}
    for key, node in branch.items.items():
        child = prefix_of(name) + key_name(key)
        if child in names:
            items[key] = node
        elif type(node) is Branch and (inner := _only(node, child, names)).items:
            items[key] = inner
    return Branch(branch.kind, items, branch.attrs)


def _claim(name: str, parameter: str = "") -> int:
    """To an entry, or to the slots of a parameter in the optimizer of that name."""
    return xxh3_64_intdigest(f"{name}\0{parameter}".encode(errors="surrogatepass"))


def _claims_of(tree: Node) -> bytes:
    claims = [_claim(name) for name, leaf in trees.leaves(tree).items() if leaf is not None]
    for name, optimizer in optimizers.find(tree).items():
        claims += [_claim(name, each.name) for each in optimizers.parameters_of(optimizer) if each.name]
    return np.unique(np.array(claims, np.uint64)).tobytes()


def _claims_of_all(group: Group, target: Callable[[], Node]) -> frozenset[int]:
    """One rank speaks for all that have the same."""
    with group.together("match the checkpoint") as exchange:
        own, answers = _claims_of(target()), None
        if (hashes := exchange.gather(xxh3_64_intdigest(own), int)) is not None:
            speakers = {*{found: rank for rank, found in enumerate(hashes)}.values()}
            answers = [(len(speakers) > 1, rank in speakers) for rank in range(group.size)]
        do_differ, is_asked = exchange.scatter(answers, tuple[bool, bool])
    if not do_differ:
        return frozenset()
    with group.together("match the checkpoint") as exchange:
        found = exchange.gather(own if is_asked else b"", bytes)
        union = found and [np.unique(np.frombuffer(b"".join(found), np.uint64)).tobytes()] * group.size
        return frozenset(np.frombuffer(exchange.scatter(union, bytes), np.uint64).tolist())


class _Cutter:
    def __init__(self, stored: Branch, target: Node, claims: Collection[int], not_held: Collection[str]) -> None:
        self._claims, self._not_held = claims, not_held
        self._stored, self._own = trees.leaves(stored), trees.leaves(target)
        self._own_branches = dict(trees.branches(target))
        self._own_optimizers = optimizers.find(target)
        self._names_of: dict[Array, list[str]] = {}
        for name, leaf in self._stored.items():
            if type(leaf) is Array:
                self._names_of.setdefault(leaf, []).append(name)
        self.placeholders: list[str] = []
        """The names at which the target has None, and other ranks have arrays."""

    def cut(self, node: Node, name: str | None, stored_optimizers: Mapping[str, Branch]) -> Node:
        if name is not None:
            if name in self._own and self._own[name] is None:
                return self._for_placeholder(node, name)
            if name in stored_optimizers and name in self._own_optimizers:
                return self._cut_optimizer(node, name)
            if type(node) is not Branch or not node.items:
                return (
                    _GONE
                    if name not in self._own and name not in self._own_branches and self._is_others(name)
                    else node
                )
            if name in stored_optimizers and name not in self._own_branches:
                return _GONE if self._is_others(f"{name}/param_groups/0/params") else node
        prefix = prefix_of(name)
        items = {key: self.cut(child, prefix + key_name(key), stored_optimizers) for key, child in node.items.items()}
        items = {key: child for key, child in items.items() if child is not _GONE}
        return node.with_items(items) if items or name in self._own_branches or name in self._own else _GONE

    def _is_others(self, name: str) -> bool:
        return name in self._not_held or _claim(name) in self._claims

    def _for_placeholder(self, node: Node, name: str) -> Node:
        names = (f"{name}/{inner}".rstrip("/") for inner, leaf in trees.leaves(node).items() if type(leaf) is Array)
        if not any(_claim(each) in self._claims for each in names):
            return node
        self.placeholders.append(name)
        return _GONE

    def _tied_names(self, name: str | None) -> list[str]:
        """In the checkpoint."""
        leaf = self._stored.get(name or "")
        return self._names_of[leaf] if type(leaf) is Array else [name] if name else []

    def _cut_optimizer(self, stored: Branch, name: str) -> Branch:
        own = {each.name: each for each in optimizers.parameters_of(self._own_optimizers[name]) if each.name}
        own_arrays = {id(leaf) for each in own if type(leaf := self._own.get(each)) is Array}
        kept, dropped = [], set()
        for parameter in optimizers.parameters_of(stored):
            names = self._tied_names(parameter.name)
            if found := [parameter._replace(name=each) for each in names if each in own]:
                kept.append(found[0])
            elif any(self._is_trained_elsewhere(name, each, own_arrays) for each in names):
                dropped.add(parameter.key)
            else:
                kept.append(parameter)
        if not dropped and optimizers.JOINED not in stored.attrs:
            return stored
        state = stored.items["state"]
        state = Branch(
            state.kind, {key: slots for key, slots in state.items.items() if key not in dropped}, state.attrs
        )
        groups = optimizers.groups_of(stored)
        as_own = _grouped_as(optimizers.names_by_group(self._own_optimizers[name]), groups, kept)
        return optimizers.with_groups(stored, state, as_own or _grouped_as_stored(groups, kept))

    def _is_trained_elsewhere(self, optimizer: str, name: str, own_arrays: Collection[int]) -> bool:
        """On another rank, or here under another name: two stages' copies of a weight are one in a single process."""
        if name in self._own:
            return id(self._own[name]) in own_arrays or _claim(optimizer, name) in self._claims
        return self._is_others(name)


def _grouped_as(
    wanted: Iterable[list[str | None]], groups: list[Branch], parameters: list[Parameter]
) -> list[tuple[Branch, list[Parameter]]] | None:
    """None unless these are just the stored parameters, and those of each group were saved with equal settings."""
    by_name, settings, found = {each.name: each for each in parameters}, list(map(optimizers.settings_hash, groups)), []
    for number, names in enumerate(wanted):
        members = [by_name.pop(name) for name in names if name in by_name]
        if len(members) < len(names) or len({settings[each.group] for each in members}) > 1:
            return None
        found.append((groups[members[0].group if members else min(number, len(groups) - 1)], members))
    return found if sum(len(members) for _, members in found) == len(parameters) else None


def _grouped_as_stored(groups: list[Branch], parameters: list[Parameter]) -> list[tuple[Branch, list[Parameter]]]:
    members = [[each for each in parameters if each.group == number] for number in range(len(groups))]
    return [pair for pair in zip(groups, members, strict=True) if pair[1]]
