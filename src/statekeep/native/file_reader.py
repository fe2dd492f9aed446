"""Read one statekeep file, checking each block against its hash."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from xxhash import xxh3_128, xxh3_128_digest

from statekeep.errors import FormatError, damaged, parsing, printable
from statekeep.native import container, manifest
from statekeep.native.checksum import HEADER_CHECKSUM, MANIFEST_KEY
from statekeep.native.codecs import table as codecs
from statekeep.native.codecs.base import Codec
from statekeep.runtime import buffers, copying
from statekeep.snapshot.arrays import Piece
from statekeep.snapshot.boxes import Box, Shape
from statekeep.snapshot.dtypes import DType
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.files import Reader


def read(reader: Reader, verify: bool) -> Snapshot:
    """Parse and check the header. The arrays are read later, from `reader`, which must stay open."""
    file, contents = DataFile.parse(reader, verify)

    def opened() -> tuple[DataFile, Reader]:
        return file, reader

    def pieces(_: int, name: str, dtype: DType, shape: Shape) -> tuple[Piece]:
        size = math.prod(shape) * dtype.itemsize
        file.locate(name, size)
        return (BlockPiece(opened, name, size, None),)

    with parsing(reader.name):
        snapshot = manifest.to_snapshot(contents, reader.name, pieces)
    snapshot.identity = file.checksum
    return snapshot


class _Encoding(NamedTuple):
    codec: Codec
    edges: list[int]
    """Where each stored block starts in the tensor, and where the last one ends."""
    record: manifest.EncodingRecord


class DataFile:
    """Where each tensor's blocks lie, and what they must hash to."""

    def __init__(self, name: str, checksum: str, contents: manifest.FileManifest, verify: bool) -> None:
        self.name, self.checksum, self.verify = name, checksum, verify
        self.block_size = contents.block_size
        self.hashes = bytes.fromhex(contents.hashes)
        self.tensors: dict[str, tuple[int, int, int]] = {}
        """Each tensor's offset in the file, its size once decoded, and the number of its first block."""
        self.encodings: dict[str, _Encoding] = {}
        """For the tensors that went through a codec."""

    @classmethod
    def parse(cls, reader: Reader, verify: bool) -> "tuple[DataFile, manifest.FileManifest]":
        header = container.read_header(reader)
        checksum = HEADER_CHECKSUM.check(header, reader.name)
        with parsing(reader.name):
            metadata, table = container.split(header)
            contents = manifest.decode(metadata[MANIFEST_KEY], manifest.FileManifest, reader.name)
            file = cls(reader.name, checksum, contents, verify)
            block = 0
            for name, info in container.tensors(table, reader.size - len(header)).items():
                start, end = info.data_offsets
                size = end - start
                if (record := contents.encodings.get(name)) is not None:
                    file.encodings[name], size = file._encoding(name, record, size), record.size
                file.tensors[name] = (len(header) + start, size, block)
                block += -(-size // file.block_size)
            if len(file.hashes) != 16 * block:
                raise ValueError("its hashes do not match its blocks in number")
        return file, contents

    def _encoding(self, name: str, record: manifest.EncodingRecord, stored_size: int) -> _Encoding:
        if (codec := codecs.for_reading(record.codec, record.width)) is None:
            raise FormatError(
                f"{self.name}: {printable(name)} uses the codec {record.codec!r}, which is new to this "
                "statekeep. Upgrade it."
            )
        edges = [0, *itertools.accumulate(record.lengths)]
        if edges[-1] != stored_size or len(record.lengths) != -(-record.size // self.block_size):
            raise ValueError(f"the blocks of {name} do not add up")
        return _Encoding(codec, edges, record)

    def locate(self, name: str, size: int) -> tuple[int, int, int]:
        """The tensor's row in `tensors`. It is damage if the file lacks the tensor, or holds another size."""
        row = self.tensors.get(name)
        if row is None or row[1] != size:
            raise damaged(self.name, f"it does not hold the {size:,} bytes of {name}")
        return row

    def content_hashes(self, name: str) -> bytes:
        """The hashes of a tensor's blocks as they were in memory."""
        if name in self.encodings:
            return bytes.fromhex(self.encodings[name].record.unencoded_hashes)
        _, size, first = self.tensors[name]
        return self.hashes[16 * first : 16 * (first + -(-size // self.block_size))]

    def stored_blocks(self) -> Iterator[tuple[str, int, int]]:
        """Each block's tensor, its offset in the file and its stored length, in the order of the file."""
        for name, (start, size, _) in self.tensors.items():
            edges = self.encodings[name].edges if name in self.encodings else [*range(0, size, self.block_size), size]
            yield from ((name, start + low, high - low) for low, high in itertools.pairwise(edges))

    def check(self, name: str, block: int, digest: bytes) -> None:
        if digest != self.hashes[16 * block : 16 * block + 16]:
            raise damaged(self.name, f"{name} does not match its checksum")

    def read_block(self, reader: Reader, name: str, number: int, out: memoryview) -> None:
        """Fill `out`, which is as long as the decoded block."""
        start, _, first = self.tensors[name]
        if (encoding := self.encodings.get(name)) is None:
            self._read_checked(reader, start + number * self.block_size, out, name, first + number)
            return
        low, high = encoding.edges[number : number + 2]
        with buffers.scratch(high - low) as encoded:
            self._read_checked(reader, start + low, encoded, name, first + number)
            with parsing(f"{self.name}: {printable(name)}"):
                if encoding.codec.decode(encoded, out) != len(out):
                    raise ValueError("a block decodes to less than its declared size")

    def _read_checked(self, reader: Reader, offset: int, out: memoryview, name: str, block: int) -> None:
        if not self.verify:
            reader.read_into(offset, out)
            return
        hasher = xxh3_128()
        reader.read_and_observe(offset, out, hasher.update)
        self.check(name, block, hasher.digest())


class BlockPiece(Piece):
    """One tensor of a statekeep file. `opened` gives the file, which a folder opens only when it is needed."""

    __slots__ = ("name", "opened", "size")

    def __init__(self, opened: Callable[[], tuple[DataFile, Reader]], name: str, size: int, box: Box | None) -> None:
        self.opened, self.name, self.size, self.box = opened, name, size, box

    def check(self) -> None:
        self.opened()[0].locate(self.name, self.size)

    def read_into(self, offset: int, out: memoryview) -> None:
        file, reader = self.opened()
        file.locate(self.name, self.size)
        end = offset + len(out)
        for number in range(offset // file.block_size, -(-end // file.block_size)):
            low = number * file.block_size
            high = min(low + file.block_size, self.size)
            if offset <= low and high <= end:
                file.read_block(reader, self.name, number, out[low - offset : high - offset])
                continue
            with buffers.scratch(high - low) as block:
                file.read_block(reader, self.name, number, block)
                first, last = max(low, offset), min(high, end)
                copying.copy(out[first - offset : last - offset], block[first - low : last - low])

    @contextlib.contextmanager
    def read_temporary(self, offset: int, size: int) -> Iterator[memoryview]:
        file, reader = self.opened()
        start, _, first = file.locate(self.name, self.size)
        number, skipped = divmod(offset, file.block_size)
        if skipped or size != min(file.block_size, self.size - offset) or self.name in file.encodings:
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
            for name, block, out in checks if file.verify else ():
                file.check(name, block, xxh3_128_digest(out))
