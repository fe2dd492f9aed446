"""Which ranks hold which boxes of which arrays. Rank 0 works this out.

A job can have millions of pieces, and few ways to cut an array. So all is done for sets of arrays that are held alike.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from statekeep.distributed.messages import Offer
from statekeep.distributed.union import Union
from statekeep.errors import MismatchError, printable
from statekeep.snapshot import boxes
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.dtypes import NDArray


class Holder(NamedTuple):
    rank: int
    part: int
    """Which of that rank's boxes of the array it is."""


@dataclasses.dataclass
class ArraySet:
    """Arrays of which each rank holds the same boxes."""

    arrays: NDArray
    """Their places in the union, in order."""
    holders: dict[Box | None, list[Holder]] = dataclasses.field(default_factory=dict)
    """Of each box, lowest rank first. None is the whole array."""
    places: dict[int, NDArray] = dataclasses.field(default_factory=dict)
    """By outline, the arrays' places among that outline's."""

    @property
    def has_replicas(self) -> bool:
        return any(len(holders) > 1 for holders in self.holders.values())


class Holdings:
    def __init__(self, union: Union, offers: Sequence[Offer]) -> None:
        """Raises if the ranks' boxes do not cover each array exactly once."""
        self.union, self.outline_of = union, np.zeros(len(offers), np.int64)
        alike: dict[tuple[int, bytes], list[int]] = {}
        for number, outline in enumerate(union.outlines):
            self.outline_of[outline.ranks] = number
            for rank in outline.ranks:
                alike.setdefault((number, offers[rank].cut_of), []).append(rank)
        self.set_of = _number_the_sets(union, list(alike))
        self.sets = [ArraySet(arrays) for arrays in _places_by_value(self.set_of).values()]
        for number, arrays in enumerate(union.numbers):
            order = np.argsort(arrays)
            for found, places in _places_by_value(self.set_of[arrays[order]]).items():
                self.sets[found].places[number] = order[places]
        for (number, cut_of), ranks in alike.items():
            sets, firsts = np.unique(self.set_of[union.numbers[number]], return_index=True)
            for found, cut in zip(sets.tolist(), np.frombuffer(cut_of, np.uint32)[firsts].tolist(), strict=True):
                holders = self.sets[found].holders
                for rank in ranks:
                    for part, box in enumerate((None,) if (held := offers[rank].cuts[cut]) is None else held):
                        holders.setdefault(box, []).append(Holder(rank, part))
        self._covers: set[tuple[object, ...]] = set()
        for each in self.sets:
            for found_holders in each.holders.values():
                found_holders.sort()
            self._check_cover(each)
        widths = np.array([len(arrays) for arrays in union.numbers])[self.outline_of]
        parts = np.array([max((len(cut) for cut in offer.cuts if cut), default=1) for offer in offers])
        self._widths, self.offsets = widths, np.concatenate([[0], np.cumsum(widths * parts)])
        """Where each rank's cells begin. It has one for each box of each array, laid out as in `Order.writes`."""

    def _check_cover(self, found: ArraySet) -> None:
        if list(found.holders) == [None]:
            return
        first = int(found.arrays[0])
        shape = self.union.arrays[first].shape
        held = [box or Box.whole(shape) for box in found.holders]
        if (shape, *held) in self._covers:
            return
        self._covers.add((shape, *held))
        if not boxes.tiles(shape, held):
            raise MismatchError(
                f"The ranks' shards of {printable(self.union.names[first])} do not make up the whole array: they have "
                f"{sum(box.size for box in held):,} of its {Box.whole(shape).size:,} elements, and each must be in "
                "just one shard. Pass the group that spans its whole device mesh, or correct the start of each Shard."
            )

    def cells(self, found: ArraySet, members: NDArray, ranks: NDArray, parts: NDArray) -> NDArray:
        """For these members of a set, a row each, the cells of these holders."""
        rows = np.zeros(len(self.union.outlines), np.int64)
        rows[list(found.places)] = range(len(found.places))
        places = np.stack(list(found.places.values())).T[members]
        cells: NDArray = np.take_along_axis(places, rows[self.outline_of[ranks]], axis=1)
        cells += self.offsets[ranks] + parts * self._widths[ranks]
        return cells


def _number_the_sets(union: Union, alike: list[tuple[int, bytes]]) -> NDArray:
    """Each kind of rank splits the sets so far by how it cuts their arrays."""
    labels, unused = np.zeros(len(union.arrays), np.int64), 1
    for number, cut_of in alike:
        arrays = union.numbers[number]
        pairs = labels[arrays] * (len(arrays) + 1) + np.frombuffer(cut_of, np.uint32)
        distinct, new = np.unique(pairs, return_inverse=True)
        labels[arrays], unused = new + unused, unused + len(distinct)
    numbers: NDArray = np.unique(labels, return_inverse=True)[1]
    return numbers


def _places_by_value(values: NDArray) -> dict[int, NDArray]:
    order = np.argsort(values, kind="stable")
    distinct, firsts = np.unique(values[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False))
