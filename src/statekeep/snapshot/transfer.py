"""Copy lazy arrays into live memory, or just read them, on threads."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias

from statekeep.errors import CorruptCheckpointError
from statekeep.runtime import buffers, progress, threads
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot.arrays import Array, LivePiece, Piece, block_ranges, converted, read_overlap
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.dtypes import DType

SMALL = BLOCK // 16
"""Pieces under this size are stored together and read in batches."""

Task: TypeAlias = Callable[[], object]


class _Schedule:
    """Tasks that any thread may take, and queues of tasks that one thread must run in order."""

    def __init__(self) -> None:
        self._unordered: list[Task] = []
        self._queues: dict[object, list[Task]] = {}

    def tasks_for(self, piece: Piece) -> list[Task]:
        queue = piece.read_queue
        return self._unordered if queue is None else self._queues.setdefault(queue, [])

    def run(self) -> None:
        queues: list[Task] = [partial(threads.for_each, tasks, _call, 1) for tasks in self._queues.values()]
        threads.for_each([*queues, *self._unordered], _call)


def _call(task: Task) -> None:
    task()


def fill(jobs: Iterable[tuple[Array, LivePiece]]) -> None:
    """Fill each target with its box of its array, reading only the blocks that hold a part of it."""
    schedule = _Schedule()
    batch: list[tuple[Piece, memoryview]] = []
    batch_size, batch_class = BLOCK, Piece
    for array, target in jobs:
        if not array.nbytes or (target.box is not None and not target.box.size):
            continue
        out = target.memory if target.dtype == array.dtype else None
        for piece in array.pieces_in(target.box):
            if out is None or piece.box != target.box:
                _scatter(schedule, array, piece, target)
            elif len(out) >= SMALL or piece.read_queue is not None:
                schedule.tasks_for(piece).extend(
                    partial(_read, piece, at, out[at : at + BLOCK]) for at in range(0, len(out), BLOCK)
                )
            else:
                if batch_size + len(out) > BLOCK or type(piece) is not batch_class:
                    batch, batch_size, batch_class = [], 0, type(piece)
                    schedule.tasks_for(piece).append(partial(_read_batch, batch))
                batch.append((piece, out))
                batch_size += len(out)
    schedule.run()


def _read(piece: Piece, offset: int, out: memoryview) -> None:
    piece.read_into(offset, out)
    progress.advance(len(out))


def _read_batch(batch: list[tuple[Piece, memoryview]]) -> None:
    batch[0][0].read_many(batch)
    progress.advance(sum(len(out) for _, out in batch))


def _scatter(schedule: _Schedule, array: Array, piece: Piece, target: LivePiece) -> None:
    """Schedule a copy for which the piece and the target differ in box, dtype or memory layout."""
    box = piece.box or Box.whole(array.shape)
    wanted = target.box or Box.whole(array.shape)
    if (shared := box.overlap(wanted)) is not None:
        schedule.tasks_for(piece).extend(
            partial(_copy_range, piece, box, array.dtype, low, high, target, wanted)
            for low, high in block_ranges(*shared.range_in(box), array.dtype)
        )


def _copy_range(piece: Piece, box: Box, dtype: DType, low: int, high: int, to: LivePiece, wanted: Box) -> None:
    for part, values in read_overlap(piece, box, dtype, low, high, wanted):
        to.put(part.index_in(wanted), converted(values, to.dtype))
        progress.advance(values.nbytes)


def piece_size(array: Array, piece: Piece) -> int:
    return array.nbytes if piece.box is None else math.prod(piece.box.shape) * array.dtype.itemsize


def find_damage(arrays: Iterable[Array]) -> dict[Array, CorruptCheckpointError]:
    """Read every byte, and return the first damage found in each array."""
    damage: dict[Array, CorruptCheckpointError] = {}

    def check(array: Array, piece: Piece, offset: int, size: int) -> None:
        if array not in damage:
            try:
                with buffers.scratch(size) as block:
                    _read(piece, offset, block)
            except CorruptCheckpointError as error:
                damage.setdefault(array, error)

    schedule = _Schedule()
    for array in arrays:
        for piece in array.pieces:
            size = piece_size(array, piece)
            schedule.tasks_for(piece).extend(
                partial(check, array, piece, at, min(BLOCK, size - at)) for at in range(0, size, BLOCK)
            )
    schedule.run()
    return damage


def same_bytes(a: Array, b: Array) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    return all(bytes(x) == bytes(y) for x, y in zip(a.blocks(), b.blocks(), strict=True))
