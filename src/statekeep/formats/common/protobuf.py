"""The protobuf wire format. The official runtime copies whole messages and stops at 2 GiB; we need offsets."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from statekeep.formats.common.pieces import SegmentsPiece
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot.arrays import Piece, bytes_of
from statekeep.snapshot.dtypes import NDArray
from statekeep.storage.files import Reader

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5

_WINDOW = 16 << 10
_MAX_TEXT = 1 << 20


class Field(NamedTuple):
    number: int
    wire: int
    value: int
    """A varint's value, or how many times a fixed-width field repeats with nothing between."""
    start: int
    """The offset of its content."""
    end: int


class Scanner:
    def __init__(self, reader: Reader, *, clip: bool = False) -> None:
        """With `clip`, a field may run past its message's end: for recognising a file that is cut."""
        self.reader, self._clip = reader, clip
        self._window, self._start = bytearray(), 0

    def _at(self, offset: int, size: int) -> int:
        """Bring a range into the window, as far as the file goes, and return its index there."""
        if offset < self._start or min(offset + size, self.reader.size) > self._start + len(self._window):
            self._window = self.reader.read(offset, min(max(size, _WINDOW), self.reader.size - offset))
            self._start = offset
        return offset - self._start

    def bytes(self, start: int, end: int) -> bytes:
        self.reader.check_range(start, end - start)
        at = self._at(start, end - start)
        return bytes(self._window[at : at + end - start])

    def text(self, field: Field) -> str:
        if field.wire != BYTES or field.end - field.start > _MAX_TEXT:
            raise ValueError(f"field {field.number} at byte {field.start:,} is not a name")
        return self.bytes(field.start, field.end).decode(errors="backslashreplace")

    def varint(self, offset: int, end: int) -> tuple[int, int]:
        """The value, and the offset after it."""
        at, value = self._at(offset, 10), 0
        for count in range(min(10, end - offset)):
            byte = self._window[at + count]
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value, offset + count + 1
        raise ValueError(f"it is cut short or broken at byte {offset:,}")

    def fields(self, start: int, end: int) -> Iterator[Field]:
        while start < end:
            field = self.field(start, end)
            yield field
            start = field.end

    def inside(self, field: Field) -> Iterator[Field]:
        if field.wire != BYTES:
            raise ValueError(f"field {field.number} at byte {field.start:,} is not a message")
        return self.fields(field.start, field.end)

    def field(self, offset: int, end: int) -> Field:
        key, start = self.varint(offset, end)
        number, wire, value = key >> 3, key & 7, 0
        if wire == VARINT:
            value, stop = self.varint(start, end)
        elif wire == BYTES:
            size, start = self.varint(start, end)
            stop = start + size
        elif wire in (FIXED32, FIXED64):
            stride = start - offset + (4 if wire == FIXED32 else 8)
            value = self._repeats(offset, end, stride) if start - offset == 1 else 1
            stop = offset + stride * value
        else:
            number = stop = 0
        if not number:
            raise ValueError(f"byte {offset:,} does not start a field")
        if stop > end and not self._clip:
            raise ValueError(f"it is cut short: a field at byte {offset:,} needs {stop - end:,} more bytes")
        return Field(number, wire, value, start, min(stop, end))

    def _repeats(self, offset: int, end: int, stride: int) -> int:
        """Old files give each float a tag of its own, and have millions."""
        key, count, step = self.bytes(offset, offset + 1)[0], 0, 16
        while step := min(step, (end - offset) // stride - count):
            first = offset + count * stride
            others = np.flatnonzero(np.frombuffer(self.bytes(first, first + step * stride), np.uint8)[::stride] != key)
            if len(others):
                return count + int(others[0])
            count, step = count + step, min(step * 16, BLOCK // stride)
        return max(count, 1)

    def integers(self, field: Field) -> list[int]:
        """A few repeated varints, packed or not, as signed 64-bit numbers."""
        values, offset = [field.value] if field.wire == VARINT else [], field.start
        while field.wire == BYTES and offset < field.end:
            value, offset = self.varint(offset, field.end)
            values.append(value)
            if len(values) > 1024:
                raise ValueError(f"field {field.number} at byte {field.start:,} has too many numbers")
        return [value - (1 << 64) if value >= 1 << 63 else value for value in values]


class Floats:
    """A repeated float or double field, packed or not, in any number of runs."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._runs: list[Field] = []
        self.count = 0

    def add(self, field: Field) -> None:
        packed = field.wire == BYTES and (field.end - field.start) % self._width == 0
        if not packed and field.wire != (FIXED32 if self._width == 4 else FIXED64):
            raise ValueError(f"field {field.number} at byte {field.start:,} does not hold whole floats")
        self.count += (field.end - field.start) // self._width if packed else field.value
        self._runs.append(field)

    def piece(self, reader: Reader) -> Piece:
        segments = [
            (run.start, run.end - run.start) if run.wire == BYTES else (run.start, run.value * self._width)
            for run in self._runs
        ]
        tagged = {run.start for run in self._runs if run.wire != BYTES and run.value > 1}
        return _Untagging(reader, segments, tagged, self._width) if tagged else SegmentsPiece(reader, segments)


class _Untagging(SegmentsPiece):
    """In the runs that start at `tagged`, one byte lies between each number and the next."""

    __slots__ = ("_tagged", "_width")

    def __init__(self, reader: Reader, segments: list[tuple[int, int]], tagged: set[int], width: int) -> None:
        super().__init__(reader, segments)
        self._tagged, self._width = tagged, width

    def read_segment(self, start: int, offset: int, out: memoryview) -> None:
        if start not in self._tagged:
            super().read_segment(start, offset, out)
            return
        width = self._width
        first, skipped = divmod(offset, width)
        count = -(-(skipped + len(out)) // width)
        data = self._reader.read(start + first * (width + 1) - 1, count * (width + 1))
        values = np.frombuffer(data, np.uint8).reshape(count, -1)[:, 1:]
        out[:] = bytes_of(np.ascontiguousarray(values))[skipped : skipped + len(out)]


def decode_varints(data: bytes | bytearray) -> NDArray:
    raw = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(raw < 0x80)
    starts = np.concatenate([[0], ends + 1])[:-1].astype(np.int64)
    values = np.zeros(len(ends), np.uint64)
    for byte in range(10):
        longer = starts + byte <= ends
        values[longer] |= (raw[starts[longer] + byte] & 0x7F).astype(np.uint64) << np.uint64(7 * byte)
    return values.view(np.int64)


def encode_varints(values: NDArray) -> bytes:
    shifted = values.astype(np.int64).view(np.uint64).reshape(-1, 1) >> np.arange(0, 70, 7, dtype=np.uint64)
    groups = (shifted & np.uint64(0x7F)).astype(np.uint8)
    groups[:, :-1] |= (shifted[:, 1:] != 0).astype(np.uint8) << 7
    used = shifted != 0
    used[:, 0] = True
    return bytes(groups[used])


def varint(value: int) -> bytes:
    value &= (1 << 64) - 1
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def integer(number: int, value: int) -> bytes:
    return varint(number << 3 | VARINT) + varint(value)


def message(number: int, start: bytes, more: int = 0) -> bytes:
    """A length-delimited field whose content is `start` and then `more` bytes that the caller writes."""
    return varint(number << 3 | BYTES) + varint(len(start) + more) + start
