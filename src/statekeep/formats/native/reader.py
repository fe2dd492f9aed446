"""Read one statekeep file, checking each block against its hash."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from xxhash import xxh3_128, xxh3_128_digest

from statekeep.errors import FormatError, printable
from statekeep.formats.base import Source, damaged, parsing
from statekeep.formats.native import manifest, planes, seal
from statekeep.formats.pieces import read_joined
from statekeep.formats.safetensors import layout
from statekeep.state import memory
from statekeep.state.arrays import Piece
from statekeep.state.boxes import Box, Shape
from statekeep.state.dtypes import DType
from statekeep.state.tree import Snapshot
from statekeep.storage import Reader


def recognises(source: Source) -> bool:
    return seal.FILE.marks(source.head)


def read(source: Source) -> Snapshot:
    file, contents = DataFile.parse(source.reader, source.verify)

    def opened() -> tuple[DataFile, Reader]:
        return file, source.reader

    def pieces(_: int, entry: str, dtype: DType, shape: Shape) -> tuple[Piece]:
        size = math.prod(shape) * dtype.itemsize
        file.locate(entry, size)
        return (BlockPiece(opened, entry, size, None),)

    with parsing(source.name):
        snapshot = manifest.to_snapshot(contents, source.name, pieces)
    snapshot.identity = file.checksum
    return snapshot


class DataFile:
    """Where each entry's blocks lie, and what they must hash to."""

    def __init__(self, name: str, checksum: str, contents: manifest.FileManifest, verify: bool) -> None:
        self.name, self.checksum, self.verify = name, checksum, verify
        self.block_size = contents.block_size
        self.hashes = bytes.fromhex(contents.hashes)
        self.packed = contents.packed
        self.entries: dict[str, tuple[int, int, int]] = {}
        """Each entry's offset in the file, its size once decoded, and the number of its first block."""
        self._edges: dict[str, list[int]] = {}

    @classmethod
    def parse(cls, reader: Reader, verify: bool) -> "tuple[DataFile, manifest.FileManifest]":
        header = layout.read_header(reader)
        checksum = seal.FILE.check(header, reader.name)
        with parsing(reader.name):
            metadata, table = layout.split(header)
            contents = manifest.decode(metadata[seal.MANIFEST_KEY], manifest.FileManifest, reader.name)
            file = cls(reader.name, checksum, contents, verify)
            block = 0
            for name, entry in layout.entries(table, reader.size - len(header)).items():
                start, end = entry.data_offsets
                size = file._check_packed(name, end - start) if name in file.packed else end - start
                file.entries[name] = (len(header) + start, size, block)
                block += -(-size // file.block_size)
            if len(file.hashes) != 16 * block:
                raise ValueError("its hashes do not match its blocks in number")
        return file, contents

    def _check_packed(self, name: str, stored: int) -> int:
        packed = self.packed[name]
        if packed.codec != planes.NAME or packed.width not in planes.WIDTHS:
            raise FormatError(
                f"{self.name}: {printable(name)} uses the codec {packed.codec!r}, which is new to this "
                "statekeep. Upgrade it."
            )
        edges = self._edges[name] = [0, *itertools.accumulate(packed.lengths)]
        if edges[-1] != stored or len(packed.lengths) != -(-packed.size // self.block_size):
            raise ValueError(f"the blocks of {name} do not add up")
        return packed.size

    def locate(self, name: str, size: int) -> tuple[int, int, int]:
        entry = self.entries.get(name)
        if entry is None or entry[1] != size:
            raise damaged(self.name, f"it does not hold the {size:,} bytes of {name}")
        return entry

    def content_hashes(self, name: str) -> bytes:
        """The hashes of an entry's blocks as they were in memory."""
        if name in self.packed:
            return bytes.fromhex(self.packed[name].plain)
        _, size, first = self.entries[name]
        return self.hashes[16 * first : 16 * (first + -(-size // self.block_size))]

    def _read_checked(self, reader: Reader, offset: int, out: memoryview, name: str, block: int) -> None:
        if not self.verify:
            reader.read_into(offset, out)
            return
        hasher = xxh3_128()
        reader.read_through(offset, out, hasher.update)
        self.check(name, block, hasher.digest())

    def check(self, name: str, block: int, digest: bytes) -> None:
        if digest != self.hashes[16 * block : 16 * block + 16]:
            raise damaged(self.name, f"{name} does not match its checksum")

    def read_block(self, reader: Reader, name: str, number: int, out: memoryview) -> None:
        start, _, first = self.entries[name]
        edges = self._edges.get(name)
        offset = edges[number] if edges else number * self.block_size
        if edges is None or (length := edges[number + 1] - offset) == len(out):
            self._read_checked(reader, start + offset, out, name, first + number)
            return
        with memory.scratch(length) as stored:
            self._read_checked(reader, start + offset, stored, name, first + number)
            with parsing(f"{self.name}: {printable(name)}"):
                planes.decode(stored, self.packed[name].width, out)


class BlockPiece(Piece):
    __slots__ = ("_entry", "_open", "_size")

    def __init__(self, opened: Callable[[], tuple[DataFile, Reader]], entry: str, size: int, box: Box | None) -> None:
        self._open, self._entry, self._size, self.box = opened, entry, size, box

    def check(self) -> None:
        self._open()[0].locate(self._entry, self._size)

    def read_into(self, offset: int, out: memoryview) -> None:
        file, reader = self._open()
        file.locate(self._entry, self._size)
        end = offset + len(out)
        for number in range(offset // file.block_size, -(-end // file.block_size)):
            low = number * file.block_size
            high = min(low + file.block_size, self._size)
            if offset <= low and high <= end:
                file.read_block(reader, self._entry, number, out[low - offset : high - offset])
                continue
            with memory.scratch(high - low) as block:
                file.read_block(reader, self._entry, number, block)
                first, last = max(low, offset), min(high, end)
                memory.copy(out[first - offset : last - offset], block[first - low : last - low])

    @contextlib.contextmanager
    def lend(self, offset: int, size: int) -> Iterator[memoryview]:
        file, reader = self._open()
        start, _, first = file.locate(self._entry, self._size)
        number, skipped = divmod(offset, file.block_size)
        if skipped or size != min(file.block_size, self._size - offset) or self._entry in file.packed:
            with super().lend(offset, size) as data:
                yield data
            return
        with reader.lend(start + offset, size) as data:
            if file.verify:
                file.check(self._entry, first + number, xxh3_128_digest(data))
            yield data

    @classmethod
    def read_many(cls, reads: list[tuple[Any, memoryview]]) -> None:
        by_file: dict[Any, list[tuple[BlockPiece, memoryview]]] = {}
        for read in reads:
            by_file.setdefault(read[0]._open, []).append(read)
        for opened, group in by_file.items():
            file, reader = opened()
            ranges, checks = [], []
            for piece, out in group:
                start, size, block = file.locate(piece._entry, piece._size)
                if size > file.block_size or piece._entry in file.packed:
                    piece.read_into(0, out)
                else:
                    ranges.append((start, out))
                    checks.append((piece._entry, block, out))
            read_joined(reader, ranges)
            for name, block, out in checks if file.verify else ():
                file.check(name, block, xxh3_128_digest(out))
