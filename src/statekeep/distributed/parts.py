"""Each rank's part of a joint save, and how rank 0 joins the parts. Nothing here sends a message or touches a file."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import msgspec
import xxhash

from statekeep.distributed.assignment import Assignment
from statekeep.distributed.messages import NOT_WRITTEN, Offer, Order, Report
from statekeep.errors import MismatchError, UnsupportedValueError, printable
from statekeep.native import folder_writer, manifest
from statekeep.native.folder_writer import WrittenFile
from statekeep.native.manifest import FileRecord, FolderManifest, Manifest, PieceRecord, StepRecord
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.tree import Branch, Node, Snapshot, key_name, prefix_of


class Part:
    """What one rank holds of a state. Its arrays have no pieces, so it keeps none of the program's memory alive."""

    def __init__(self, snapshot: Snapshot, names: Mapping[Array, str]) -> None:
        """`names` has the snapshot's distinct arrays."""
        outlines = {array: Array(array.dtype, array.shape, (), array.kind) for array in names}
        self.outline = dataclasses.replace(snapshot, tree=trees.map_arrays(snapshot.tree, outlines.__getitem__))
        self.names = {outlines[array]: name for array, name in names.items()}
        found = {name or "": branch for name, branch in trees.branches(self.outline.tree) if branch.kind == "ranks"}
        self.per_rank_branches = dict(sorted(found.items()))
        self._per_rank = {array for branch in found.values() for array in trees.arrays(branch)}
        self.shared = sorted((array for array in self.names if array not in self._per_rank), key=self.names.__getitem__)
        self._shards = {outlines[array]: box for array in names if (box := array.shard) is not None}
        for array in self._shards:
            if array in self._per_rank:
                raise UnsupportedValueError(f"{printable(self.names[array])} is sharded, so it needs no PerRank.")

    def offer(self) -> Offer:
        arrays = [(self.names[array], dtypes.name_of(array.dtype), array.shape) for array in self.shared]
        outline_hash = xxhash.xxh3_128_hexdigest(ascii((arrays, list(self.per_rank_branches))).encode())
        boxes: dict[Box | None, int] = {}
        box_of = [boxes.setdefault(self._shards.get(array), len(boxes)) for array in self.shared]
        return Offer(outline_hash, list(boxes), box_of)

    def names_to_write(self, order: Order) -> set[str]:
        assigned = (array for array, writes in zip(self.shared, order.writes, strict=True) if writes)
        return {self.names[array] for array in (*assigned, *self._per_rank) if array.nbytes}

    def report(self, written: list[WrittenFile], with_nan: list[str], *, may_have_diverged: bool = False) -> Report:
        file_of = {name: number for number, file in enumerate(written) for name in file.names}
        fields, per_rank = manifest.describe(Snapshot(Branch("list", dict(enumerate(self.per_rank_branches.values())))))
        return Report(
            files=[file.record for file in written],
            file_of_shared=[file_of.get(self.names[array], NOT_WRITTEN) for array in self.shared],
            per_rank_manifest=msgspec.json.encode(Manifest(**fields)),
            file_of_per_rank=[file_of.get(self.names[array], NOT_WRITTEN) for array in per_rank],
            with_nan=with_nan,
            may_have_diverged=may_have_diverged,
        )


class Leader:
    """Rank 0's side: it assigns the pieces, and later joins the ranks' reports into the manifest."""

    def __init__(self, part: Part, offers: Sequence[Offer], writers: Collection[int] | None) -> None:
        for rank, offer in enumerate(offers):
            if offer.outline_hash != offers[0].outline_hash:
                raise MismatchError(
                    f"The arrays of rank {rank} differ from rank 0's in name, shape or dtype. "
                    "Wrap what differs between processes in statekeep.PerRank."
                )
        self._part = part
        self._assignment = Assignment(part.shared, [part.names[array] for array in part.shared], offers, writers)

    def orders(self, save: str) -> list[Order]:
        branches = folder_writer.large_branches(self._part.outline, self._part.names)
        return [Order(save, branches, bytes(writes)) for writes in self._assignment.writes]

    def manifest(self, reports: Sequence[Report], save: str, step: StepRecord | None) -> FolderManifest:
        files: list[FileRecord] = []
        shared_files_by_rank = []
        file_of_per_rank: dict[Array, int] = {}
        joined = {name: Branch("ranks", {}, branch.attrs) for name, branch in self._part.per_rank_branches.items()}
        for report in reports:
            # The last item makes NOT_WRITTEN, which is -1, stand for itself.
            number_of = [*range(len(files), len(files) + len(report.files)), NOT_WRITTEN]
            files += report.files
            shared_files_by_rank.append([number_of[file] for file in report.file_of_shared])
            contents = msgspec.json.decode(report.per_rank_manifest, type=Manifest)
            tree = manifest.to_snapshot(contents, "", lambda *_: ()).tree
            numbers = (number_of[file] for file in report.file_of_per_rank)
            file_of_per_rank.update(zip(trees.arrays(tree), numbers, strict=True))
            for branch, from_rank in zip(joined.values(), tree.items.values(), strict=True):
                branch.items.update(from_rank.items)

        layouts, layout_numbers = self._assignment.layouts(shared_files_by_rank)
        layout_of = dict(zip(self._part.shared, layout_numbers, strict=True))
        # A per-rank array is whole in one file, so those in the same file share a layout.
        layout_of_file = {file: len(layouts) + i for i, file in enumerate(dict.fromkeys(file_of_per_rank.values()))}
        layouts += [[] if file == NOT_WRITTEN else [PieceRecord(file)] for file in layout_of_file]
        layout_of.update({array: layout_of_file[file] for array, file in file_of_per_rank.items()})

        outline = self._part.outline
        fields, names = manifest.describe(dataclasses.replace(outline, tree=_with_branches(outline.tree, None, joined)))
        return FolderManifest(
            **fields, save=save, files=files, layouts=layouts, layout_of=[layout_of[array] for array in names], run=step
        )


def _with_branches(node: Node, name: str | None, per_rank: Mapping[str, Branch]) -> Node:
    """The tree with each per-rank branch replaced by the one of its name."""
    if type(node) is not Branch or not per_rank:
        return node
    if node.kind == "ranks":
        return per_rank[name or ""]
    prefix = prefix_of(name)
    items = {
        key: _with_branches(child, prefix + key_name(key), per_rank) if type(child) is Branch else child
        for key, child in node.items.items()
    }
    return Branch(node.kind, items, node.attrs)
