"""Who writes which piece, and the layouts that result. Pure functions, run by rank 0."""

from collections.abc import Collection, Sequence

from statekeep.errors import MismatchError, printable
from statekeep.formats.native.manifest import PieceRecord
from statekeep.state import boxes
from statekeep.state.arrays import Array
from statekeep.state.boxes import Box, Shape

NOT_WRITTEN = -1


def holdings(arrays: Sequence[Array]) -> tuple[list[Box | None], list[int]]:
    """What a rank holds: its distinct boxes (None is a whole array), and which one each array has."""
    table: dict[Box | None, int] = {}
    numbers = [table.setdefault(array.shard, len(table)) for array in arrays]
    return list(table), numbers


class Assignment:
    """Arrays of one shape are cut alike, so the work on a row of boxes, one for each rank, is shared."""

    def __init__(
        self,
        arrays: Sequence[Array],
        names: Sequence[str],
        held: Sequence[tuple[Sequence[Sequence[Sequence[int]] | None], Sequence[int]]],
        writers: Collection[int] | None,
    ) -> None:
        table: dict[Box | None, int] = {}
        columns = []
        for own, numbers in held:
            found = [table.setdefault(box and Box(tuple(box[0]), tuple(box[1])), len(table)) for box in own]  # type: ignore[arg-type]
            columns.append([found[number] for number in numbers])
        self._boxes = list(table)
        self._rows: list[tuple[int, ...]] = list(zip(*columns, strict=True))
        self._writers = writers
        self.chosen = [bytearray(len(arrays)) for _ in held]
        """For each rank, 1 at each array that it writes its piece of."""

        loads = [0] * len(held)
        cuts: dict[tuple[Shape, tuple[int, ...]], list[tuple[int, list[int]]]] = {}
        for index in sorted(range(len(arrays)), key=lambda i: -arrays[i].nbytes):
            array = arrays[index]
            if (cut := cuts.get(key := (array.shape, self._rows[index]))) is None:
                cut = cuts[key] = self._cut(*key, names[index])
            for size, holders in cut:
                rank = holders[0] if len(holders) == 1 else min(holders, key=loads.__getitem__)
                loads[rank] += size * array.dtype.itemsize
                self.chosen[rank][index] = 1

    def _cut(self, shape: Shape, row: tuple[int, ...], name: str) -> list[tuple[int, list[int]]]:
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
