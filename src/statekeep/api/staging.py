"""The memory that background saves copy the state into. It is reused, and so is the plan of what lies where in it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import cast

from statekeep.native import image
from statekeep.native.layout import Outline, outline_of
from statekeep.runtime import buffers
from statekeep.snapshot import transfer
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, LivePiece
from statekeep.snapshot.tree import Snapshot

Files = Sequence[Mapping[Array, str]]
"""For each file that is to be written, its arrays and their names."""


def size_for(files: Files) -> int:
    return sum(map(image.size_for, files))


class StagingBuffer:
    def __init__(self, size: int) -> None:
        self.memory = buffers.allocate(size + size // 64)  # Room to grow, so that it stays warm.
        self._images: dict[int, tuple[Outline, list[Array]]] = {}
        """Those of the last copy, by their offsets."""

    def copy(self, snapshot: Snapshot, files: Files) -> Snapshot:
        """`files` has all of the snapshot's arrays. An earlier copy is overwritten."""
        earlier, self._images, offset = self._images, {}, 0
        originals: list[Array] = []
        copies: list[Array] = []
        for names in files:
            outline, size = outline_of(names), image.size_for(names)
            if (known := earlier.get(offset)) is None or known[0] != outline:
                known = outline, image.lay_out(names, self.memory[offset : offset + size])
            self._images[offset], offset = known, offset + size
            originals += names
            copies += known[1]
        targets = cast("list[LivePiece]", [copy.pieces[0] for copy in copies])
        transfer.copy_to_host(originals, targets)
        tree = trees.with_arrays(snapshot.tree, dict(zip(originals, copies, strict=True)))
        return dataclasses.replace(snapshot, tree=tree)
