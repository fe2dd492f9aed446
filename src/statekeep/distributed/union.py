"""Join the outlines of ranks that hold different names into one tree. Rank 0 does this."""

import dataclasses
from collections.abc import Sequence

import msgspec
import numpy as np

from statekeep.distributed import messages
from statekeep.distributed.part import Contents, is_per_rank
from statekeep.errors import MismatchError, printable
from statekeep.native import manifest
from statekeep.native.manifest import Manifest
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.dtypes import NDArray
from statekeep.snapshot.tree import Branch, Node, Snapshot, key_name, prefix_of

_ABSENT: Node = object()


@dataclasses.dataclass
class Outline:
    """What some ranks hold alike."""

    ranks: list[int]
    snapshot: Snapshot
    on_device: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.contents = Contents(self.snapshot.tree)

    @classmethod
    def decode(cls, ranks: list[int], message: messages.Outline) -> "Outline":
        contents = msgspec.json.decode(message.manifest, type=Manifest)
        return cls(ranks, manifest.to_snapshot(contents, "", lambda *_: ()), message.on_device)


def names_to_untie(outlines: Sequence[Outline]) -> list[str]:
    """Files hold a tied array under its first name, so a tie stays only if all who have its names agree on that."""
    first_names: dict[str, str] = {}
    for contents in (outline.contents for outline in outlines):
        arrays = ((name, leaf) for name, leaf in contents.leaves.items() if type(leaf) is Array)
        first_names |= {name: contents.shared[leaf] for name, leaf in arrays if contents.shared[leaf] != name}
    return sorted(
        {
            each
            for contents in (outline.contents for outline in outlines)
            for name, first in first_names.items()
            if (type(leaf := contents.leaves.get(name)) is Array and contents.shared[leaf] != first)
            or (name not in contents.leaves and first in contents.leaves)
            for each in (name, first)
        }
    )


class Union:
    """Each entry is as the lowest rank has it, except that an array or a branch goes before a plain value."""

    def __init__(self, outlines: Sequence[Outline]) -> None:
        """This uses up the outlines' trees. Their `contents` stay as they are."""
        self.outlines = outlines
        tree, self.contents = outlines[0].snapshot.tree, outlines[0].contents
        if len(outlines) > 1:
            for outline in outlines[1:]:
                tree = _join(tree, outline.snapshot.tree, None, outline.ranks[0])
            self.contents = Contents(tree)
        excluded = {name: None for outline in outlines for name in outline.snapshot.excluded}
        self.snapshot = dataclasses.replace(outlines[0].snapshot, tree=tree, excluded=list(excluded))
        self.arrays, self.names = list(self.contents.shared), list(self.contents.shared.values())
        numbers = {name: number for number, name in enumerate(self.names)}
        self.numbers: list[NDArray] = [
            np.array([numbers[name] for name in outline.contents.shared.values()], np.int64) for outline in outlines
        ]
        """For each outline, its arrays' places in `arrays`."""


def _join(known: Node, other: Node, name: str | None, rank: int) -> Node:
    """`known` is changed in place."""
    if type(other) not in (Array, Branch):
        return known
    if type(known) not in (Array, Branch):
        return other
    if type(known) is Array or type(other) is Array or is_per_rank(known) != is_per_rank(other):
        if type(known) is not type(other) or _form(known) != _form(other):
            raise MismatchError(
                f"The arrays of rank {rank} differ from a lower rank's: {printable(name or 'the state')} is "
                f"{_form(other)} there, and {_form(known)} on that one. Give them different names, mark them as parts "
                "of one array with statekeep.Shard, or wrap them in statekeep.PerRank."
            )
        return known
    prefix, items = prefix_of(name), known.items
    for key, node in other.items.items():
        if (there := items.get(key, _ABSENT)) is _ABSENT:
            items[key] = node
        elif (
            type(node) is not Array
            or type(there) is not Array
            or (node.shape, node.dtype) != (there.shape, there.dtype)
        ):
            items[key] = _join(there, node, prefix + key_name(key), rank)
    if other.attrs and other.attrs != known.attrs:
        tables = {key: value | known.attrs.get(key, {}) for key, value in other.attrs.items() if type(value) is dict}
        known.attrs = {**other.attrs, **known.attrs, **tables}
    return known


def _form(node: Node) -> str:
    if type(node) is Array:
        return f"{dtypes.name_of(node.dtype)} {list(node.shape)}"
    return "per-rank state" if is_per_rank(node) else "a container"
