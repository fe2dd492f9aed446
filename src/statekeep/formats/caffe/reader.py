"""Read Caffe's protobuf files: a model in any of its three layer forms, or a solver state."""

import contextlib
import math
from collections.abc import Iterator

from statekeep.errors import printable, warn
from statekeep.formats.base import Source
from statekeep.formats.common import protobuf
from statekeep.formats.common.pieces import FilePiece
from statekeep.formats.common.protobuf import BYTES, VARINT, Field, Scanner
from statekeep.formats.common.unread import warn_of_unread
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array, Piece, check_shape
from statekeep.snapshot.tree import Branch, Node, Snapshot

_DIFFS = (6, 9, 13)
_RAW_TYPES = ("float64", "float32", "float16", "int32", "uint32", "bool")  # NVIDIA's fork.


def _is_state(source: Source) -> bool:
    return source.head[0] == 0x08


def recognises(source: Source) -> bool:
    """There is no magic number, so look for a first blob, even in a file that is cut."""
    if not source.head or source.head[0] not in b"\x08\x0a\x12\x1a\x28\x32\xa2":
        return False
    scanner = Scanner(source.reader, clip=True)
    with contextlib.suppress(ValueError):
        for field in scanner.fields(0, source.reader.size):
            if _is_state(source):
                blobs = [field] if field.number == 3 else []
            else:
                blobs = _layer(scanner, field)[1] if field.number in (2, 100) else []
            for blob in blobs:
                first = next(scanner.inside(blob), None)
                if first and (first.number, first.wire) in {
                    (1, VARINT),
                    (5, 2),
                    (5, 5),
                    (7, 2),
                    (8, 2),
                    (8, 1),
                    (10, VARINT),
                }:
                    return True
    return source.place.name.lower().endswith((".caffemodel", ".solverstate"))


def read(source: Source) -> Snapshot:
    scanner = Scanner(source.reader)
    fields = scanner.fields(0, source.reader.size)
    return _solver_state(scanner, fields) if _is_state(source) else _model(scanner, fields)


def _blobs(scanner: Scanner, fields: list[Field], name: str) -> Branch:
    return Branch("list", {i: _blob(scanner, field, f"{name}/{i}") for i, field in enumerate(fields)})


def _model(scanner: Scanner, fields: Iterator[Field]) -> Snapshot:
    snapshot, with_diffs = Snapshot(Branch("dict", {})), []
    for field in fields:
        if field.number == 1:
            snapshot.metadata["name"] = scanner.text(field)
        elif field.number in (2, 100):
            name, blobs = _layer(scanner, field)
            if blobs and name in snapshot.tree.items:
                warn(f"{scanner.reader.name} has two layers called {printable(name)}. As in Caffe, the last counts.")
            if blobs:
                snapshot.tree.items[name] = _blobs(scanner, blobs, name)
            if any(part.number in _DIFFS and part.end > part.start for blob in blobs for part in scanner.inside(blob)):
                with_diffs.append((name, "its gradients"))
    if not snapshot.tree.items:
        raise ValueError("it holds no blobs")
    warn_of_unread(scanner.reader.name, with_diffs)
    return snapshot


def _solver_state(scanner: Scanner, fields: Iterator[Field]) -> Snapshot:
    items: dict[str, Node] = {"iter": 0, "current_step": 0}
    history = []
    for field in fields:
        if field.number in (1, 4) and field.wire == VARINT:
            items["iter" if field.number == 1 else "current_step"] = scanner.integers(field)[0]
        elif field.number == 2:
            items["learned_net"] = scanner.text(field)
        elif field.number == 3:
            history.append(field)
    return Snapshot(Branch("dict", {**items, **({"history": _blobs(scanner, history, "history")} if history else {})}))


def _layer(scanner: Scanner, layer: Field) -> tuple[str, list[Field]]:
    """The name and the blobs of a modern layer, or of a V1 entry, or of the V0 layer nested in one."""
    fields = list(scanner.inside(layer))
    name, blobs = (1, 7) if layer.number == 100 else (4, 6)
    if layer.number != 100 and (old := [field for field in fields if field.number == 1]):
        fields, name, blobs = list(scanner.inside(old[0])), 1, 50
    names = [scanner.text(field) for field in fields if field.number == name]
    return names[-1] if names else "", [field for field in fields if field.number == blobs]


def _blob(scanner: Scanner, blob: Field, name: str) -> Array:
    legacy: dict[int, int] = {}
    dims: list[int] = []
    floats = {5: protobuf.Floats(4), 8: protobuf.Floats(8)}
    raw, raw_type = None, 1
    for field in scanner.inside(blob):
        if field.number <= 4 and field.wire == VARINT:
            legacy[field.number] = field.value
        elif field.number in floats:
            floats[field.number].add(field)
        elif field.number == 7:
            dims += [n for part in scanner.inside(field) if part.number == 1 for n in scanner.integers(part)]
        elif field.number == 10:
            raw_type = field.value
        elif field.number == 12 and field.wire == BYTES:
            raw = field
    if raw is not None and not floats[5].count and not floats[8].count:
        dtype = dtypes.parse(_RAW_TYPES[raw_type])
        size = raw.end - raw.start
        piece: Piece = FilePiece(scanner.reader, raw.start)
    else:
        number, dtype = (8, dtypes.parse("float64")) if floats[8].count else (5, dtypes.parse("float32"))
        size, piece = floats[number].count * dtype.itemsize, floats[number].piece(scanner.reader)
    shape = check_shape([legacy.get(n, 0) for n in (1, 2, 3, 4)] if legacy else dims, dtype)
    if math.prod(shape) * dtype.itemsize != size:
        raise ValueError(f"{name} has {size // dtype.itemsize:,} values, which do not fit its shape {shape}")
    return Array(dtype, shape, (piece,))
