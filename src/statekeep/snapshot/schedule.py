"""Reads of pieces into host memory, gathered first and then run on threads."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from statekeep.runtime import progress, threads
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot.arrays import Array, LivePiece, Piece, block_ranges, converted, read_overlap
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.dtypes import DType

SMALL = BLOCK // 16
"""Pieces under this size are stored together and read in batches."""

Task: TypeAlias = Callable[[], object]


class ReadSchedule:
    """Tasks that any thread may take, and queues of tasks that one thread must run in order."""

    def __init__(self) -> None:
        self._unordered: list[Task] = []
        self._queues: dict[object, list[Task]] = {}
        self._batch: list[tuple[Piece, memoryview]] = []
        self._batch_size, self._batch_class = BLOCK, Piece

    def tasks_for(self, piece: Piece) -> list[Task]:
        queue = piece.read_queue
        return self._unordered if queue is None else self._queues.setdefault(queue, [])

    def add(self, array: Array, target: LivePiece) -> None:
        """Fill the target with its box of the array, reading only the blocks that hold a part of it."""
        out = target.memory if target.dtype == array.dtype else None
        for piece in array.pieces_in(target.box):
            if out is None or piece.box != target.box:
                self._add_scattered(array, piece, target)
            elif len(out) >= SMALL or piece.read_queue is not None:
                self.add_range(piece, 0, out)
            else:
                if self._batch_size + len(out) > BLOCK or type(piece) is not self._batch_class:
                    self._batch, self._batch_size, self._batch_class = [], 0, type(piece)
                    self._unordered.append(partial(_read_batch, self._batch))
                self._batch.append((piece, out))
                self._batch_size += len(out)

    def add_range(self, piece: Piece, offset: int, out: memoryview) -> None:
        self.tasks_for(piece).extend(
            partial(read, piece, offset + at, out[at : at + BLOCK]) for at in range(0, len(out), BLOCK)
        )

    def _add_scattered(self, array: Array, piece: Piece, target: LivePiece) -> None:
        """For a piece and a target that differ in box, dtype or memory layout."""
        box = piece.box or Box.whole(array.shape)
        wanted = target.box or Box.whole(array.shape)
        if (shared := box.overlap(wanted)) is not None:
            self.tasks_for(piece).extend(
                partial(_copy_range, piece, box, array.dtype, low, high, target, wanted)
                for low, high in block_ranges(*shared.range_in(box), array.dtype)
            )

    def run(self) -> None:
        longest_first = sorted(self._queues.values(), key=len, reverse=True)  # So that no thread ends long after.
        queues: list[Task] = [partial(threads.for_each, tasks, _call, 1) for tasks in longest_first]
        threads.for_each([*queues, *self._unordered], _call)


def _call(task: Task) -> None:
    task()


def read(piece: Piece, offset: int, out: memoryview) -> None:
    piece.read_into(offset, out)
    progress.advance(len(out))


def _read_batch(batch: list[tuple[Piece, memoryview]]) -> None:
    batch[0][0].read_many(batch)
    progress.advance(sum(len(out) for _, out in batch))


def _copy_range(piece: Piece, box: Box, dtype: DType, low: int, high: int, to: LivePiece, wanted: Box) -> None:
    for part, values in read_overlap(piece, box, dtype, low, high, wanted):
        with np.errstate(over="ignore"):  # `Overflows` names the array.
            to.put(part.index_in(wanted), converted(values, to.dtype))
        progress.advance(values.nbytes)
