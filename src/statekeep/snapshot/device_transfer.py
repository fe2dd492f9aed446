"""Copy many arrays from or to devices, with copies that are queued and hold up nothing else."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from statekeep.runtime import buffers
from statekeep.runtime.buffers import BLOCK, PAGE, SECTOR
from statekeep.runtime.devices import Device
from statekeep.snapshot.arrays import Array, LivePiece, NumpyPiece, block_ranges
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.dtypes import NDArray
from statekeep.snapshot.schedule import ReadSchedule

WINDOW = 16 * BLOCK
"""The most that goes through one buffer, or in one copy. A device may need that much to reorder a strided array."""

_LEAD = 64
"""A file's tensors start this far past a sector, so direct I/O can put them where they do too."""


@contextlib.contextmanager
def _queueing(pieces: Iterable[LivePiece]) -> Iterator[list[Device]]:
    devices = [device for device in dict.fromkeys(piece.device for piece in pieces) if device is not None]
    with contextlib.ExitStack() as queues:
        for device in devices:
            queues.enter_context(device.queueing())
        yield devices


@contextlib.contextmanager
def copying_to_host(jobs: Sequence[tuple[LivePiece, LivePiece]]) -> Iterator[None]:
    """Queue each piece's copy into its target's memory. Leaving waits for them all."""
    with _queueing(source for source, _ in jobs):
        for source, target in jobs:
            assert source.device is not None and target.memory is not None
            source.device.pin(target.memory)
            whole, values, step = Box.whole(source.shape), target.view(), WINDOW // source.dtype.itemsize
            for low in range(0, whole.size, step):
                for box, _ in whole.split_range(low, min(low + step, whole.size)):
                    source.queue_get(box.index_in(whole), values[box.index_in(whole)])
        yield


@dataclasses.dataclass
class _Part:
    """A target's elements `low` to `high`, which pass through a buffer at `offset`."""

    array: Array
    target: LivePiece
    low: int
    high: int
    offset: int

    @property
    def end(self) -> int:
        return self.offset + (self.high - self.low) * self.target.dtype.itemsize

    @property
    def wanted(self) -> Box:
        return self.target.box or Box.whole(self.array.shape)

    def boxes(self, buffer: memoryview) -> Iterator[tuple[Box, NDArray]]:
        dtype = self.target.dtype
        for box, at in self.wanted.split_range(self.low, self.high):
            yield box, np.ndarray(box.shape, dtype, buffer, self.offset + at * dtype.itemsize)

    def add_to(self, schedule: ReadSchedule, buffer: memoryview) -> None:
        array, target = self.array, self.target
        if self.high - self.low == self.wanted.size:
            schedule.add(array, NumpyPiece(np.ndarray(target.shape, target.dtype, buffer, self.offset), target.box))
            return
        piece = next((piece for piece in array.pieces_in(target.box) if piece.box == target.box), None)
        if piece is not None and array.dtype == target.dtype:
            schedule.add_range(piece, self.low * array.dtype.itemsize, buffer[self.offset : self.end])
            return
        for box, values in self.boxes(buffer):
            schedule.add(array, NumpyPiece(values, box))


def _windows(jobs: Sequence[tuple[Array, LivePiece]]) -> list[list[_Part]]:
    """What each turn of a buffer holds. Arrays are cut between blocks, so that no block is read twice."""
    windows: list[list[_Part]] = [[]]
    for array, target in jobs:
        for low, high in block_ranges(0, math.prod(target.shape), target.dtype):
            last = windows[-1][-1] if windows[-1] else None
            if last is not None and last.end + (high - low) * target.dtype.itemsize > WINDOW + PAGE:
                windows.append([_Part(array, target, low, high, _LEAD)])
            elif last is not None and low:
                last.high = high
            else:
                offset = _LEAD + buffers.round_up(last.end - _LEAD if last else 0, SECTOR)
                windows[-1].append(_Part(array, target, low, high, offset))
    return windows


def fill_on_devices(jobs: Sequence[tuple[Array, LivePiece]]) -> None:
    """Threads read and check into one of two buffers, while the devices copy from the other."""
    if not jobs:
        return
    windows = _windows(jobs)
    size = max(window[-1].end for window in windows)
    turns: list[tuple[memoryview, list[Callable[[], None]]]] = [(buffers.allocate(size), []) for _ in windows[:2]]
    with _queueing(target for _, target in jobs) as devices:
        for number, window in enumerate(windows):
            buffer, earlier_copies = turns[number % 2]
            for wait in earlier_copies:
                wait()
            schedule = ReadSchedule()
            for part in window:
                part.add_to(schedule, buffer)
            schedule.run()
            for device in devices:
                device.pin(buffer)
            for part in window:
                for box, values in part.boxes(buffer):
                    part.target.queue_put(box.index_in(part.wanted), values)
            earlier_copies[:] = [device.mark() for device in devices]
