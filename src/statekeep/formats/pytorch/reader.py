"""Read what `torch.save` writes: a zip, or the five pickles of the legacy form. TorchScript's is a zip too."""

import io
import re
from collections.abc import Mapping
from typing import Any

from statekeep.formats.base import Source
from statekeep.formats.common import zips
from statekeep.formats.common.pickle import unpickler
from statekeep.formats.common.pickle.interpreter import Interpreter, Rule
from statekeep.formats.common.unread import warn_of_unread
from statekeep.formats.pytorch import tensors, torchscript
from statekeep.formats.pytorch.legacy import load_legacy
from statekeep.formats.pytorch.storages import Storage, storage_dtype, storage_record
from statekeep.snapshot.tree import Node, Snapshot

_MAGIC = 0x1950A86A20F9469CFC6C

EXACT_TYPES = ".statekeep_exact_types"
"""A member that marks a copy of a snapshot with `exact_types`. PyTorch ignores it."""

_KNOWN_MEMBER = re.compile(
    r"(data|tensors|code|constants|traced_inputs|bytecode|\.data)(\.pkl|/.*)|byteorder|version|\.[\w.]+", re.DOTALL
)


def _folder(archive: zips.Archive) -> str | None:
    return next((name[:-8] for name in archive.members if name.partition("/")[2] == "data.pkl"), None)


def recognises(source: Source) -> bool:
    if (archive := zips.archive_of(source)) is not None:
        return _folder(archive) is not None
    return _MAGIC.to_bytes(10, "little") in source.head[:24] or source.head.startswith(b"L%d" % _MAGIC)


def read(source: Source) -> Snapshot:
    if source.archive is not None:
        exact = f"{_folder(source.archive)}{EXACT_TYPES}" in source.archive.members
        return Snapshot(read_zip(source.archive), exact_types=exact, checksummed=source.archive.checksummed)
    return Snapshot(Interpreter(source.name, tensors.RULES).tree(load_legacy(source.reader)))


def read_zip(archive: zips.Archive, part: str = "", rules: Mapping[str, Rule] = tensors.RULES) -> Node:
    """`part` tells it from the other zips of one checkpoint."""
    folder, where = _folder(archive), archive.reader.name
    big = f"{folder}byteorder" in archive.members and archive.member(f"{folder}byteorder").read(0, 3) == b"big"
    storages: dict[Any, Storage] = {}

    def persistent(identity: Any) -> Any:
        if identity[0] == "module":
            return identity[1]
        _, cls, key, _, count = identity
        if key not in storages:
            storage = storages[key] = Storage(storage_dtype(cls, where), count)
            old = f"{folder}tensors/{key}"
            member = archive.member(old if old in archive.members else f"{folder}data/{key}")
            if member.size < storage.size:
                raise ValueError(f"its storage {key} has {member.size:,} of {storage.size:,} bytes")
            storage.piece, storage.big_endian = member.piece, big
        return storage_record(storages[key])

    data = archive.member(f"{folder}data.pkl").read()
    interpreter, raw = Interpreter(where, rules, part), unpickler.load(io.BytesIO(data), len(data), persistent)
    others = [name for name in archive.members if not _KNOWN_MEMBER.fullmatch(name.removeprefix(str(folder)))]
    warn_of_unread(where, [(name, "a member that PyTorch does not read as state") for name in others])
    if f"{folder}constants.pkl" in archive.members:
        return torchscript.state_dict(archive, str(folder), raw, interpreter)
    stored = {
        name: name.removeprefix(f"{folder}data/") for name in archive.members if name.startswith(f"{folder}data/")
    }
    warn_of_unread(
        where, [(name, "a storage that no tensor uses") for name, key in stored.items() if key not in storages]
    )
    return interpreter.tree(raw)
