"""One plain safetensors file."""

import contextlib
from collections.abc import Mapping

import msgspec

from statekeep.errors import FormatError, parsing, printable
from statekeep.formats.base import Source, refuse
from statekeep.formats.common import saved_types
from statekeep.formats.common.pieces import FilePiece
from statekeep.native import container
from statekeep.native.destination import Destination
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, check_shape
from statekeep.snapshot.tree import Branch, Snapshot
from statekeep.storage.files import Writer

_NOTES = "statekeep.notes"
_PAIRS = dtypes.parse("float4_e2m1fn_x2")


class Notes(msgspec.Struct, omit_defaults=True):
    """What a plain file has no place for. Other readers see one more metadata string."""

    tied: dict[str, str] = {}
    excluded: list[str] = []


def recognises(source: Source) -> bool:
    # The high half of the length is zero, which no other format here has in front of a brace.
    return source.head[4:8] == bytes(4) and source.head[8:].lstrip()[:1] == b"{"


def read(source: Source) -> Snapshot:
    reader = source.reader
    header = container.read_header(reader)
    arrays = {}
    with parsing(reader.name):
        metadata, table = container.split(header)
        for name, entry in container.tensors(table, reader.size - len(header)).items():
            dtype = dtypes.parse(container.DTYPES[entry.dtype]) if entry.dtype in container.DTYPES else None
            shape = entry.shape
            if entry.dtype == "F4" and shape and shape[-1] % 2 == 0:
                dtype, shape = _PAIRS, (*shape[:-1], shape[-1] // 2)
            if dtype is None:
                raise FormatError(
                    f"{reader.name}: {printable(name)} has the dtype {printable(entry.dtype)}, "
                    "which statekeep does not read."
                )
            piece = FilePiece(reader, len(header) + entry.data_offsets[0])
            arrays[name] = Array(dtype, check_shape(shape, dtype), (piece,))
    notes = Notes()
    with contextlib.suppress(msgspec.MsgspecError, RecursionError):
        notes = msgspec.json.decode(metadata.get(_NOTES, "{}"), type=Notes)
    tied = {name: arrays[kept] for name, kept in notes.tied.items() if kept in arrays and name not in arrays}
    # Another tool that rewrote one of our files may have copied our keys, which no longer hold.
    users = {key: text for key, text in metadata.items() if not key.startswith("statekeep.")}
    tree = Branch("dict", {**arrays, **tied})
    return Snapshot(tree, users, notes.excluded, saved_types=metadata.get(saved_types.KEY, ""))


def flatten(snapshot: Snapshot, dest: Destination) -> tuple[dict[str, Array], dict[str, str]]:
    """The distinct arrays by name, and the metadata to go with them."""
    names: dict[Array, str] = {}
    notes = Notes({}, snapshot.excluded)
    problems = []
    for name, leaf in trees.leaves(snapshot.tree).items():
        if type(leaf) is not Array or leaf.kind == "bytes":
            problems.append((name, "a plain value"))
        elif not container.code_of(leaf.dtype) and (leaf.dtype != _PAIRS or not leaf.shape):
            problems.append((name, f"dtype {dtypes.name_of(leaf.dtype)}"))
        elif names.setdefault(leaf, name) != name:
            notes.tied[name] = names[leaf]
    refuse(dest, "safetensors", problems)
    metadata = {"format": "pt", **snapshot.metadata}
    if notes != Notes():
        metadata[_NOTES] = msgspec.json.encode(notes).decode()
    if note := saved_types.note_of(snapshot):
        metadata[saved_types.KEY] = note
    return {name: array for array, name in names.items()}, metadata


def write_arrays(arrays: Mapping[str, Array], metadata: Mapping[str, str], writer: Writer, where: object) -> None:
    entries, position = {}, 0
    for name, array in sorted(arrays.items(), key=lambda item: container.packing_order(item[1])):
        code, shape = container.code_of(array.dtype) or "F4", array.shape
        if code == "F4":
            shape = (*shape[:-1], shape[-1] * 2)
        entries[name] = container.TensorInfo(code, shape, (position, position + array.nbytes))
        position += array.nbytes
    header = container.encode(metadata, container.encode_table(entries, where), where)
    framed = container.framed(header, 8 + -(-len(header) // 8) * 8)
    stream = writer.stream
    writer.expect(len(framed) + position)
    stream.write(framed)
    for name in entries:
        for block in arrays[name].blocks():
            stream.write(block)


def write(snapshot: Snapshot, dest: Destination) -> None:
    arrays, metadata = flatten(snapshot, dest)
    with dest.create() as writer:
        write_arrays(arrays, metadata, writer, dest.place)
