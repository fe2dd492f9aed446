"""Give each rank its own values where the ranks' differed, or say that it gets another's."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence

from statekeep.distributed.group import Group
from statekeep.errors import MismatchError, name_listing, warn
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.ranks import OwnCopy, Role
from statekeep.snapshot.tree import SEQUENCES, Branch, Node, Snapshot, key_name, prefix_of

_WAYS_OUT = (
    "Restore on the ranks and the layout that saved it, or leave these out with exclude. To move between layouts, save "
    "each under a name of its own, or as a DTensor or a statekeep.Shard. statekeep.convert writes a file with rank 0's."
)


class OwnValues:
    def __init__(self, stored: Snapshot, group: Group, *, loose_values_too: bool) -> None:
        """Without the flag, plain values that are in no stateful object come from rank 0, as `restore` promises."""
        self._stored, ranks = stored, stored.ranks
        self._is_same_size = ranks is not None and ranks.count == group.size
        self._copies: dict[Array, OwnCopy] = {}
        self._values: Mapping[str, object] = {}
        self._order: Sequence[str] = ()
        if ranks is not None and self._is_same_size:
            found = ((array, each.of_rank(group.rank)) for array, each in ranks.differing.items())
            self._copies = {array: copy for array, copy in found if copy is not None}
            self._order, values = ranks.order_of(group.rank), ranks.values_of(group.rank).items()
            self._values = {name: value for name, value in values if loose_values_too or name in ranks.in_objects}

    @property
    def arrays(self) -> set[Array]:
        """This rank's own copies."""
        return {copy.array for copy in self._copies.values()}

    def applied(self, *, only_whole: bool = False, has_branch: Callable[[str], bool] = lambda _: False) -> Snapshot:
        """`has_branch` asks the target. A rank that had None in the place of a stage may have been given that stage."""
        values = {name: value for name, value in self._values.items() if value is not None or not has_branch(name)}
        copies = {array: copy.array for array, copy in self._copies.items() if copy.boxes is None or not only_whole}
        tree = trees.replaced(_in_order(self._stored.tree, self._order), values)
        tree = trees.map_arrays(tree, lambda array: copies.get(array, array)) if copies else tree
        return dataclasses.replace(self._stored, tree=tree)

    def parameters_lost(self, tree: Node, share: Node) -> list[str]:
        """The names of this rank's own parameters that the tree has, and its share of the tree lacks."""
        differing = self._stored.ranks.differing if self._stored.ranks else {}
        own = {copy.array for array, copy in self._copies.items() if differing[array].role is Role.PARAMETER}
        lost = own.difference(trees.arrays(share))
        return [name for array, name in trees.arrays(tree).items() if array in lost]

    def check(
        self,
        snapshot: Snapshot,
        restored: Collection[str],
        sharded: Mapping[str, tuple[Box, ...]],
        lost: Collection[str] = (),
    ) -> list[str]:
        """Raise if a rank would train on another's values, or its own are `lost`.

        Returns any warning, which follows the checkpoint's name.
        `sharded` has the boxes that the target holds of those arrays that it does not hold whole.
        """
        if (ranks := self._stored.ranks) is None or not (ranks.differing or ranks.in_objects):
            return []
        leaves, boxes_of = trees.leaves(snapshot.tree), {copy.array: copy.boxes for copy in self._copies.values()}
        refused, borrowed = list(lost), []
        for name in restored:
            leaf, boxes = leaves.get(name), frozenset(sharded[name]) if name in sharded else None
            if type(leaf) is not Array:
                if not self._is_same_size and snapshot.origin.earlier_name(name) in ranks.in_objects:
                    borrowed.append(name)
            elif leaf in boxes_of and boxes_of[leaf] != boxes:
                refused.append(name)
            elif leaf in ranks.differing and boxes != frozenset():
                role = ranks.differing[leaf].role
                if role in (Role.PARAMETER, Role.SLOT):
                    refused.append(name)
                elif role is not Role.BUFFER:
                    borrowed.append(name)
        if refused:
            raise MismatchError(
                f"{snapshot.source} was saved by {ranks.count} ranks that had different values for these, and the "
                f"target is laid out otherwise:\n{name_listing(refused)}\n{_WAYS_OUT}"
            )
        return [_of_rank_0(ranks.count, borrowed)] if borrowed else []


def _in_order(tree: Node, names: Sequence[str]) -> Node:
    """With the keys of its mappings in the order of these entries. Keys with none of them come last."""
    places: dict[str, int] = {}
    for place, name in enumerate(names):
        for end in (*(at for at, char in enumerate(name) if char == "/"), len(name)):
            places.setdefault(name[:end], place)
    return _sorted(tree, None, places) if names else tree


def _sorted(node: Node, name: str | None, places: Mapping[str, int]) -> Node:
    if type(node) is not Branch or node.kind == "ranks":
        return node
    children = {key: prefix_of(name) + key_name(key) for key in node.items}
    keys = children if node.kind in SEQUENCES else sorted(children, key=lambda key: places.get(children[key], math.inf))
    return Branch(node.kind, {key: _sorted(node.items[key], children[key], places) for key in keys}, node.attrs)


def warn_of_rank_0s_values(snapshot: Snapshot) -> None:
    """For a reader that takes the tree as it is."""
    if (ranks := snapshot.ranks) is not None and ranks.differing:
        found = ((ranks.differing.get(array), name) for array, name in trees.arrays(snapshot.tree).items())
        if names := [name for differing, name in found if differing and differing.role is not Role.BUFFER]:
            warn(f"{snapshot.source} {_of_rank_0(ranks.count, names)}")


def _of_rank_0(count: int, names: list[str]) -> str:
    return (
        f"was saved by {count} ranks that had different values for these. What you get is that of rank 0, or of the "
        f"lowest rank that had the entry:\n{name_listing(names)}\nOn {count} ranks, with a group, each gets its own."
    )
