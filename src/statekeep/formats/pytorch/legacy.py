"""The form that `torch.save` wrote before zips: five pickles, and then the storages."""

from typing import Any

from statekeep.formats.common.pickle import unpickler
from statekeep.formats.common.pieces import FilePiece
from statekeep.formats.common.unread import tail, warn_of_unread
from statekeep.formats.pytorch.storages import Storage, storage_dtype, storage_record
from statekeep.storage.files import Reader


def load_legacy(reader: Reader) -> Any:
    """The saved object as the unpickler's records, with each storage's place in the file filled in."""
    storages: dict[Any, Storage] = {}

    def persistent(identity: Any) -> Any:
        if identity[0] == "module":
            return identity[1]
        _, cls, key, _, count, view = identity
        if key not in storages:
            storages[key] = Storage(storage_dtype(cls, reader.name), count)
        return storage_record(storages[key], view[1] if view else 0)

    stream = reader.stream()
    _, _, _, raw, keys = (unpickler.load(stream, reader.size, persistent) for _ in range(5))
    offset = stream.tell()
    for key in keys:
        storage = storages[key]
        if int.from_bytes(reader.read(offset, 8), "little") * storage.dtype.itemsize != storage.size:
            raise ValueError(f"its storage {key} has another size than its tensors expect")
        reader.check_range(offset + 8, storage.size)
        storage.piece = lambda _, at=offset + 8: FilePiece(reader, at)
        offset += 8 + storage.size
    warn_of_unread(reader.name, tail(reader.size, offset, "its last storage"))
    return raw
