"""Flax's msgpack files. The msgpack libraries copy whole arrays, and we need their offsets."""

import math
import re
import struct
from typing import Any, NamedTuple

from statekeep.errors import FormatError, printable
from statekeep.formats.base import Source
from statekeep.formats.common.pieces import SegmentsPiece
from statekeep.formats.common.unread import tail, warn_of_unread
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, check_shape
from statekeep.snapshot.tree import Snapshot

# It has no mark of its own. This is a map whose first key is a word or a small number, or else one array.
_START = re.compile(
    rb"([\x81-\x8f]|\xde..|\xdf\0...)(\xa1[ -~]|([\xa2-\xbf]|\xd9.)[ -~\x80-\xff]{2}|[\0\1][\x80-\x8f\xc7-\xc9])"
    rb"|(\xc7.|\xc8..|\xc9....)\x01\x93",
    re.DOTALL,
)

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(enumerate("fdBHIQbhiq", 0xCA))
_COUNTED = {
    first + at: (kind, code)
    for kind, first, codes in (
        ("bytes", 0xC4, "BHI"),
        ("extension", 0xC7, "BHI"),
        ("text", 0xD9, "BHI"),
        ("list", 0xDC, "HI"),
        ("map", 0xDE, "HI"),
    )
    for at, code in enumerate(codes)
}
"""By their first byte, the types that a count follows, and that count's code in `struct`."""

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"


class _Range(NamedTuple):
    offset: int
    size: int


def recognises(source: Source) -> bool:
    return starts(source.head)


def starts(head: bytes) -> bool:
    return bool(_START.match(head))


def read(source: Source) -> Snapshot:
    parser = _Parser(source)
    tree = trees.from_containers(parser.value())
    warn_of_unread(source.name, tail(source.reader.size, parser.stream.tell(), "its msgpack data"))
    return Snapshot(tree)


class _Parser:
    def __init__(self, source: Source) -> None:
        self._reader, self.stream = source.reader, source.reader.stream()
        self._ranges: dict[Array, _Range] = {}

    def _read(self, size: int) -> bytes:
        self._reader.check_range(self.stream.tell(), size)
        return self.stream.read(size)

    def _number(self, code: str) -> Any:
        return struct.unpack(">" + code, self._read(struct.calcsize(">" + code)))[0]

    def _header(self) -> tuple[str, Any]:
        """A type and its count, or "value" and the value."""
        first = self._read(1)[0]
        if first < 0x80 or first >= 0xE0:
            return "value", first - (256 if first >= 0xE0 else 0)
        if first < 0xC0:
            return ("text", first & 31) if first >= 0xA0 else ("list" if first >= 0x90 else "map", first & 15)
        if first in _CONSTANTS:
            return "value", _CONSTANTS[first]
        if first in _NUMBERS:
            return "value", self._number(_NUMBERS[first])
        if 0xD4 <= first <= 0xD8:
            return "extension", 1 << (first - 0xD4)
        if first not in _COUNTED:
            raise ValueError(f"byte {self.stream.tell() - 1:,} starts no msgpack value")
        return _COUNTED[first][0], self._number(_COUNTED[first][1])

    def value(self) -> Any:
        kind, count = self._header()
        if kind == "map":
            items = {self.value(): self.value() for _ in range(count)}
            return self._joined(items) if _CHUNKED in items else items
        if kind == "list":
            return [self.value() for _ in range(count)]
        if kind == "extension":
            return self._extension(count)
        if kind == "value":
            return count
        return self._read(count).decode() if kind == "text" else self._read(count)

    def _extension(self, size: int) -> Any:
        code, end = self._number("b"), self.stream.tell() + size
        if code not in (_ARRAY, _COMPLEX, _SCALAR):
            raise FormatError(f"{self._reader.name} is a msgpack file with extension type {code}, which is not Flax's.")
        value = complex(*self.value()) if code == _COMPLEX else self._array("scalar" if code == _SCALAR else "numpy")
        if self.stream.tell() != end:
            raise ValueError(f"the entry that ends at byte {end:,} has another size than it declares")
        return value

    def _array(self, kind: str) -> Array:
        header, shape, name, (stored_as, size) = self._header(), self.value(), self.value(), self._header()
        if header != ("list", 3) or stored_as != "bytes":
            raise ValueError("an array is not a shape, a dtype and bytes")
        try:
            dtype = dtypes.parse(name)
        except ValueError:
            message = f"{self._reader.name} has an array of dtype {printable(name)}, which statekeep does not read."
            raise FormatError(message) from None
        self._reader.check_range(offset := self.stream.tell(), size)
        self.stream.seek(offset + size)
        array = self._over([_Range(offset, size)], dtype, shape, kind)
        self._ranges[array] = _Range(offset, size)
        return array

    def _over(self, ranges: list[_Range], dtype: dtypes.DType, shape: Any, kind: str = "numpy") -> Array:
        shape, size = check_shape(shape, dtype), sum(each.size for each in ranges)
        if math.prod(shape) * dtype.itemsize != size:
            raise ValueError(f"an array of shape {shape} and dtype {dtypes.name_of(dtype)} has {size:,} bytes")
        return Array(dtype, shape, (SegmentsPiece(self._reader, list(ranges)),), kind)

    def _joined(self, items: dict[Any, Any]) -> Array:
        """Flax cuts an array of over 1 GiB into flat chunks."""
        shape, chunks = ([items[key][str(at)] for at in range(len(items[key]))] for key in ("shape", "chunks"))
        if len({chunk.dtype for chunk in chunks}) != 1:
            raise ValueError("an array's chunks differ in dtype")
        return self._over([self._ranges[chunk] for chunk in chunks], chunks[0].dtype, shape)
