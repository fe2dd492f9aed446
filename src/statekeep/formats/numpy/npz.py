"""NumPy's zip of arrays, which is also Chainer's format."""

from collections.abc import Mapping
from typing import IO

from statekeep.errors import parsing, printable, warn
from statekeep.formats.base import Source
from statekeep.formats.common import flat, saved_types, zips
from statekeep.formats.common.flat import FlatValue
from statekeep.formats.common.pickle.interpreter import Interpreter
from statekeep.formats.numpy import npy
from statekeep.native.destination import Destination
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.tree import Branch, Snapshot

_BEFORE_NOTE = f"{saved_types.KEY} "


def recognises(source: Source) -> bool:
    archive = zips.archive_of(source)
    return archive is not None and all(name.endswith(".npy") for name in archive.members)


def read(source: Source) -> Snapshot:
    note = source.archive.comment.decode("latin1").partition(_BEFORE_NOTE)[2]
    return Snapshot(read_archive(source.archive), checksummed=True, saved_types=note)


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
    comment = _comment(snapshot, dest)
    with dest.create() as writer:
        write_archive(entries, writer.stream, dest.compression, comment)


def _comment(snapshot: Snapshot, dest: Destination) -> bytes:
    """NumPy would list a member among the arrays, and passes over the zip's comment."""
    note = saved_types.note_of(snapshot)
    texts = [name for array, name in trees.arrays(snapshot.tree).items() if array.dtype.kind in "SU"] if note else []
    if texts:
        problem = f"cannot note its entries' types, since {printable(texts[0])} is an array of text"
    elif len(_BEFORE_NOTE + note) > zips.MAX_COMMENT:
        problem = "has no room to note the types of so many values"
    else:
        return (note and _BEFORE_NOTE + note).encode()
    warn(
        f"{dest.place} {problem}. A restore from it may give an array for a list or a number, or the reverse, and "
        "dicts for other containers. The statekeep format keeps every type."
    )
    return b""


def write_archive(entries: Mapping[str, FlatValue], stream: IO[bytes], compress: bool, comment: bytes = b"") -> None:
    with zips.ZipWriter(stream, compress, comment) as archive:
        for name, entry in entries.items():
            archive.add(f"{name}.npy", *npy.encode(entry))
