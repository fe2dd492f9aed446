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
    copies: dict[str, Array]
    """Of those that have changed on this one."""
    holders: list[int]
    """The ranks that made a copy."""


class Changes(msgspec.Struct):
    """What a rank tells rank 0."""

    names: list[str] | None
    """None if it made no copy."""
    has_shards: bool


def agree_on_changes(group: Group, changes: Changes) -> tuple[list[str], list[int]]:
    """The names and the holders. There are no names if a shard has changed that not every rank has a copy of."""
    with group.together("find the weights of a metric") as exchange:
        answers = None
        if (found := exchange.gather(changes, Changes)) is not None:
            holders = [rank for rank, each in enumerate(found) if each.names is not None]
            is_whole = len(holders) == group.size or not any(each.has_shards for each in found)
            names = sorted({name for each in found for name in each.names or ()}) if is_whole else []
            answers = [(names, holders)] * group.size
        return exchange.scatter(answers, tuple[list[str], list[int]])


def showing(snapshot: Snapshot, earlier: EarlierWeights) -> Snapshot:
    """`snapshot` has the run's key already."""
    leaves = trees.leaves(snapshot.tree)
    later = {name: leaves[name] for name in earlier.names if name in leaves}
    shown = {
        array: earlier.copies.get(name) or Array(array.dtype, array.shape, array.pieces, array.kind)
        for name, array in later.items()
    }
    tree = trees.map_arrays(snapshot.tree, lambda array: shown.get(array, array))
    tree.items[RUN_KEY].items[LATER_KEY] = Branch("dict", later)
    return dataclasses.replace(snapshot, tree=tree)


def as_at_the_save_point(stored: Snapshot) -> Snapshot:
    """Any step, with the arrays that a resume goes on from."""
    if (later := stored.tree.items[RUN_KEY].items.get(LATER_KEY)) is None:
        return stored
    leaves = trees.leaves(stored.tree)
    replacements = {leaves[name]: array for name, array in later.items.items()}
    return dataclasses.replace(stored, tree=trees.map_arrays(stored.tree, lambda array: replacements.get(array, array)))
