"""Apply a patch to a target that holds its base's values, so that the base need not be read."""

import copy
from collections.abc import Sequence
from typing import TypeAlias

from statekeep.native.file_reader import PatchPiece
from statekeep.native.hashing import content_hashes
from statekeep.runtime import threads
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot.arrays import Array, LivePiece, Piece
from statekeep.snapshot.boxes import Box

Read: TypeAlias = tuple[Array, LivePiece]


class Plan:
    """Making one checks the targets and the patch's own bytes, and changes nothing."""

    def __init__(self, reads: Sequence[Read]) -> None:
        self.reads: list[Read] = []
        """Those to do in their place."""
        self.needing_base: list[Array] = []
        """The stored arrays whose targets hold something else, or are cut otherwise than they were saved."""
        found = [(array, target, _with_held_parts(array, target)) for array, target in reads]
        held = [part for _, _, pairs in found for _, part in pairs or () if part is not None]
        hashes = dict(zip(held, content_hashes(held), strict=True))
        to_check: list[PatchPiece] = []
        for array, target, pairs in found:
            pieces: list[Piece]
            if pairs and all(part and hashes[part] == piece.content_hashes() for piece, part in pairs):
                if target.dtype != array.dtype:  # Its values may only round to the result's.
                    pieces = [_Held(piece.box, part) for piece, part in pairs if part]
                    self.reads.append((Array(array.dtype, array.shape, pieces, array.kind), target))
                continue
            to_check += [piece for piece in array.pieces_in(target.box) if isinstance(piece, PatchPiece)]
            if pairs is None or any(part and hashes[part] != _base_hashes(piece) for piece, part in pairs):
                self.needing_base.append(array)
                self.reads.append((array, target))
            else:
                pieces = [_against(piece, part) if part else piece for piece, part in pairs]
                self.reads.append((Array(array.dtype, array.shape, pieces, array.kind), target))
        threads.for_each(to_check, PatchPiece.check_stored)


class _Held(Piece):
    """What the target has in a box, in the stored dtype."""

    __slots__ = ("_values",)

    def __init__(self, box: Box | None, values: Array) -> None:
        self.box, self._values = box, values

    def read_into(self, offset: int, out: memoryview) -> None:
        self._values.read_into(offset, out)


def _base_hashes(piece: PatchPiece) -> bytes:
    """None of them if it is stored whole."""
    encoding = piece.opened()[0].encodings.get(piece.name)
    return encoding.base_hashes if encoding else b""


def _with_held_parts(array: Array, target: LivePiece) -> list[tuple[PatchPiece, Array | None]] | None:
    """The pieces that the target needs, each with what the target has there if the piece is a difference.

    None unless each block would be read just once, and the target has all of it.
    """
    wanted, pairs = target.box or Box.whole(array.shape), list[tuple[PatchPiece, Array | None]]()
    held = Array(target.dtype, array.shape, (target,))
    for piece in array.pieces_in(target.box) if wanted.size else ():
        box = piece.box or Box.whole(array.shape)
        if not isinstance(piece, PatchPiece):
            return None
        if not _base_hashes(piece):
            pairs.append((piece, None))
        elif box.overlap(wanted) == box and piece.opened()[0].block_size == BLOCK:
            pairs.append((piece, held.part(box).cast(array.dtype)))
        else:
            return None
    return pairs


def _against(piece: PatchPiece, held: Array) -> PatchPiece:
    """Its result is checked whatever `verify` says, since patching one array may change what another held."""
    file, reader = piece.opened()
    checking = copy.copy(file)
    checking.verify = True
    return PatchPiece(lambda: (checking, reader), piece.name, piece.size, piece.box, lambda: held)
