"""Join the ranks' reports into the manifest. Rank 0 does this."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from statekeep.distributed import optimizers, schedulers
from statekeep.distributed.assignment import Assignment
from statekeep.distributed.holdings import Holdings
from statekeep.distributed.messages import NOT_WRITTEN, Report
from statekeep.distributed.part import encoded_value
from statekeep.native import manifest
from statekeep.native.manifest import BaseRecord, FolderManifest, PieceRecord, RanksRecord, StepRecord
from statekeep.snapshot import tree as trees
from statekeep.snapshot.ranks import Role
from statekeep.snapshot.selection import subtree
from statekeep.snapshot.tree import Branch, Node


@dataclasses.dataclass(frozen=True)
class Plan:
    holdings: Holdings
    assignment: Assignment
    optimizers: Mapping[str, optimizers.Joined]
    ranks_by_values: list[list[int]]
    """Those with the same plain values, if there are several such. The first of each sends them."""

    def manifest(
        self, reports: Sequence[Report], save: str, step: StepRecord | None, base: BaseRecord | None
    ) -> FolderManifest:
        union = self.holdings.union
        first_files = np.cumsum([0, *(len(report.files) for report in reports[:-1])])
        cells = np.frombuffer(b"".join(report.file_of_shared for report in reports), np.int16)
        layouts, layout_of, ranks = self.assignment.layouts(cells, first_files)
        for report, first_file in zip(reports, first_files.tolist(), strict=True):
            layout_of += _add_per_rank_layouts(report, first_file, layouts)
        snapshot = dataclasses.replace(union.snapshot, tree=self._tree(reports))
        fields, _ = manifest.describe(snapshot, union.contents.shared)
        fields["arrays"] += [array for report in reports for array in report.per_rank_arrays]
        do_replicas_differ = any(record.role is not Role.BUFFER for record in ranks.differing)
        fields |= manifest.version_for(
            [manifest.DIFFERING_REPLICAS] * do_replicas_differ + [manifest.PATCH] * bool(base)
        )
        self._note_values(reports, ranks)
        self._note_entries(ranks)
        return FolderManifest(
            **fields,
            base=base,
            save=save,
            files=[file for report in reports for file in report.files],
            layouts=layouts,
            layout_of=layout_of,
            ranks=ranks if len(reports) > 1 else None,
            run=step,
        )

    def _tree(self, reports: Sequence[Report]) -> Node:
        """Its shared leaves are the union's, in the same order."""
        union = self.holdings.union
        nodes = {name: Branch("ranks", {}, branch.attrs) for name, branch in union.contents.per_rank.items()}
        for rank, report in enumerate(reports):
            for name, child in report.per_rank_trees.items():
                nodes[name].items[rank] = msgspec.Raw(child)
        tree = trees.replaced(union.snapshot.tree, nodes)
        joined = {name: each.filled_in(subtree(tree, name)) for name, each in self.optimizers.items()}
        return trees.replaced(tree, joined | schedulers.filled_in(tree) if joined else {})

    def _note_values(self, reports: Sequence[Report], record: RanksRecord) -> None:
        union, in_objects = self.holdings.union, set()
        if not self.ranks_by_values:
            return
        in_union = {name: encoded_value(value) for name, value in union.contents.values.items()}
        has_arrays = functools.cache(lambda name: bool(trees.arrays(subtree(union.snapshot.tree, name))))
        record.values = []
        for ranks in self.ranks_by_values:
            report, own = reports[ranks[0]], {}
            names = union.outlines[self.holdings.outline_of[ranks[0]]].contents.values
            for name, value, is_in_object in zip(names, report.values, report.in_objects, strict=True):
                is_filled_by_others = type(names[name]) is Branch and name not in in_union
                if in_union.get(name) != value and not is_filled_by_others:
                    own[name] = msgspec.Raw(value)
                    if is_in_object or (name not in in_union and has_arrays(name)):
                        in_objects.add(name)
            if own:
                record.values.append((ranks, own))
        record.in_objects = sorted(in_objects)

    def _note_entries(self, record: RanksRecord) -> None:
        if len(outlines := self.holdings.union.outlines) == 1:
            return
        places = {name: place for place, name in enumerate(self.holdings.union.contents.leaves)}
        record.entries = []
        for outline in outlines:
            held = np.array([places[name] for name in outline.contents.leaves if name in places], np.int64)
            starts, stops = held[np.diff(held, prepend=-2) != 1], held[np.diff(held, append=-2) != 1] + 1
            record.entries.append((outline.ranks, list(zip(starts.tolist(), stops.tolist(), strict=True))))


def _add_per_rank_layouts(report: Report, first_file: int, layouts: list[list[PieceRecord]]) -> list[int]:
    """Returns each array's. It is whole in one file, so those in the same file share one."""
    numbers = {file: len(layouts) + at for at, file in enumerate(dict.fromkeys(report.file_of_per_rank))}
    layouts += [[] if file == NOT_WRITTEN else [PieceRecord(first_file + file)] for file in numbers]
    return [numbers[file] for file in report.file_of_per_rank]
