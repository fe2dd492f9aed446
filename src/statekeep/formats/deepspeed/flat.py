"""Cut parameters out of the flat buffers that ZeRO's ranks hold parts of."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from statekeep.snapshot.arrays import Array, Piece
from statekeep.snapshot.boxes import Shape


class _Run(NamedTuple):
    """Elements that lie together in one rank's part."""

    part: Array
    start: int
    length: int


class _Runs(Piece):
    __slots__ = ("_edges", "_runs", "_width")

    def __init__(self, runs: list[_Run], width: int) -> None:
        self.box, self._runs, self._width = None, runs, width
        self._edges = [0, *itertools.accumulate(run.length * width for run in runs)]

    def read_into(self, offset: int, out: memoryview) -> None:
        while len(out):
            number = bisect.bisect_right(self._edges, offset) - 1
            run, size = self._runs[number], min(len(out), self._edges[number + 1] - offset)
            # A zip's CRC covers a whole part, and is tested by a read of its end. Only the first such read is long.
            run.part.read_into(run.part.nbytes - self._width, memoryview(bytearray(self._width)))
            run.part.read_into(run.start * self._width + offset - self._edges[number], out[:size])
            offset, out = offset + size, out[size:]


def _length(part: Array) -> int:
    return math.prod(part.shape)


def _array(name: str, shape: Shape, runs: Iterator[_Run], parts: Sequence[Array]) -> Array:
    found, dtype = [run for run in runs if run.length > 0], parts[0].dtype
    is_inside = all(run.start + run.length <= _length(run.part) and run.part.dtype == dtype for run in found)
    if not is_inside or sum(run.length for run in found) != math.prod(shape):
        raise ValueError(f"the ranks' buffers do not hold all of {name}")
    return Array(dtype, shape, (_Runs(found, dtype.itemsize),), "torch")


def cut_end_to_end(parts: Sequence[Array], shapes: Mapping[str, Shape], paddings: Sequence[int]) -> dict[str, Array]:
    """Stages 1 and 2: the parts follow each other, and so do the parameters, each with its padding."""
    edges, found, low = [0, *itertools.accumulate(map(_length, parts))], {}, 0
    for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
        high, first = low + math.prod(shape), bisect.bisect_right(edges, low) - 1
        ranks = range(first, min(bisect.bisect_left(edges, high), len(parts)))
        runs = (
            _Run(parts[at], max(low - edges[at], 0), min(high, edges[at + 1]) - max(low, edges[at])) for at in ranks
        )
        found[name], low = _array(name, shape, runs, parts), high + padding
    if edges[-1] - low >= 2 * len(parts):  # It pads to a multiple of twice the number of ranks.
        raise ValueError(f"the ranks' buffers have {edges[-1]:,} elements, and their parameters {low:,}")
    return found


def cut_side_by_side(parts: Sequence[Array], shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """Stage 3: each rank has an equal share of each parameter, with padding at the parameter's end."""
    found, start = {}, 0
    for name, shape in shapes.items():
        share = -(-(count := math.prod(shape)) // len(parts))
        runs = (_Run(part, start, min(share, count - rank * share)) for rank, part in enumerate(parts))
        found[name], start = _array(name, shape, runs, parts), start + share
    if any(_length(part) != start for part in parts):
        raise ValueError(f"a rank's buffer does not have the {start:,} elements of its parameters")
    return found
