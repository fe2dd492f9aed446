"""Read a MindSpore checkpoint: a run of protobuf records, walked by their lengths."""

import dataclasses
import functools
import math
import re
import zlib

from statekeep.errors import FormatError, damaged, printable
from statekeep.formats.base import Source
from statekeep.formats.common import protobuf
from statekeep.formats.common.pieces import SegmentsPiece
from statekeep.formats.common.protobuf import Field, Scanner
from statekeep.formats.mindspore import encryption
from statekeep.runtime import buffers
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array, check_shape
from statekeep.snapshot.tree import Branch, Node, Snapshot
from statekeep.storage.files import Reader

DTYPES = {
    **{f"{stem}{bits}": f"{stem.lower()}{bits}" for stem in ("Int", "UInt") for bits in (8, 16, 32, 64)},
    **{f"Float{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BFloat16": "bfloat16",
    "Bool": "bool",
}
_READ_TOO = {
    **{f"Uint{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "Int4": "int8",
    "Complex64": "complex64",
    "Complex128": "complex128",
}
_TRAILER = 17
_START = re.compile(rb"\x0a[\x80-\xff]{0,9}[\x00-\x7f]\x0a")


@dataclasses.dataclass
class _Tensor:
    dims: list[int]
    type: str
    segments: list[tuple[int, int]]


def starts_with_record(reader: Reader) -> bool:
    if not _START.match(reader.read(0, min(16, reader.size))):
        return False
    scanner = Scanner(reader, clip=True)
    try:
        return [field.number for field in scanner.inside(scanner.field(0, reader.size))] in (
            [1],
            [1, 2],
            [1, 3],
        )
    except ValueError:
        return False


def recognises(source: Source) -> bool:
    return source.head[:4] in encryption.MODES or starts_with_record(source.reader)


def read(source: Source) -> Snapshot:
    reader, snapshot = source.reader, Snapshot(None)
    if source.head[:4] in encryption.MODES:
        reader = encryption.Decrypted(source.reader, source.key)
        if not starts_with_record(reader):
            raise encryption.wrong_key(source.name)
        snapshot.checksummed, snapshot.is_encrypted = reader.authenticated, True
    scanner, offset, previous = Scanner(reader), 0, None
    tensors: dict[str, _Tensor] = {}
    while offset < reader.size:
        if reader.size - offset == _TRAILER and (trailer := scanner.bytes(offset, reader.size)).startswith(b"crc_num"):
            snapshot.checksummed = True
            if source.verify:
                snapshot.check = functools.partial(_check_crc, reader, offset, int.from_bytes(trailer[7:], "big"))
            break
        field = scanner.field(offset, reader.size)
        offset = field.end
        if field.number == 2:
            snapshot.metadata["model_type"] = scanner.text(field)
        elif field.number == 1:
            name, tensor = _record(scanner, field)
            if name == previous:  # The next slice of a large tensor.
                tensors[name].segments += tensor.segments
            else:
                tensors[name] = tensor
            previous = name
    snapshot.tree = Branch("dict", {name: _leaf(reader, name, tensor) for name, tensor in tensors.items()})
    return snapshot


def _record(scanner: Scanner, record: Field) -> tuple[str, _Tensor]:
    name, tensor = "", _Tensor([], "", [])
    for part in scanner.inside(record):
        if part.number == 1:
            name = scanner.text(part)
        elif part.number == 3:
            raise FormatError(
                f"{scanner.reader.name}: {printable(name)} is a MapParameter, which statekeep does not read."
            )
        for field in scanner.inside(part) if part.number == 2 else ():
            if field.number == 1:
                tensor.dims += scanner.integers(field)
            elif field.number == 2:
                tensor.type = scanner.text(field)
            elif field.number == 3 and field.wire == protobuf.BYTES:
                tensor.segments = [(field.start, field.end - field.start)]
    return name, tensor


def _leaf(reader: Reader, name: str, tensor: _Tensor) -> Node:
    size = sum(length for _, length in tensor.segments)
    if tensor.type == "str":
        return b"".join(reader.read(*segment) for segment in tensor.segments).decode("utf-32-le").rstrip("\0")
    if (known := DTYPES.get(tensor.type) or _READ_TOO.get(tensor.type)) is None:
        raise ValueError(f"{name} has the unknown type {tensor.type!r}")
    dtype = dtypes.parse(known)
    shape = () if tensor.dims == [0] and size else check_shape(tensor.dims, dtype)  # Old scalars have dims [0].
    if math.prod(shape) * dtype.itemsize != size:
        raise ValueError(f"it is cut short or broken: {name} has {size:,} bytes, which do not fit its shape {shape}")
    return Array(dtype, shape, (SegmentsPiece(reader, tensor.segments),))


def _check_crc(reader: Reader, size: int, expected: int) -> None:
    crc = 0
    for at in range(0, size, BLOCK):
        with buffers.scratch(min(BLOCK, size - at)) as block:
            reader.read_into(at, block)
            crc = zlib.crc32(block, crc)
    if crc != expected:
        raise damaged(reader.name, "it does not match its CRC, which covers all entries at once")
