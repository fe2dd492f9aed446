"""Who writes which piece, and the layouts that result. Rank 0 does this."""

import heapq
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from statekeep.distributed.holdings import Holdings
from statekeep.distributed.replicas import Alike
from statekeep.native.manifest import DifferingRecord, PieceRecord, RanksRecord
from statekeep.snapshot.dtypes import NDArray


class _Writers(NamedTuple):
    alike: Alike
    members: NDArray
    """Those that have any bytes, as places in `alike.members`."""
    turn_of: NDArray
    """For each of them, its row in the next two."""
    ranks: NDArray
    parts: NDArray
    """For each turn and each copy, the holder that writes it."""


class Layouts(NamedTuple):
    layouts: list[list[PieceRecord]]
    layout_of: list[int]
    """For each of the union's arrays."""
    ranks: RanksRecord
    """It numbers the arrays as the union does."""


class Assignment:
    """The holders of a piece take turns, array by array. The largest goes first, to the least loaded."""

    def __init__(self, holdings: Holdings, alike: Sequence[Alike], writers: Collection[int] | None) -> None:
        self._holdings, self._allowed = holdings, writers
        self._nbytes = np.array([array.nbytes for array in holdings.union.arrays], np.int64)
        self._loads = np.zeros(len(holdings.outline_of))
        by_choice = sorted(alike, key=lambda each: max((len(copy.holders) for copy in each.copies), default=0))
        self._writers = [self._assign(each) for each in by_choice if self._sizes(each).any()]

    def _sizes(self, alike: Alike) -> NDArray:
        return self._nbytes[alike.of_set.arrays[alike.members]]

    def _assign(self, alike: Alike) -> _Writers:
        allowed, sizes = self._allowed, self._sizes(alike)
        choices = [
            copy.holders if allowed is None else [each for each in copy.holders if each.rank in allowed] or copy.holders
            for copy in alike.copies
        ]
        total = math.prod(self._holdings.union.arrays[alike.of_set.arrays[alike.members[0]]].shape)
        shares = np.array([copy.box.size / total if copy.box else 1.0 for copy in alike.copies])
        counts, members = np.array(list(map(len, choices))), np.flatnonzero(sizes)
        widest = int(counts.argmax())
        turn_of = self._take_turns([holder.rank for holder in choices[widest]], sizes[members] * shares[widest])
        turns, turn_of = np.unique(turn_of, return_inverse=True)
        every = np.array([holder for holders in choices for holder in holders])
        chosen = every[np.cumsum(counts) - counts + turns[:, None] % counts]
        np.add.at(self._loads, chosen[..., 0], np.bincount(turn_of, sizes[members])[:, None] * shares)
        return _Writers(alike, members, turn_of, chosen[..., 0], chosen[..., 1])

    def _take_turns(self, ranks: list[int], sizes: NDArray) -> NDArray:
        turn_of = np.zeros(len(sizes), np.int64)
        if len(ranks) > 1:
            waiting = sorted(zip(self._loads[ranks].tolist(), range(len(ranks)), strict=True))
            for member in np.argsort(-sizes, kind="stable").tolist():
                load, turn = waiting[0]
                turn_of[member] = turn
                heapq.heapreplace(waiting, (load + float(sizes[member]), turn))
        return turn_of

    def _cells(self) -> Iterator[tuple[_Writers, NDArray]]:
        """With a row for each member, and a column for each copy."""
        for writers in self._writers:
            alike, rows = writers.alike, writers.turn_of if len(writers.ranks) > 1 else slice(None)
            members = alike.members[writers.members]
            yield writers, self._holdings.cells(alike.of_set, members, writers.ranks[rows], writers.parts[rows])

    def writes(self) -> list[bytes]:
        """For each rank, `Order.writes`."""
        offsets = self._holdings.offsets.tolist()
        flags = np.zeros(offsets[-1], np.uint8)
        for _, cells in self._cells():
            flags[cells] = 1
        return [flags[start:stop].tobytes() for start, stop in itertools.pairwise(offsets)]

    def layouts(self, files: NDArray, first_files: NDArray) -> Layouts:
        """`files` has each cell's file among its rank's, and `first_files` the number of each rank's first."""
        layout_of = np.zeros(len(self._nbytes), np.int64)
        layouts: dict[tuple[PieceRecord, ...], int] = {(): 0}
        record = RanksRecord(len(first_files), [], [], [])
        for writers, cells in self._cells():
            alike, by_files = writers.alike, dict[bytes, list[int]]()
            rows = (files[cells] + first_files[writers.ranks][writers.turn_of]).astype(np.int32)
            for member, row in zip(writers.members.tolist(), rows, strict=True):
                by_files.setdefault(row.tobytes(), []).append(member)
            if alike.described:
                record.holders.append([[holder.rank for holder in copy.holders] for copy in alike.copies])
            for row_bytes, members in by_files.items():
                numbers = np.frombuffer(row_bytes, np.int32).tolist()
                pieces = [PieceRecord(file, *copy.box or ()) for file, copy in zip(numbers, alike.copies, strict=True)]
                arrays = alike.of_set.arrays[alike.members[members]]
                layout_of[arrays] = layouts.setdefault(tuple(pieces[: len(alike.of_set.holders)]), len(layouts))
                if alike.described:
                    places = len(record.holders) - 1, len(record.copies)
                    roles = (alike.described[member].role for member in members)
                    record.differing += [
                        DifferingRecord(*pair, *places) for pair in zip(arrays.tolist(), roles, strict=True)
                    ]
                    record.copies.append(pieces)
        return Layouts(list(map(list, layouts)), layout_of.tolist(), record)
