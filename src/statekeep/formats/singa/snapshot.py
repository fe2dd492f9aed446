"""SINGA's `Snapshot`: a run of keyed TensorProto records, beside a text file that describes them."""

import contextlib
import math
import struct
from collections.abc import Iterable, Iterator

import numpy as np

from statekeep.errors import warn
from statekeep.formats.base import Source, refuse
from statekeep.formats.common import flat, protobuf
from statekeep.formats.common.flat import FlatValue
from statekeep.formats.common.pieces import LazyPiece, c_strides, view_of
from statekeep.formats.common.protobuf import Field, Scanner
from statekeep.native.destination import Destination
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array, Piece, check_shape
from statekeep.snapshot.dtypes import NDArray
from statekeep.snapshot.tree import Branch, Snapshot
from statekeep.storage.base import Path, exists_error

VERSION_KEY = "SINGA_VERSION"
CODES = {"float32": 0, "float16": 1, "int32": 2, "float64": 4}

_MAGIC = b"sg\1\0"
_DATA_FIELDS = {"float32": 4, "float64": 5, "int32": 6}
_INT32 = np.dtype("<i4")
_DEFAULT_BUFFER = 10 << 20


def recognises(source: Source) -> bool:
    return source.head.startswith(_MAGIC)


def data_file(path: Path, kind: str | None) -> Path | None:
    """A snapshot may be named by its `.desc` file, or by the prefix of its two files."""
    is_description = path.name.lower().endswith(".desc")
    if kind is not None and not is_description:
        return None
    prefix = path.name[: -len(".desc")] if is_description else path.name
    with contextlib.suppress(ValueError):
        for suffix in (".bin", ".model"):
            candidate = path.parent / (prefix + suffix)
            if candidate.kind() == "file" and candidate.read_bytes(2) == _MAGIC[:2]:
                return candidate
    return None


def read(source: Source) -> Snapshot:
    scanner, offset, arrays = Scanner(source.reader), 0, {}
    length = struct.Struct("<Q" if source.head[8:12] == bytes(4) else "<I")  # A 32-bit build's `size_t`.

    def framed(start: int) -> tuple[int, int]:
        (size,) = length.unpack(scanner.bytes(start, start + length.size))
        source.reader.check_range(start + length.size, size)
        return start + length.size, start + length.size + size

    while offset < source.reader.size:
        if scanner.bytes(offset, offset + 4) != _MAGIC:
            raise ValueError(f"byte {offset:,} does not start a record")
        key = Field(0, protobuf.BYTES, 0, *framed(offset + 4))
        name = scanner.text(key)
        start, offset = framed(key.end)
        if name in arrays:
            raise ValueError(f"it holds {name} twice")
        arrays[name] = _tensor(scanner, start, offset, name, source.name)
    version = arrays.get(VERSION_KEY)
    if version is None or version.shape != (1,):
        return Snapshot(Branch("dict", arrays))
    return Snapshot(Branch("dict", arrays), {VERSION_KEY: version.numpy().item()}, [VERSION_KEY])


def _tensor(scanner: Scanner, start: int, end: int, name: str, where: str) -> Array:
    numbers: dict[int, list[int]] = {1: [], 2: [0], 3: []}
    floats = {4: protobuf.Floats(4), 5: protobuf.Floats(8)}
    packed: list[Field] = []
    unpacked: list[int] = []
    for field in scanner.fields(start, end):
        if field.number in numbers:
            numbers[field.number] += scanner.integers(field)
        elif field.number in floats:
            floats[field.number].add(field)
        elif field.number == 6 and field.wire == protobuf.BYTES:
            packed.append(field)
        elif field.number == 6:
            unpacked += scanner.integers(field)
    kind = next((kind for kind in _DATA_FIELDS if CODES[kind] == numbers[2][-1]), None)
    if kind is None:
        raise ValueError(f"{name} has the data type {numbers[2][-1]}, which a snapshot cannot hold")
    dtype = dtypes.parse(kind)
    shape = check_shape(numbers[1], dtype)
    count = math.prod(shape)

    def integers() -> NDArray:
        runs = [protobuf.decode_varints(scanner.reader.read(run.start, run.end - run.start)) for run in packed]
        values = np.concatenate([*runs, np.array(unpacked, np.int64)]).astype(_INT32)
        if len(values) != count:
            raise ValueError(f"{name} has {len(values):,} values, and its shape {shape} needs {count:,}")
        return values

    if kind == "int32":
        fits = count <= len(unpacked) + sum(run.end - run.start for run in packed)
        piece: Piece = LazyPiece(integers, where)
    else:
        fits, piece = (
            floats[_DATA_FIELDS[kind]].count == count,
            floats[_DATA_FIELDS[kind]].piece(scanner.reader),
        )
    if not fits:
        raise ValueError(f"the values of {name} do not fit its shape {shape}")
    # Field 3 is a `transpose` flag up to 1.1.1, and the strides after that.
    order = numbers[3] if len(shape) > 1 else []
    strides = tuple(order) if len(order) > 1 else c_strides(shape[::-1])[::-1] if order == [1] else None
    return view_of(piece, count * dtype.itemsize, dtype, shape, where, strides=strides)


def as_tensor(entry: FlatValue, floats: tuple[str, ...]) -> Array:
    """An entry as SINGA can hold it: with dimensions, and with its integers in int32."""
    array = flat.numeric(entry, lambda dtype: dtypes.name_of(dtype) in floats or dtype.kind in "biu")
    if array.dtype.kind in "biu" and array.dtype != _INT32:
        for block in array.blocks():
            values = np.frombuffer(block, array.dtype)
            if int(values.min()) < -(1 << 31) or int(values.max()) >= 1 << 31:
                raise ValueError("integers past 32 bits, which SINGA would wrap in silence")
        array = array.cast(_INT32)
    return array if array.shape else Array(array.dtype, (1,), array.pieces)


def _content(array: Array) -> Iterator[bytes | memoryview]:
    for block in array.blocks():
        if array.dtype != _INT32:
            yield block
            continue
        for at in range(0, len(block), 1 << 18):
            yield protobuf.encode_varints(np.frombuffer(block[at : at + (1 << 18)], _INT32))


def _record(name: str, array: Array) -> tuple[bytes, int]:
    """All of a record but its values, and their size. There is no field 3: every version then reads C order."""
    size = sum(map(len, _content(array))) if array.dtype == _INT32 else array.nbytes
    fields = b"".join(protobuf.integer(1, n) for n in array.shape) + protobuf.integer(2, CODES[array.dtype.name])
    fields += protobuf.message(_DATA_FIELDS[array.dtype.name], b"", size)
    key = name.encode()
    return _MAGIC + struct.pack("<Q", len(key)) + key + struct.pack("<Q", len(fields) + size) + fields, size


def _description(arrays: Iterable[tuple[str, Array]], version: object) -> bytes:
    lines = [
        f"parameter name: {name}\tdata type: {CODES[array.dtype.name]}\tdim: {len(array.shape)}\t"
        f"shape: {' '.join(map(str, array.shape))}\n"
        for name, array in arrays
    ]
    return "".join([f"SINGA VERSION: {version}\n"] * (version is not None) + lines).encode()


def write(snapshot: Snapshot, dest: Destination) -> None:
    found = flat.entries(snapshot, dest, "singa-snapshot", lambda _, e: as_tensor(e, ("float32", "float64")))
    arrays = {name: array for name, array in found.items() if isinstance(array, Array)}
    if (version := snapshot.metadata.get(VERSION_KEY)) is not None:
        arrays.pop(VERSION_KEY, None)
        arrays = {VERSION_KEY: Array.of(np.array([version], _INT32)), **arrays}
    records = {name: _record(name, array) for name, array in arrays.items()}
    problems = [(name, "2 GiB or more") for name, (head, size) in records.items() if len(head) + size >= 1 << 31]
    refuse(dest, "singa-snapshot", problems if arrays else [("", "a state with no arrays")])
    if (largest := max(len(head) + size for head, size in records.values())) > _DEFAULT_BUFFER:
        warn(f"{dest.place}: SINGA needs a buffer_size of {-(-largest // 2**20)} MiB or more to read this.")

    data, description = dest.place, None
    if isinstance(data, Path):
        prefix, _, suffix = data.name.rpartition(".")
        if suffix.lower() not in ("bin", "model"):
            prefix, data = data.name, data.parent / f"{data.name}.bin"
        description = data.parent / f"{prefix}.desc"
        if not dest.overwrite and data.kind():
            raise exists_error(data)
    with dest.create(data) as writer:  # Readers start from the data file, so it is committed last.
        for name, array in arrays.items():
            writer.stream.write(records[name][0])
            for block in _content(array):
                writer.stream.write(block)
        if description is not None:
            description.write_bytes(_description(arrays.items(), version), read_only=dest.read_only)
