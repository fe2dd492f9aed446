"""Open a file or a folder in our own format, with the way to its bases if it is a patch."""

import contextlib

from statekeep.native import file_reader, folder_reader
from statekeep.native import folder as folders
from statekeep.native.chain import Chain
from statekeep.native.checksum import HEADER_CHECKSUM
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Path, Place
from statekeep.storage.files import Reader


def read_file(place: Place, reader: Reader, verify: bool, key: bytes | None) -> Snapshot:
    return file_reader.read(reader, Chain(place, verify, key, _open))


def read_folder(folder: Path, verify: bool, key: bytes | None) -> Snapshot:
    return folder_reader.read(folder, Chain(folder, verify, key, _open))


def open_either(place: Path, key: bytes | None) -> Snapshot | None:
    """None if the place holds something else."""
    return _open(Chain(place, True, key, _open))


def _open(chain: Chain) -> Snapshot | None:
    if isinstance(place := chain.place, Path) and place.kind() == "folder":
        return folder_reader.read(place, chain) if folders.is_checkpoint(place, place.names()) else None
    with contextlib.ExitStack() as resources:
        reader = resources.enter_context(place.open())
        if not HEADER_CHECKSUM.is_in(bytes(reader.read(0, min(128, reader.size)))):
            return None
        snapshot = file_reader.read(reader, chain)
        snapshot.resources.enter_context(resources.pop_all())
        return snapshot
