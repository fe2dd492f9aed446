"""A rank's share of a checkpoint: the entries that are not other ranks' alone, with its own values where they differed.

A strict restore of its share on every rank is a strict restore over all ranks. What no rank has a place for stays in
the shares, and so is reported.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping

import numpy as np
from xxhash import xxh3_64_intdigest

from statekeep.distributed import optimizers, schedulers
from statekeep.distributed.cutting import Cutter, Others, arrays_outside_optimizers, claims_of
from statekeep.distributed.group import Group
from statekeep.distributed.own_values import OwnValues
from statekeep.errors import MismatchError, listing
from statekeep.native.steps import later_entries
from statekeep.snapshot import selection
from statekeep.snapshot import tree as trees
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.tree import Branch, Node, Snapshot, key_name, prefix_of


class Shares:
    def __init__(self, group: Group, stored: Snapshot, target: Callable[[], Node], *, loose_values_too: bool) -> None:
        """Every rank must call this. `target` gives this rank's as a tree. The flag is as for `OwnValues`."""
        self._group, self.stored, self._target = group, stored, target
        self._own_values = OwnValues(stored, group, loose_values_too=loose_values_too)
        self._claims = _claims_of_all(group, target) if group.size > 1 else frozenset()
        """Hashes of all that the ranks have a place for. It is empty if they all have the same."""
        self._lists_left_in_place: list[str] = []
        self._left_to_others: list[str] = []
        """The parameters of which this rank had its own values, and for which now only other ranks have a place."""
        self.has_moved = False
        """Whether the last share had other arrays than this rank saved. A new rank is compared with rank 0."""

    def of(self, select: Callable[[Snapshot], Snapshot]) -> Snapshot:
        """`select` gives the entries that are wanted of a snapshot, under the target's names."""
        rank, ranks = self._group.rank, self.stored.ranks
        own = self._own_values.applied(has_branch=lambda name: name in dict(trees.branches(self._target())))
        snapshot = select(selection.for_rank(own, rank))
        self._lists_left_in_place, self._left_to_others, self.has_moved = [], [], False
        were_alike = ranks is None or ranks.were_alike
        if type(snapshot.tree) is not Branch or (were_alike and not self._claims and not _may_regroup(snapshot.tree)):
            return snapshot
        not_held = self._names_after(select, self._not_held())
        is_same_size = (ranks.count if ranks else 1) == self._group.size
        others = Others(self._claims, not_held if is_same_size else (), is_same_size, self._own_values.arrays)
        cutter = Cutter(snapshot.tree, self._target(), others)
        saved = arrays_outside_optimizers(snapshot.tree).difference(not_held)
        self.has_moved = arrays_outside_optimizers(cutter.tree) != saved
        if self.has_moved:
            self._left_to_others = self._own_values.parameters_lost(snapshot.tree, cutter.tree)
        if self.has_moved or not is_same_size or were_alike:  # Otherwise they are this rank's own.
            self._lists_left_in_place = cutter.lists_left_in_place
        return dataclasses.replace(snapshot, tree=cutter.tree, excluded=snapshot.excluded + cutter.placeholders)

    def check(self, share: Snapshot, restored: Collection[str], sharded: Mapping[str, tuple[Box, ...]]) -> list[str]:
        """As `OwnValues.check`, for the last share."""
        warnings = self._own_values.check(share, restored, sharded, self._left_to_others)
        if rows := [(name, "") for name in self._lists_left_in_place]:
            warnings.append(
                f"has other optimizer groups than the target, and a scheduler has these lists:\n{listing(rows)}\n"
                "They are restored as they were saved. If one has an item for each group, keep those in the groups, "
                "as PyTorch keeps initial_lr, or leave it out with exclude."
            )
        return warnings

    def _not_held(self) -> set[str]:
        """Where a step shows other ranks' earlier weights, this rank had those entries among the later ones."""
        if (ranks := self.stored.ranks) is None:
            return set()
        names = set(ranks.not_held_by(self._group.rank if self._group.rank < ranks.count else 0))
        leaves = trees.leaves(self.stored.tree) if names and self.stored.step is not None else {}
        return names.difference(later_entries({name: leaf for name, leaf in leaves.items() if name not in names}))

    def _names_after(self, select: Callable[[Snapshot], Snapshot], names: Collection[str]) -> Collection[str]:
        with contextlib.suppress(MismatchError):  # None of them is under the root.
            only = dataclasses.replace(self.stored, tree=_only(self.stored.tree, None, names))
            return trees.leaves(select(selection.for_rank(only, self._group.rank)).tree) if names else ()
        return ()


def _may_regroup(tree: Branch) -> bool:
    """Whether it matters how the target's optimizers are grouped, though all ranks have and had the same names."""
    found = optimizers.find(tree).values()
    has_several_groups = any(len(optimizers.groups_of(each)) > 1 for each in found)
    return any(optimizers.JOINED in each.attrs for each in found) or (has_several_groups and schedulers.are_in(tree))


def _only(branch: Branch, name: str | None, names: Collection[str]) -> Branch:
    items = {}
    for key, node in branch.items.items():
        child = prefix_of(name) + key_name(key)
        if child in names:
            items[key] = node
        elif type(node) is Branch and (inner := _only(node, child, names)).items:
            items[key] = inner
    return Branch(branch.kind, items, branch.attrs)


def _claims_of_all(group: Group, target: Callable[[], Node]) -> frozenset[int]:
    """One rank speaks for all that have the same."""
    with group.together("match the checkpoint") as exchange:
        own, answers = np.unique(np.array(claims_of(target()), np.uint64)).tobytes(), None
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
