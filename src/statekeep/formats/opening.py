"""Open whatever is at a place, telling its format from its content."""

import contextlib
import errno
import functools

from statekeep.errors import FormatError, UnsupportedValueError, parsing
from statekeep.formats import diagnosis, table
from statekeep.formats.base import HEAD, FolderSource, Format, Source
from statekeep.runtime.collector import gc_paused
from statekeep.snapshot import tree as trees
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Path, Place


def open_snapshot(place: Place, *, verify: bool = True, key: bytes | None = None) -> Snapshot:
    with gc_paused():
        if isinstance(place, Path):
            path, kind = _redirected(place)
            return _open_folder(path, verify, key) if kind == "folder" else _open_file(path, verify, key)
        return _open_file(place, verify, key)


def _redirected(path: Path) -> tuple[Path, str | None]:
    """The path to open, and its kind. Users may name a checkpoint by one of its files, or by their prefix."""
    kind = path.kind()
    for row in table.FORMATS if kind != "folder" else ():
        if row.redirect and (other := row.redirect(path, kind)) is not None:
            return other, other.kind()
    return path, kind


def _open_file(place: Place, verify: bool, key: bytes | None, outer: tuple[Format, ...] = ()) -> Snapshot:
    """A file is never tried in the format of one that has led to it, so no index or zip can lead to itself."""

    def open_part(part: Place) -> Snapshot:
        return _open_file(part, verify, key, (*outer, row))

    with contextlib.ExitStack() as resources:
        reader = resources.enter_context(place.open())
        head = bytes(reader.read(0, min(HEAD, reader.size)))
        source = Source(place, reader, head, verify, key, resources, open_part)
        for row in table.FORMATS:
            if row.file_reader is None or row in outer:
                continue
            with parsing(source.name):
                if not row.file_reader.recognises(source):
                    continue
                try:
                    snapshot = row.file_reader.read(source)
                    if not row.has_unique_names:
                        trees.leaves(snapshot.tree)  # Raises if two entries have one name.
                except UnsupportedValueError as error:
                    raise FormatError(f"{source.name} cannot be read. {error}") from None
            snapshot.format, snapshot.source = snapshot.format or row.name, source.name
            snapshot.resources.enter_context(resources.pop_all())
            return snapshot
        raise diagnosis.explain_file(source)


def _folder_source(folder: Path, verify: bool = True, key: bytes | None = None) -> FolderSource:
    return FolderSource(folder, folder.names(), verify, key, functools.partial(_open_file, verify=verify, key=key))


def _open_folder(folder: Path, verify: bool, key: bytes | None) -> Snapshot:
    source = _folder_source(folder, verify, key)
    snapshot = _read_folder(source)
    if snapshot is None and (steps := foreign_steps(folder)):
        source = _folder_source(steps[max(steps)], verify, key)
        if (snapshot := _read_folder(source)) is not None:
            *snapshot.other_steps, snapshot.step = steps
    if snapshot is None:
        raise diagnosis.explain_folder(source)
    if folder.expected_step not in (None, snapshot.step):
        snapshot.resources.close()
        message = f"Step {folder.expected_step} is gone, and something else has been saved in its folder"
        raise FileNotFoundError(errno.ENOENT, message, str(folder))
    return snapshot


def _read_folder(source: FolderSource) -> Snapshot | None:
    for row in table.FORMATS:
        if row.read_folder and (snapshot := row.read_folder(source)) is not None:
            snapshot.format, snapshot.source = snapshot.format or row.name, snapshot.source or str(source.folder)
            return snapshot
    return None


def foreign_steps(folder: Path) -> dict[int, Path]:
    """The steps of another tool's run, in order. There are none in any other place."""
    source = _folder_source(folder) if folder.kind() == "folder" else None
    found = (row.steps(source) for row in table.FORMATS if source and row.steps)
    return dict(sorted(next(filter(None, found), {}).items()))
