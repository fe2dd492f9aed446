"""Our own files, folders and runs, as the table of formats needs them. The format itself is in `statekeep.native`."""

from statekeep.formats.base import FolderSource, Source
from statekeep.native import file_reader, folder_reader, steps
from statekeep.native import folder as folders
from statekeep.native.checksum import HEADER_CHECKSUM
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Path


def recognises(source: Source) -> bool:
    return HEADER_CHECKSUM.is_in(source.head)


def read(source: Source) -> Snapshot:
    return file_reader.read(source.reader, source.verify)


def read_folder(source: FolderSource) -> Snapshot | None:
    return (
        folder_reader.read(source.folder, source.verify) if folders.is_checkpoint(source.folder, source.names) else None
    )


def read_latest_step(source: FolderSource) -> Snapshot | None:
    latest = steps.latest(source.folder)
    return None if latest is None else folder_reader.read(latest.place, source.verify)


def folder_of_manifest(path: Path, kind: str | None) -> Path | None:
    return path.parent if kind == "file" and path.name == folders.MANIFEST else None
