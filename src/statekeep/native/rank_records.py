"""Read what a folder's manifest says of how the ranks' states differed."""

import functools
from collections.abc import Callable
from typing import Any

from statekeep.native import tree_json
from statekeep.native.manifest import DifferingRecord, FolderManifest, PieceRecord
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.ranks import Differing, OwnCopy, Ranks
from statekeep.snapshot.tree import Snapshot


def read(
    contents: FolderManifest,
    snapshot: Snapshot,
    arrays: list[Array],
    array_from: Callable[[int, list[PieceRecord]], Array],
) -> Ranks:
    """`array_from` gives one of `arrays` with other pieces. Raises as a parser does if the record makes no sense."""
    ranks, tree = contents.ranks, snapshot.tree
    assert ranks is not None
    for layout, copies, holders in {(contents.layout_of[at.array], at.copies, at.holders) for at in ranks.differing}:
        boxes = {piece.box for piece in contents.layouts[layout]}
        is_sound = all(piece.box in boxes and piece.file < len(contents.files) for piece in ranks.copies[copies])
        if not is_sound or len(ranks.copies[copies]) != len(ranks.holders[holders]):
            raise ValueError("the ranks' own copies of an array do not fit its pieces")

    @functools.cache
    def held_by(rank: int, holders: int) -> list[int]:
        return [number for number, held in enumerate(ranks.holders[holders]) if rank in held]

    def own_copy(record: DifferingRecord, rank: int) -> OwnCopy | None:
        copies = ranks.copies[record.copies]
        if not (own := {copies[number].box: copies[number] for number in held_by(rank, record.holders)}):
            return None
        pieces = [own.get(piece.box, piece) for piece in contents.layouts[contents.layout_of[record.array]]]
        return OwnCopy(array_from(record.array, pieces), None if None in own else frozenset(filter(None, own)))

    def ranges_of(rank: int) -> list[tuple[int, int]] | None:
        return next((ranges for held, ranges in ranks.entries if rank in held), None)

    def order_of(rank: int) -> list[str]:
        if (ranges := ranges_of(rank) or []) == sorted(ranges):
            return []
        names = list(trees.shared_leaves(tree))
        return [name for start, stop in ranges for name in names[start:stop]]

    def not_held_by(rank: int) -> set[str]:
        if (ranges := ranges_of(rank)) is None:
            return set()
        names = list(trees.shared_leaves(tree))
        return set(names).difference(*(names[start:stop] for start, stop in ranges))

    values: dict[int, dict[str, Any]] = {}
    for held, encoded in ranks.values:
        own = {name: tree_json.decode(value, (), snapshot.source) for name, value in encoded.items()}
        values |= dict.fromkeys(held, own)
    differing = {
        arrays[at.array]: Differing(
            at.role, functools.partial(own_copy, at), functools.partial(array_from, at.array, ranks.copies[at.copies])
        )
        for at in ranks.differing
    }
    in_objects, were_alike = set(ranks.in_objects), not ranks.entries
    return Ranks(
        ranks.count, differing, lambda rank: values.get(rank, {}), in_objects, not_held_by, order_of, were_alike
    )
