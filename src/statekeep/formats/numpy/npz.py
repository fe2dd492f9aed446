"""NumPy's zip of arrays, which is also Chainer's format."""

from collections.abc import Mapping
from typing import IO

from statekeep.errors import parsing
from statekeep.formats.base import Source
from statekeep.formats.common import flat, zips
from statekeep.formats.common.flat import FlatValue
from statekeep.formats.common.pickle.interpreter import Interpreter
from statekeep.formats.numpy import npy
from statekeep.native.destination import Destination
from statekeep.snapshot import dtypes
from statekeep.snapshot.tree import Branch, Snapshot


def recognises(source: Source) -> bool:
    archive = zips.archive_of(source)
    return archive is not None and all(name.endswith(".npy") for name in archive.members)


def read(source: Source) -> Snapshot:
    return Snapshot(read_archive(source.archive), checksummed=True)


def read_archive(archive: zips.Archive) -> Branch:
    where, found = archive.reader.name, {}
    for name in archive.members:
        with parsing(f"{where}: {name!r}"):
            member = archive.member(name)
            found[name.removesuffix(".npy")] = npy.parse(member.read, member.piece, member.size, where)
    return Interpreter(where, {}).tree(found)  # type: ignore[no-any-return]


def check_name(name: str) -> None:
    if "\0" in name or len(name.encode()) > 65000:
        raise ValueError("a name that a zip cannot hold")


def _fit(name: str, entry: FlatValue) -> FlatValue:
    check_name(name)
    return entry if entry is None or isinstance(entry, str) else flat.numeric(entry, dtypes.is_standard)


def write(snapshot: Snapshot, dest: Destination) -> None:
    entries = flat.entries(snapshot, dest, "npz", _fit)
    with dest.create() as writer:
        write_archive(entries, writer.stream, dest.compression)


def write_archive(entries: Mapping[str, FlatValue], stream: IO[bytes], compress: bool) -> None:
    with zips.ZipWriter(stream, compress) as archive:
        for name, entry in entries.items():
            archive.add(f"{name}.npy", *npy.encode(entry))
