"""Read the tensors that a bundle's index lists."""

import dataclasses
import math
import threading

import numpy as np

from statekeep.errors import FormatError, damaged, missing_file
from statekeep.formats.base import Source
from statekeep.formats.common.pieces import FilePiece, OffsetPiece
from statekeep.formats.common.protobuf import BYTES, Field, Scanner
from statekeep.formats.common.unread import tail, warn_of_unread
from statekeep.formats.tensorflow import index
from statekeep.snapshot import boxes, dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, Piece, check_shape
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.tree import Node, Snapshot
from statekeep.storage.base import Path
from statekeep.storage.files import Reader

_DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    8: "complex64",
    9: "int64",
    10: "bool",
    11: "int8",
    12: "uint8",
    13: "int32",
    14: "bfloat16",
    15: "int16",
    16: "uint16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
    24: "float8_e5m2",
    25: "float8_e4m3fn",
}
"""By TensorFlow's numbers. Its quantized types are read as their integers."""

_STRING = 7
_OBJECT_GRAPH = b"_CHECKPOINTABLE_OBJECT_GRAPH"
_VARIABLE = "/.ATTRIBUTES/VARIABLE_VALUE"


@dataclasses.dataclass
class _Entry:
    dtype: int = 0
    shape: list[int] = dataclasses.field(default_factory=list)
    shard: int = 0
    offset: int = 0
    size: int = 0
    crc: bytes = bytes(4)
    slices: list[list[tuple[int, int]]] = dataclasses.field(default_factory=list)
    """Each has a start and a length for each axis."""


def recognises(source: Source) -> bool:
    # The first key is empty, and its value starts with the number of data files.
    looks_cut = source.place.name.endswith(".index") and source.head[:2] == b"\0\0" and source.head[3:4] == b"\x08"
    return index.is_table(source.reader) or looks_cut


def read(source: Source) -> Snapshot:
    return _Bundle(source).snapshot()


class _Bundle:
    def __init__(self, source: Source) -> None:
        self._source, self._scanner = source, Scanner(source.reader)
        self._table = index.read(self._scanner, verify=source.verify)
        header = {field.number: field for field in self._scanner.fields(*self._table[b""])}
        if header[1].wire == BYTES:
            raise FormatError(f"{source.name} is in TensorFlow's first format. Save it again with TensorFlow 2.")
        if 2 in header and header[2].value:
            raise FormatError(f"{source.name} is a big-endian TensorFlow checkpoint, which statekeep does not read.")
        self._shard_count = header[1].value
        self._shards: dict[int, Reader] = {}

    def snapshot(self) -> Snapshot:
        items, unread = {}, []
        for key in [key for key in self._table if key[:1] not in (b"", b"\0") and key != _OBJECT_GRAPH]:
            name, entry = key.decode(errors="backslashreplace"), self._entry(key)
            if (short := name.removesuffix(_VARIABLE)).encode() not in self._table:
                name = short
            if entry.dtype in _DTYPES:
                items[name] = self._joined(name, key, entry) if entry.slices else self._array(name, entry)
            elif entry.dtype == _STRING and not entry.slices:
                items[name] = self._text(name, entry)
            else:
                unread.append((name, f"of TensorFlow's type {entry.dtype}"))
        warn_of_unread(self._source.name, [*unread, *self._tails()])
        return Snapshot(trees.from_containers(items), checksummed=True)

    def _tails(self) -> list[tuple[str, str]]:
        ends = dict.fromkeys(self._shards, 0)
        for entry in (self._entry(key) for key in self._table if key):
            ends[entry.shard] = max(ends.get(entry.shard, 0), entry.offset + entry.size)
        return [row for at, file in self._shards.items() for row in tail(file.size, ends[at], f"its data file {at}")]

    def _numbers(self, message: Field) -> dict[int, int]:
        return {field.number: field.value for field in self._scanner.inside(message)}

    def _entry(self, key: bytes) -> _Entry:
        entry, scanner = _Entry(), self._scanner
        for field in scanner.fields(*self._table[key]):
            if field.number == 2:
                entry.shape = [self._numbers(axis).get(1, 0) for axis in scanner.inside(field) if axis.number == 2]
            elif field.number == 6:
                entry.crc = scanner.bytes(field.start, field.start + 4)
            elif field.number == 7:
                extents = map(self._numbers, scanner.inside(field))
                entry.slices.append([(extent.get(1, 0), extent.get(2, -1)) for extent in extents])
            elif attribute := {1: "dtype", 3: "shard", 4: "offset", 5: "size"}.get(field.number):
                setattr(entry, attribute, field.value)
        return entry

    def _data_file(self, entry: _Entry) -> Reader:
        source, place = self._source, self._source.place
        if not isinstance(place, Path):
            raise FormatError(f"{source.name} is the index of a TensorFlow checkpoint. Name it by its path.")
        if entry.shard not in self._shards:
            name = f"{place.name.removesuffix('.index')}.data-{entry.shard:05d}-of-{self._shard_count:05d}"
            try:
                self._shards[entry.shard] = source.resources.enter_context((place.parent / name).open())
            except FileNotFoundError:
                raise missing_file(source.name, name) from None
        self._shards[entry.shard].check_range(entry.offset, entry.size)
        return self._shards[entry.shard]

    def _array(self, name: str, entry: _Entry) -> Array:
        dtype, reader = dtypes.parse(_DTYPES[entry.dtype]), self._data_file(entry)
        shape = check_shape(entry.shape, dtype)
        if math.prod(shape) * dtype.itemsize != entry.size:
            raise ValueError(f"{name} has the shape {shape} and {entry.size:,} bytes")
        is_checked = self._source.verify
        return Array(
            dtype, shape, (_CheckedPiece(reader, entry, name) if is_checked else FilePiece(reader, entry.offset),)
        )

    def _joined(self, name: str, key: bytes, entry: _Entry) -> Array:
        dtype = dtypes.parse(_DTYPES[entry.dtype])
        shape, parts = check_shape(entry.shape, dtype), {}
        for extents in entry.slices:
            if (part := self._array(name, self._entry(index.slice_key(key, extents)))).dtype != dtype:
                raise ValueError(f"the parts of {name} differ in dtype")
            if part.nbytes:
                parts[Box(tuple(start for start, _ in extents), part.shape)] = part.pieces[0]
        if not boxes.tiles(shape, list(parts)):
            raise FormatError(f"{self._source.name} has parts of {name} that do not make it up. Save all of it.")
        return Array(dtype, shape, tuple(OffsetPiece(piece, 0, box) for box, piece in parts.items()))

    def _text(self, name: str, entry: _Entry) -> Node:
        """The lengths come first, then their checksum, and then the strings. What is not UTF-8 stays bytes."""
        scanner = Scanner(reader := self._data_file(entry))
        offset, end, lengths = entry.offset, entry.offset + entry.size, []
        for _ in range(math.prod(shape := check_shape(entry.shape, dtypes.UINT8))):
            length, offset = scanner.varint(offset, end)
            lengths.append(length)
        if offset + 4 + sum(lengths) != end:
            raise ValueError(f"the strings of {name} do not fill its bytes")
        data = scanner.bytes(offset, end)
        sizes = b"".join(length.to_bytes(4 if length < 1 << 32 else 8, "little") for length in lengths)
        if self._source.verify and index.Crc(reader.name).update(sizes + data).digest() != entry.crc:
            raise damaged(reader.name, f"{name} does not match its CRC")
        strings, at = np.empty(len(lengths), object), 4
        for number, length in enumerate(lengths):
            strings[number], at = _decoded(data[at : at + length]), at + length
        return strings.reshape(shape).tolist() if lengths else []


def _decoded(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


class _CheckedPiece(Piece):
    """One CRC covers all of it. So if the first read is of a part, all of it is read for the check."""

    __slots__ = ("_entry", "_is_checked", "_lock", "_name", "_reader")

    def __init__(self, reader: Reader, entry: _Entry, name: str) -> None:
        self.box, self._reader, self._entry, self._name = None, reader, entry, name
        self._is_checked, self._lock = False, threading.Lock()

    def read_into(self, offset: int, out: memoryview) -> None:
        reader, entry = self._reader, self._entry
        reader.read_into(entry.offset + offset, out)
        with self._lock:
            if not self._is_checked:
                crc, whole = (
                    index.Crc(reader.name),
                    Array(dtypes.UINT8, (entry.size,), (FilePiece(reader, entry.offset),)),
                )
                for block in [out] if len(out) == entry.size else whole.blocks():
                    crc.update(block)
                if crc.digest() != entry.crc:
                    raise damaged(reader.name, f"{self._name} does not match its CRC")
                self._is_checked = True
