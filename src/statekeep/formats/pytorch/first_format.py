"""PyTorch's first format: a tar of the storages, the tensors' views of them, and a pickle."""

import itertools
import struct
import tarfile
from typing import IO, Any

from statekeep.formats.base import Source
from statekeep.formats.common.pickle import unpickler
from statekeep.formats.common.pickle.interpreter import Interpreter
from statekeep.formats.common.pickle.unpickler import Record
from statekeep.formats.common.pieces import FilePiece, Window
from statekeep.formats.pytorch import tensors
from statekeep.formats.pytorch.storages import Storage, storage_dtype, storage_record
from statekeep.snapshot.arrays import MAX_DIMENSIONS
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.files import Reader

_MEMBERS = ("storages", "tensors", "pickle")


def _members(source: Source) -> dict[str, tarfile.TarInfo]:
    """Of the first four, as many as are there."""
    found: dict[str, tarfile.TarInfo] = {}
    try:
        with tarfile.open(fileobj=source.reader.stream(), mode="r:") as archive:
            found.update((member.name, member) for member in itertools.islice(archive, 4))
    except tarfile.TarError:
        pass
    return found


def recognises(source: Source) -> bool:
    return source.head[257:262] == b"ustar" and "sys_info" in _members(source)


def read(source: Source) -> Snapshot:
    members = _members(source)
    if missing := [name for name in _MEMBERS if name not in members or not members[name].size]:
        raise ValueError(f"it is a tar in PyTorch's first format, and lacks {', '.join(missing)}")
    storages, views, main = (Window(source.reader, members[name].offset_data, members[name].size) for name in _MEMBERS)
    records = _storages(storages)
    records |= _tensors(views, records)

    def persistent(identity: Any) -> Any:
        return identity[0] if type(identity) is tuple else records[int(identity)]  # A tuple has a module's class.

    return Snapshot(Interpreter(source.name, tensors.RULES).tree(unpickler.load(main.stream(), main.size, persistent)))


def _integers(stream: IO[bytes], count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}q", stream.read(8 * count))


def _storages(reader: Reader) -> dict[int, Record]:
    stream, records = reader.stream(), {}
    for _ in range(unpickler.load(stream, reader.size)):
        key, _, cls = unpickler.load(stream, reader.size)
        storage = Storage(storage_dtype(cls, reader.name), *_integers(stream, 1))
        reader.check_range(offset := stream.tell(), storage.size)
        storage.piece = lambda _, at=offset: FilePiece(reader, at)
        records[key] = storage_record(storage)
        stream.seek(offset + storage.size)
    for key, whole, first, _ in unpickler.load(stream, reader.size):
        records[key] = storage_record(records[whole].args[0], first)
    return records


def _tensors(reader: Reader, storages: dict[int, Record]) -> dict[int, Record]:
    stream, records = reader.stream(), {}
    for _ in range(unpickler.load(stream, reader.size)):
        key, storage, _ = unpickler.load(stream, reader.size)
        if (axes := struct.unpack("<I4x", stream.read(8))[0]) > MAX_DIMENSIONS:
            raise ValueError(f"a tensor has {axes:,} dimensions")
        shape, strides, (offset,) = _integers(stream, axes), _integers(stream, axes), _integers(stream, 1)
        records[key] = Record("torch._utils._rebuild_tensor", (storages[storage], offset, shape, strides))
    return records
