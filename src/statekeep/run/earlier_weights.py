"""A step that shows the weights of a report, and holds the later ones under the run's key for a resume."""

import dataclasses
from typing import NamedTuple

import msgspec

from statekeep.distributed.group import Group
from statekeep.native.steps import LATER_KEY, RUN_KEY
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Snapshot


class EarlierWeights(NamedTuple):
    step: int
    epoch: int
    """The counters at the report, which the step is known by."""
    names: list[str]
    """Of the arrays that have changed since, on any rank."""
    copies: dict[str, Array] | None
    """Of those that have changed on this one. None if it made no copy, so that it can show none of them."""


class Changes(msgspec.Struct):
    """What a rank tells rank 0."""

    names: list[str] | None
    """None if it made no copy."""
    has_shards: bool


def agree_on_changes(group: Group, changes: Changes) -> list[str]:
    """The names. There are none if a shard has changed that not every rank has a copy of."""
    with group.together("find the weights of a metric") as exchange:
        answers = None
        if (found := exchange.gather(changes, Changes)) is not None:
            is_whole = all(each.names is not None for each in found) or not any(each.has_shards for each in found)
            names = sorted({name for each in found for name in each.names or ()}) if is_whole else []
            answers = [names] * group.size
        return exchange.scatter(answers, list[str])


def showing(snapshot: Snapshot, earlier: EarlierWeights) -> Snapshot:
    """`snapshot` has the run's key already."""
    leaves = trees.leaves(snapshot.tree)
    later = {name: leaves[name] for name in earlier.names if name in leaves}
    if (copies := earlier.copies) is None:
        tree = _without(snapshot.tree, set(later.values()))
    else:
        shown = {a: copies.get(name) or Array(a.dtype, a.shape, a.pieces, a.kind) for name, a in later.items()}
        tree = trees.map_arrays(snapshot.tree, lambda array: shown.get(array, array))
    tree.items[RUN_KEY].items[LATER_KEY] = Branch("dict", later)
    return dataclasses.replace(snapshot, tree=tree)


def _without(branch: Branch, arrays: set[Array]) -> Branch:
    kept = ((key, node) for key, node in branch.items.items() if type(node) is not Array or node not in arrays)
    items = {key: _without(node, arrays) if type(node) is Branch else node for key, node in kept}
    return Branch(branch.kind, items, branch.attrs)


def as_at_the_save_point(stored: Snapshot) -> Snapshot:
    """Any step, with the arrays that a resume goes on from."""
    if (record := stored.tree.items.get(RUN_KEY)) is None or (later := record.items.get(LATER_KEY)) is None:
        return stored
    leaves = trees.leaves(stored.tree)
    replacements = {leaves[name]: array for name, array in later.items.items() if name in leaves}
    return dataclasses.replace(stored, tree=trees.map_arrays(stored.tree, lambda array: replacements.get(array, array)))
