"""Where the elements of an array that this process holds lie in a larger one."""

import copy
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from statekeep.snapshot.arrays import Array, LivePiece, NumpyPiece, Piece
from statekeep.snapshot.boxes import Box, Index, Shape

Runs = Sequence[tuple[int, int]]
"""Stretches of one axis, each as its start and its length."""


class Divisible(LivePiece):
    """A piece that is cut by its own framework, where a NumPy view of it would not do."""

    __slots__ = ()

    def part(self, index: Index, box: Box) -> LivePiece:
        """These elements, with no copy and in the box's shape, as that box."""
        raise NotImplementedError


def _part(piece: Piece, index: Index, box: Box) -> LivePiece:
    assert isinstance(piece, LivePiece)
    if isinstance(piece, Divisible):
        return piece.part(index, box)
    return NumpyPiece(piece.view()[index].reshape(box.shape), box)


def _nothing_of(piece: Piece, shape: Shape) -> LivePiece:
    return _part(piece, (None, slice(0)), Box.whole((0,) * len(shape)))


def of_runs(piece: LivePiece, runs: Sequence[Runs]) -> list[LivePiece]:
    """The boxes of a piece that holds, along each axis, these runs one after the other."""
    axes = [list(zip(axis, itertools.accumulate(n for _, n in axis), strict=True)) for axis in runs]
    pieces = []
    for corner in itertools.product(*axes):
        box = Box(tuple(start for (start, _), _ in corner), tuple(n for (_, n), _ in corner))
        pieces.append(_part(piece, tuple(slice(end - n, end) for (_, n), end in corner), box))
    return pieces or [_nothing_of(piece, piece.shape)]


class Placement(NamedTuple):
    """The box at `start`, or the range at `flat_start` in C order, of an array of this shape."""

    shape: Shape
    start: Shape | None
    flat_start: int | None

    def of(self, local: Array) -> Array:
        """The larger array, of which `local` is this part. It shares its memory."""
        held = [(piece, box) for piece in local.pieces if (box := piece.box or Box.whole(local.shape)).size]
        pieces = [part for piece, box in held for part in self._parts(piece, box)]
        if self.shape:
            pieces = pieces or [_nothing_of(local.pieces[0], self.shape)]
        if pieces[0].box == Box.whole(self.shape):
            pieces[0].box = None
        return Array(local.dtype, self.shape, pieces, local.kind)

    def _parts(self, piece: Piece, box: Box) -> list[Piece]:
        if self.start is not None:
            moved = copy.copy(piece)
            moved.box = Box(tuple(a + b for a, b in zip(self.start, box.start, strict=True)), box.shape)
            return [moved]
        low = (self.flat_start or 0) + box.start[0]
        boxes = Box.whole(self.shape).split_range(low, low + box.size)
        return [_part(piece, (slice(at, at + part.size),), part) for part, at in boxes]
