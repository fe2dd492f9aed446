"""Read one statekeep file as a snapshot of lazy arrays."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from xxhash import xxh3_128_digest

from statekeep.errors import damaged, parsing
from statekeep.native import manifest
from statekeep.native.chain import Chain, Link
from statekeep.native.data_file import DataFile
from statekeep.runtime import buffers, copying
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot.arrays import Array, Piece
from statekeep.snapshot.boxes import Box, Shape
from statekeep.snapshot.dtypes import DType
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.files import Reader

Opener: TypeAlias = Callable[[], tuple[DataFile, Reader]]
"""Gives the file, which a folder opens only when it is needed."""


def read(reader: Reader, chain: Chain) -> Snapshot:
    """Parse and check the header. The arrays are read later, from `reader`, which must stay open."""
    file, contents = DataFile.parse(reader, chain.verify, chain.key)
    link = chain.link(contents.base, is_encrypted=file.cipher is not None)

    def opened() -> tuple[DataFile, Reader]:
        return file, reader

    def pieces(_: int, name: str, dtype: DType, shape: Shape) -> tuple[Piece]:
        piece = piece_of(opened, name, dtype, shape, None, link)
        file.locate(name, piece.size)
        return (piece,)

    with parsing(reader.name):
        snapshot = manifest.to_snapshot(contents, reader.name, pieces)
    snapshot.identity, snapshot.is_encrypted = file.identity, file.cipher is not None
    return link.attached_to(snapshot) if link else snapshot


def piece_of(opened: Opener, name: str, dtype: DType, shape: Shape, box: Box | None, link: Link | None) -> "BlockPiece":
    """`shape` is the whole array's."""
    size = math.prod(box.shape if box else shape) * dtype.itemsize
    if link is None:
        return BlockPiece(opened, name, size, box)
    return PatchPiece(opened, name, size, box, link.later(name, dtype, box or Box.whole(shape)))


class BlockPiece(Piece):
    """One tensor of a statekeep file."""

    __slots__ = ("name", "opened", "size")

    def __init__(self, opened: Opener, name: str, size: int, box: Box | None) -> None:
        self.opened, self.name, self.size, self.box = opened, name, size, box

    def check(self) -> None:
        self.opened()[0].locate(self.name, self.size)

    def content_hashes(self) -> bytes | None:
        """As `hashing.content_hashes` would give them. None if the file has blocks of another size."""
        self.check()
        file = self.opened()[0]
        return file.content_hashes(self.name) if file.block_size == BLOCK else None

    def _read_base(self, offset: int, out: memoryview) -> None:
        raise damaged(self.opened()[0].name, f"{self.name} is stored as a difference, and there is no base")

    def read_into(self, offset: int, out: memoryview) -> None:
        file, reader = self.opened()
        file.locate(self.name, self.size)
        end = offset + len(out)
        for number in range(offset // file.block_size, -(-end // file.block_size)):
            low = number * file.block_size
            high = min(low + file.block_size, self.size)
            if offset <= low and high <= end:
                file.read_block(reader, self.name, number, out[low - offset : high - offset], self._read_base)
                continue
            with buffers.scratch(high - low) as block:
                file.read_block(reader, self.name, number, block, self._read_base)
                first, last = max(low, offset), min(high, end)
                copying.copy(out[first - offset : last - offset], block[first - low : last - low])

    @contextlib.contextmanager
    def read_temporary(self, offset: int, size: int) -> Iterator[memoryview]:
        file, reader = self.opened()
        start, _, first = file.locate(self.name, self.size)
        number, skipped = divmod(offset, file.block_size)
        if skipped or size != min(file.block_size, self.size - offset) or self.name in file.encodings or file.cipher:
            with super().read_temporary(offset, size) as data:
                yield data
            return
        with reader.read_temporary(start + offset, size) as data:
            if file.verify:
                file.check(self.name, first + number, xxh3_128_digest(data))
            yield data

    @classmethod
    def read_many(cls, reads: list[tuple[Any, memoryview]]) -> None:
        by_file: dict[Any, list[tuple[BlockPiece, memoryview]]] = {}
        for read in reads:
            by_file.setdefault(read[0].opened, []).append(read)
        for opened, group in by_file.items():
            file, reader = opened()
            ranges, checks = [], []
            for piece, out in group:
                start, size, block = file.locate(piece.name, piece.size)
                if size > file.block_size or piece.name in file.encodings:
                    piece.read_into(0, out)
                else:
                    ranges.append((start, out))
                    checks.append((piece.name, block, out))
            reader.read_many(ranges)
            for name, block, out in checks if file.verify or file.cipher else ():
                if file.cipher:
                    file.decrypt(name, block, memoryview(bytes(out)), out)
                else:
                    file.check(name, block, xxh3_128_digest(out))


class PatchPiece(BlockPiece):
    """A tensor of a patch. `base` gives what the same box held before, and is called only if that is needed."""

    __slots__ = ("base",)

    def __init__(self, opened: Opener, name: str, size: int, box: Box | None, base: Callable[[], Array]) -> None:
        super().__init__(opened, name, size, box)
        self.base = base

    def _read_base(self, offset: int, out: memoryview) -> None:
        self.base().read_into(offset, out)

    def check_stored(self) -> None:
        """Check its own bytes, which needs no base."""
        self.check()
        file, reader = self.opened()
        file.check_stored(reader, self.name)
