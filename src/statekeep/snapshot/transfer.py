"""Copy lazy arrays into live memory, or just read them, on threads."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

from statekeep.errors import CorruptCheckpointError
from statekeep.runtime import buffers
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot import device_transfer
from statekeep.snapshot.arrays import Array, LivePiece, Piece
from statekeep.snapshot.schedule import SMALL, ReadSchedule, read


def fill(jobs: Iterable[tuple[Array, LivePiece]]) -> None:
    """Fill each target with its box of its array, reading only the blocks that hold a part of it."""
    schedule, to_devices = ReadSchedule(), []
    for array, target in jobs:
        if not array.nbytes or (target.box is not None and not target.box.size):
            continue
        if target.device is None:
            schedule.add(array, target)
        else:
            to_devices.append((array, target))
    schedule.run()
    device_transfer.fill_on_devices(to_devices)


def copy_to_host(arrays: Sequence[Array], targets: Sequence[LivePiece]) -> None:
    """As `fill`, for live arrays and contiguous targets like them. Devices and the host copy at the same time."""
    sources = [array.pieces[0] if array.nbytes else None for array in arrays]
    whole = [piece if isinstance(piece, LivePiece) and piece.box is None else None for piece in sources]
    on_devices = [(piece, target) for piece, target in zip(whole, targets, strict=True) if piece and piece.device]
    with device_transfer.copying_to_host(on_devices):
        large = []
        for array, piece, target in zip(arrays, whole, targets, strict=True):
            # Scheduling a small one for the threads would cost more than it saves.
            if piece and array.nbytes < SMALL and (data := piece.memory) is not None:
                target.memory[:] = data  # type: ignore[index]
            elif not (piece and piece.device):
                large.append((array, target))
        fill(large)


def piece_size(array: Array, piece: Piece) -> int:
    return array.nbytes if piece.box is None else math.prod(piece.box.shape) * array.dtype.itemsize


def find_damage(arrays: Iterable[Array]) -> dict[Array, CorruptCheckpointError]:
    """Read every byte, and return the first damage found in each array."""
    damage: dict[Array, CorruptCheckpointError] = {}

    def check(array: Array, piece: Piece, offset: int, size: int) -> None:
        if array not in damage:
            try:
                with buffers.scratch(size) as block:
                    read(piece, offset, block)
            except CorruptCheckpointError as error:
                damage.setdefault(array, error)

    schedule = ReadSchedule()
    for array in arrays:
        try:
            array.check()  # A size that is made up would give no end of blocks.
        except CorruptCheckpointError as error:
            damage[array] = error
            continue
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
