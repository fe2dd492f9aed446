"""The safetensors container: a length, a JSON table of tensors, and their bytes with no gaps.

A statekeep file is one of these, and so is an ordinary safetensors file.
"""

import functools
import math
import re
from collections.abc import Mapping

import msgspec

from statekeep.errors import UnsupportedValueError, damaged
from statekeep.runtime.buffers import PAGE, SECTOR
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.dtypes import DType
from statekeep.snapshot.schedule import SMALL
from statekeep.storage.files import Reader

MAX_HEADER = 100_000_000
METADATA = "__metadata__"

DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {name: code for code, name in DTYPES.items()}
_BITS = {
    code: int(digits[0]) if (digits := re.search(r"\d+", code)) else 8 for code in (*DTYPES, "F4", "F6_E2M3", "F6_E3M2")
}


@functools.lru_cache(maxsize=256)
def code_of(dtype: DType) -> str | None:
    return _CODES.get(dtypes.name_of(dtype))


class TensorInfo(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_decode_info = msgspec.json.Decoder(TensorInfo).decode


def read_header(reader: Reader) -> bytearray:
    """The length prefix and the header."""
    length = int.from_bytes(reader.read(0, 8), "little")
    if length > MAX_HEADER:
        raise damaged(reader.name, f"its header claims {length:,} bytes, and the limit is {MAX_HEADER:,}")
    if length + 8 > reader.size:
        raise damaged(reader.name, f"it is cut short inside its header, at {reader.size:,} of {length + 8:,} bytes")
    return reader.read(0, 8 + length)


def split(header: bytearray) -> tuple[dict[str, str], dict[str, msgspec.Raw]]:
    """The metadata, and the table of tensors still undecoded."""
    table = msgspec.json.decode(memoryview(header)[8:], type=dict[str, msgspec.Raw])
    return msgspec.json.decode(table.pop(METADATA, b"{}"), type=dict[str, str] | None) or {}, table


def tensors(table: dict[str, msgspec.Raw], available: int) -> dict[str, TensorInfo]:
    """The tensors in the order of their bytes. ValueError unless they fill the data exactly."""
    found = [(name, _decode_info(raw)) for name, raw in table.items()]
    found.sort(key=lambda item: item[1].data_offsets)
    position = 0
    for name, info in found:
        start, end = info.data_offsets
        if start != position or end < start:
            raise ValueError(f"{name} starts at byte {start:,} of the data, and should at {position:,}")
        if end > available:
            raise ValueError(f"it is cut short inside {name}, which needs {end - available:,} more bytes")
        bits = _BITS.get(info.dtype)
        if bits and (len(info.shape) > 64 or math.prod(info.shape) * bits != 8 * (end - start)):
            raise ValueError(f"the shape of {name} does not fit its {end - start:,} bytes")
        position = end
    if position != available:
        raise ValueError(f"it has {available - position:,} stray bytes after its last entry")
    return dict(found)


def to_json(value: object, where: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError as error:
        raise UnsupportedValueError(f"{where}: the name {error.object!a} is not valid Unicode.") from None


def encode_table(table: Mapping[str, TensorInfo], where: object) -> bytes:
    if METADATA in table:
        raise UnsupportedValueError(f"{where}: safetensors reserves the name {METADATA}. Rename that array.")
    return to_json(table, where)


def encode(metadata: Mapping[str, str], table: bytes, where: object) -> bytes:
    """The header, unpadded. `table` is what `encode_table` gave."""
    header = to_json({METADATA: metadata}, where)
    if table != b"{}":
        header = b",".join([header[:-1], table[1:]])
    if len(header) > MAX_HEADER - 2 * PAGE:
        raise UnsupportedValueError(
            f"{where}: names and plain values take {len(header):,} bytes, and the limit is {MAX_HEADER:,}. "
            "Store long lists of numbers as arrays."
        )
    return header


def framed(header: bytes, size: int) -> bytearray:
    """The length prefix, the header and its padding: `size` bytes in all."""
    return bytearray((size - 8).to_bytes(8, "little") + header.ljust(size - 8))


def packing_order(array: Array) -> tuple[bool, int, bool]:
    """Whole sectors first, which keeps them in step with memory for direct I/O.

    Then the widest first, which aligns every array; then small before large, so that one read gets many.
    """
    width = array.dtype.itemsize
    return array.nbytes % SECTOR != 0, -(width & -width), array.nbytes >= SMALL
