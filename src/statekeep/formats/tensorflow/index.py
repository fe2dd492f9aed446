"""The index of a bundle. It is a table as LevelDB has them: sorted keys in blocks, each with a checksum."""

from collections.abc import Iterator

from statekeep.errors import FormatError, require
from statekeep.formats.common.protobuf import Scanner
from statekeep.storage.files import Reader

_FOOTER, _TRAILER = 48, 5
_MAGIC = bytes.fromhex("57fb808b247547db")
_MOST_KEY_BYTES = 256 << 20
"""Each key is stored as a change to the last, so a small file could declare any number."""


class Crc:
    """CRC32C, masked as TensorFlow stores it."""

    def __init__(self, where: str) -> None:
        purpose = f"{where} is a TensorFlow checkpoint, and checking it"
        self._extend, self._value = require("google_crc32c", extra="tensorflow", purpose=purpose).extend, 0

    def update(self, data: bytes | bytearray | memoryview) -> "Crc":
        self._value = self._extend(self._value, bytes(data))
        return self

    def digest(self) -> bytes:
        return (((self._value >> 15 | self._value << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def is_table(reader: Reader) -> bool:
    return reader.size >= _FOOTER and reader.read(reader.size - len(_MAGIC), len(_MAGIC)) == _MAGIC


def read(scanner: Scanner, *, verify: bool) -> dict[bytes, tuple[int, int]]:
    """By key, where each value starts and ends."""
    size, found, key_bytes = scanner.reader.size, {}, 0
    if not is_table(scanner.reader):
        raise ValueError("it is cut short: the end of a TensorFlow index is missing")
    (_, _, *blocks), _ = _varints(scanner, size - _FOOTER, size, 4)
    for _, start, end in list(_block(scanner, blocks, verify)):
        for key, *value in _block(scanner, _varints(scanner, start, end, 2)[0], verify):
            if key in found or (key_bytes := key_bytes + len(key)) > _MOST_KEY_BYTES:
                raise ValueError("its keys repeat, or are too long")
            found[key] = value[0], value[1]
    return found


def _varints(scanner: Scanner, offset: int, end: int, count: int) -> tuple[list[int], int]:
    values = []
    for _ in range(count):
        value, offset = scanner.varint(offset, end)
        values.append(value)
    return values, offset


def _block(scanner: Scanner, handle: list[int], verify: bool) -> Iterator[tuple[bytes, int, int]]:
    where, offset, size = scanner.reader.name, *handle
    data = scanner.bytes(offset, offset + size + _TRAILER)
    if verify and Crc(where).update(data[:-4]).digest() != data[-4:]:
        raise ValueError(f"its block at byte {offset:,} does not match its CRC")
    if data[size]:
        raise FormatError(f"{where} is a TensorFlow table with compressed blocks. Save it again with TensorFlow 2.")
    restarts = int.from_bytes(data[size - 4 : size], "little")
    key, end = b"", offset + size - 4 * (restarts + 1)
    while offset < end:
        (shared, more, value_size), start = _varints(scanner, offset, end, 3)
        if (offset := start + more + value_size) > end:
            raise ValueError(f"its entry at byte {start:,} runs past its block")
        key = key[:shared] + scanner.bytes(start, start + more)
        yield key, start + more, offset


def slice_key(name: bytes, extents: list[tuple[int, int]]) -> bytes:
    """Of a part of a partitioned variable, in TensorFlow's ordered code. A length of -1 is the whole axis."""
    numbers = b"".join(_signed(number) for extent in extents for number in extent)
    return b"\0" + name + b"\0\1" + (bytes([1, len(extents)]) if extents else b"\0") + numbers


def _signed(number: int) -> bytes:
    size = (max(number, ~number).bit_length() + 7) // 7
    return (number % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size, "big")
