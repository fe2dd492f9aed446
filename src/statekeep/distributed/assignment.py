"""Who writes which piece, and the layouts that result. Pure functions, run by rank 0."""

from collections.abc import Collection, Sequence

from statekeep.distributed.messages import NOT_WRITTEN, Offer
from statekeep.errors import MismatchError, printable
from statekeep.native.manifest import PieceRecord
from statekeep.snapshot import boxes
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.boxes import Box, Shape


class Assignment:
    """Each piece goes to the least loaded of the ranks that hold it, largest array first.

    An array's row is the box that each rank holds of it. Arrays with one shape and one row share the work of checking.
    """

    def __init__(
        self, arrays: Sequence[Array], names: Sequence[str], offers: Sequence[Offer], writers: Collection[int] | None
    ) -> None:
        table: dict[Box | None, int] = {}
        columns = []
        for offer in offers:
            numbers = [table.setdefault(box, len(table)) for box in offer.boxes]
            columns.append([numbers[index] for index in offer.box_of])
        self._boxes = list(table)
        self._rows: list[tuple[int, ...]] = list(zip(*columns, strict=True))
        self._writers = writers
        self.writes = [bytearray(len(arrays)) for _ in offers]
        """For each rank, 1 at each array that it writes its piece of."""

        loads = [0] * len(offers)
        known: dict[tuple[Shape, tuple[int, ...]], list[tuple[int, list[int]]]] = {}
        for index in sorted(range(len(arrays)), key=lambda i: -arrays[i].nbytes):
            array = arrays[index]
            if (pieces := known.get(key := (array.shape, self._rows[index]))) is None:
                pieces = known[key] = self._pieces(*key, names[index])
            for size, holders in pieces:
                rank = holders[0] if len(holders) == 1 else min(holders, key=loads.__getitem__)
                loads[rank] += size * array.dtype.itemsize
                self.writes[rank][index] = 1

    def _pieces(self, shape: Shape, row: tuple[int, ...], name: str) -> list[tuple[int, list[int]]]:
        """Each distinct piece's size, with the ranks that may write it."""
        holders: dict[Box, list[int]] = {}
        for rank, number in enumerate(row):
            if (box := self._boxes[number] or Box.whole(shape)).size:
                holders.setdefault(box, []).append(rank)
        if not boxes.tiles(shape, list(holders)):
            raise MismatchError(
                f"The ranks' shards of {printable(name)} do not make up the whole array. "
                "Pass the group that spans its whole device mesh."
            )
        allowed = self._writers
        return [
            (box.size, ranks if allowed is None else [rank for rank in ranks if rank in allowed] or ranks)
            for box, ranks in holders.items()
        ]

    def layouts(self, files: Sequence[Sequence[int]]) -> tuple[list[list[PieceRecord]], list[int]]:
        """From the file that each rank put each array in: the distinct layouts, and each array's."""
        table: dict[tuple[tuple[int, ...], tuple[int, ...]], int] = {}
        numbers = [table.setdefault(key, len(table)) for key in zip(self._rows, zip(*files, strict=True), strict=True)]
        layouts = [
            [PieceRecord(file, *self._boxes[box] or ()) for box, file in zip(*key, strict=True) if file != NOT_WRITTEN]
            for key in table
        ]
        return layouts, numbers
