"""Our own files, folders and runs, as the table of formats needs them. The format itself is in `statekeep.native`."""

from statekeep.formats.base import FolderSource, Source
from statekeep.native import folder as folders
from statekeep.native import reading, steps
from statekeep.native.checksum import HEADER_CHECKSUM
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Path


def recognises(source: Source) -> bool:
    return HEADER_CHECKSUM.is_in(source.head)


def read(source: Source) -> Snapshot:
    return reading.read_file(source.place, source.reader, source.verify, source.key)


def read_folder(source: FolderSource) -> Snapshot | None:
    is_ours = folders.is_checkpoint(source.folder, source.names)
    return reading.read_folder(source.folder, source.verify, source.key) if is_ours else None


def read_latest_step(source: FolderSource) -> Snapshot | None:
    latest = steps.latest(source.folder, source.key)
    return None if latest is None else reading.read_folder(latest.place, source.verify, source.key)


def folder_of_manifest(path: Path, kind: str | None) -> Path | None:
    return path.parent if kind == "file" and path.name == folders.MANIFEST else None
