"""Save a folder checkpoint from any number of ranks, with one commit for all.

Each rank speaks to rank 0 twice: to say what it holds and learn what to write, and to say what it wrote.
"""

import contextlib
import time
from collections.abc import Callable, Collection
from typing import Any

import msgspec
import xxhash

from statekeep.distributed import assignment
from statekeep.distributed.assignment import NOT_WRITTEN, Assignment
from statekeep.distributed.group import WRITES, GaveUp, Group
from statekeep.errors import CheckpointError, MismatchError, UnsupportedValueError, printable
from statekeep.formats.base import Destination
from statekeep.formats.native import commit, manifest, shards
from statekeep.formats.native import folder as folders
from statekeep.formats.native.manifest import Contents, FileRecord, FolderManifest, PieceRecord, StepRecord
from statekeep.formats.pieces import OffsetPiece
from statekeep.state import dtypes
from statekeep.state import tree as trees
from statekeep.state.arrays import Array, LivePiece
from statekeep.state.tree import Branch, Node, Snapshot
from statekeep.storage import Path, as_path


class Part:
    """One rank's view of a state: what all ranks have by the same name, and what is its own."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.names = trees.arrays(snapshot.tree)
        self.own = {name or "": b for name, b in trees.branches(snapshot.tree) if b.kind == "ranks"}
        private = {array for branch in self.own.values() for array in trees.arrays(branch)}
        self.shared = sorted((array for array in self.names if array not in private), key=self.names.__getitem__)
        self.private = [array for array in self.names if array in private]
        for array in self.private:
            if array.shard is not None:
                raise UnsupportedValueError(f"{printable(self.names[array])} is sharded, so it needs no PerRank.")

    def offer(self) -> Any:
        outline = [(self.names[a], dtypes.name_of(a.dtype), a.shape) for a in self.shared], sorted(self.own)
        return xxhash.xxh3_128_hexdigest(ascii(outline).encode()), assignment.holdings(self.shared)

    def share(self, chosen: bytes) -> Snapshot:
        """The pieces that this rank writes, each as an array of its own."""
        mine = {array for array, writes in zip(self.shared, chosen, strict=True) if writes}
        mine.update(array for array in self.private if array.nbytes)
        return Snapshot(Branch("dict", {name: own_piece(array) for array, name in self.names.items() if array in mine}))

    def report(self, written: list[shards.Written]) -> Any:
        file_of = {name: number for number, (_, entries) in enumerate(written) for name in entries}
        own, names = manifest.describe(Snapshot(Branch("list", dict(enumerate(map(self.own.get, sorted(self.own)))))))
        return (
            [(record.name, record.checksum) for record, _ in written],
            [file_of.get(self.names[array], NOT_WRITTEN) for array in self.shared],
            msgspec.json.encode(Contents(**own)),
            [file_of.get(self.names[array], NOT_WRITTEN) for array in names],
        )


def own_piece(array: Array) -> Array:
    """What this process holds of an array, as an array of its own."""
    if array.shard is None:
        return array
    piece = array.pieces[0]
    if isinstance(piece, LivePiece) and piece.memory is not None:
        return Array.of(piece.view(), array.kind)  # The caller keeps `array`, the memory's owner, alive.
    return Array(array.dtype, array.shard.shape, (OffsetPiece(piece, 0),), array.kind)


class Leader:
    """Rank 0's side: it assigns the pieces, and later joins the ranks' reports into the manifest."""

    def __init__(self, part: Part, offers: list[Any], writers: Collection[int] | None) -> None:
        for rank, (outline, _) in enumerate(offers):
            if outline != offers[0][0]:
                raise MismatchError(
                    f"The arrays of rank {rank} differ from rank 0's in name, shape or dtype. "
                    "Wrap what differs between processes in statekeep.PerRank."
                )
        self._part = part
        names = [part.names[array] for array in part.shared]
        self.assignment = Assignment(part.shared, names, [held for _, held in offers], writers)

    def manifest(self, reports: list[Any], save: str, run: StepRecord | None) -> FolderManifest:
        files: list[FileRecord] = []
        columns = []
        private: dict[Array, int] = {}
        merged: dict[str, dict[Any, Node]] = {name: {} for name in sorted(self._part.own)}
        for records, shared_files, own, own_files in reports:
            numbers = [*range(len(files), len(files) + len(records)), NOT_WRITTEN]
            files += [FileRecord(*record) for record in records]
            columns.append([numbers[file] for file in shared_files])
            tree = manifest.to_snapshot(msgspec.json.decode(own, type=Contents), "", lambda *_: ()).tree
            private.update(zip(trees.arrays(tree), (numbers[file] for file in own_files), strict=True))
            for items, branch in zip(merged.values(), tree.items.values(), strict=True):
                items.update(branch.items)

        layouts, numbers = self.assignment.layouts(columns)
        layout_of = dict(zip(self._part.shared, numbers, strict=True))
        whole = {file: len(layouts) + i for i, file in enumerate(dict.fromkeys(private.values()))}
        layouts += [[] if file == NOT_WRITTEN else [PieceRecord(file)] for file in whole]
        layout_of.update({array: whole[file] for array, file in private.items()})
        for name, branch in self._part.own.items():
            branch.items = merged[name]
        fields, names = manifest.describe(self._part.snapshot)
        numbers = [layout_of[array] for array in names]
        return FolderManifest(**fields, save=save, files=files, layouts=layouts, layout_of=numbers, run=run)


class FolderSave:
    """`plan` runs in the caller's thread; `write`, which must follow it, may run in another."""

    def __init__(
        self,
        group: Group,
        dest: Destination,
        writers: Collection[int] | None = None,
        run: StepRecord | None = None,
        previous: Path | None = None,
    ) -> None:
        self._group, self._dest, self._writers, self._run, self._previous = (
            group,
            dest,
            writers,
            run,
            previous,
        )
        self._folder = as_path(dest.place, "A folder checkpoint")
        self._change = commit.Change(self._folder)
        self._purpose = f"save {self._folder.name}"

    def plan(self, capture: Callable[[], Snapshot]) -> Snapshot:
        """Returns the arrays that this rank must write."""

        def offer() -> Any:
            self._part = Part(capture())
            return self._part.offer()

        def decide(offers: list[Any]) -> list[Any]:
            self._leader = Leader(self._part, offers, self._writers)
            branches = shards.branch_files(self._part.snapshot, self._part.names)
            self._change.begin(overwrite=self._dest.overwrite)
            facts = self._change.save, branches, self._run and self._run.step
            return [(facts, bytes(chosen)) for chosen in self._leader.assignment.chosen]

        with contextlib.ExitStack() as on_error:
            on_error.enter_context(self._change)
            facts, chosen = self._group.exchange(self._purpose, offer, decide, WRITES)
            on_error.pop_all()
        self._save, self._branches, self._step = facts
        self.nbytes = sum(array.nbytes for array in self._part.names)
        return self._part.share(chosen)

    def detach(self) -> None:
        """Let go of the live memory, once `plan`'s arrays have been copied."""
        for array in self._part.names:
            array.pieces = ()
        self.detached_at = time.perf_counter()

    def fail(self, error: BaseException) -> None:
        """In place of `write`: tell the other ranks, and clean up."""

        def share() -> Snapshot:
            raise error

        with contextlib.suppress(Exception):
            self.write(share)

    def write(self, share: Callable[[], Snapshot]) -> None:
        writer = shards.ShardWriter(self._dest, self._save, None if self._group.is_local else self._group.rank)

        def offer() -> Any:
            return self._part.report(writer.write(share().tree.items, self._branches, self._previous, self._step))

        def decide(reports: list[Any]) -> list[None]:
            contents = self._leader.manifest(reports, self._save, self._run)
            data, files = folders.encode(contents, self._folder), [record.name for record in contents.files]
            self._change.commit(data, files, overwrite=self._dest.overwrite, read_only=self._dest.read_only)
            return [None] * len(reports)

        with self._change:
            try:
                self._group.exchange(self._purpose, offer, decide, WRITES)
            except GaveUp:
                writer.discard()  # Rank 0 may have cleared the folder before a late rank wrote to it.
                raise
            except CheckpointError:
                if self._group.is_broken and self._group.rank:
                    commit.leave_marker(self._folder, self._save)
                raise
