"""Change a folder checkpoint safely. The manifest is the commit, and a marker precedes every other change.

A marker names one save. Once its owner has stopped, that save's files go unless the manifest names it too.
"""

import collections
import contextlib
import errno
import os
import re
import time
from collections.abc import Callable

from statekeep.errors import CheckpointError, CorruptCheckpointError
from statekeep.formats.native import folder as folders
from statekeep.formats.native import seal
from statekeep.formats.native.folder import DATA_FILE, MANIFEST, Saved
from statekeep.storage import Path
from statekeep.storage.base import DAY, exists_error

MARKER = re.compile(r"\.statekeep-(?P<save>[0-9a-f]{16})-[0-9a-f]{8}\.intent")


def new_save_id() -> str:
    return os.urandom(8).hex()


def sweep(folder: Path) -> None:
    """Clear what killed saves and prunes left."""
    markers = collections.defaultdict(list)
    for name in folder.names():
        if match := MARKER.fullmatch(name):
            markers[match["save"]].append(folder / name)
    for save, paths in markers.items():
        if all(path.is_abandoned() for path in paths):
            with contextlib.suppress(OSError, CheckpointError):
                for path in paths:
                    _settle(folder, save, path)


def _new_marker(folder: Path, save: str) -> Path:
    return folder / f".statekeep-{save}-{os.urandom(4).hex()}.intent"


def leave_marker(folder: Path, save: str) -> None:
    """Have a later sweep judge a save whose outcome this process cannot learn."""
    with contextlib.suppress(OSError):
        _new_marker(folder, save).claim()()


def _settle(folder: Path, save: str, marker: Path) -> None:
    if folders.current_save(folder) != save:
        folder.sync()  # No power cut may bring back a manifest whose files are gone.
        _remove_files(folder, save)
    marker.remove()


def _remove_files(folder: Path, save: str) -> None:
    for name in folder.names():
        if (match := DATA_FILE.fullmatch(name)) and match["save"] == save:
            (folder / name).remove()


class Change:
    """One save into a folder, or its removal. Leaving clears whatever the manifest does not name."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.save = new_save_id()
        self._markers: dict[str, tuple[Path, Callable[[], None]]] = {}
        self._started = time.time()
        self._offered = self._committed = False

    def __enter__(self) -> "Change":
        return self

    def begin(self, *, overwrite: bool) -> None:
        names = self.folder.names()
        if self.folder.kind() == "file":
            message = "Is a file, and this save writes a folder; remove it or choose another name"
            raise FileExistsError(errno.EEXIST, message, str(self.folder))
        if MANIFEST in names and not (overwrite and folders.is_checkpoint(self.folder, names)):
            raise self._taken(overwrite)
        sweep(self.folder)
        self._mark(self.save)

    def _taken(self, overwrite: bool) -> FileExistsError:
        if not overwrite:
            return exists_error(self.folder)
        message = "Belongs to something other than statekeep; choose another folder"
        return FileExistsError(errno.EEXIST, message, str(self.folder / MANIFEST))

    def _mark(self, save: str) -> None:
        if save not in self._markers and re.fullmatch("[0-9a-f]{16}", save):
            marker = _new_marker(self.folder, save)
            self._markers[save] = marker, lambda: None  # So that a claim which fails halfway is cleared too.
            self._markers[save] = marker, marker.claim()

    def commit(self, manifest: bytes, files: list[str], *, overwrite: bool, read_only: bool) -> None:
        def update(old: bytes | None) -> bytes:
            if self._offered:  # The store turned the last offer down.
                self._offered = False
                self._check_intact(files)
            if old is not None:
                if not overwrite:
                    raise self._taken(overwrite)
                if seal.FOLDER.marks(old):
                    with contextlib.suppress(CheckpointError):  # A damaged manifest names nothing to remove.
                        self._mark(folders.decode(old, Saved, MANIFEST).save)
            if not self.folder.has_locks and time.time() - self._started > DAY / 2:
                raise CheckpointError(f"{self.folder}: the save took so long that its files may be cleared.")
            self._offered = True
            return manifest

        (self.folder / MANIFEST).swap(update, read_only=read_only)
        self._committed = True

    def _check_intact(self, files: list[str]) -> None:
        """An offer whose answer was lost may have landed, and been replaced by a save that clears our files."""
        names = self.folder.names()
        markers = [name for name in names if (match := MARKER.fullmatch(name)) and match["save"] == self.save]
        if len(markers) > 1 or not set(files) <= set(names):
            raise CheckpointError(f"{self.folder}: another save replaced this one as it was being committed.")

    def remove(self) -> None:
        """Remove the checkpoint, and of the folder's files only those that it names."""
        with contextlib.suppress(CorruptCheckpointError):
            if (save := folders.current_save(self.folder)) is not None:
                self._mark(save)
                (self.folder / MANIFEST).remove()

    def __exit__(self, *_: object) -> None:
        # A request to a bucket that failed may still land, so then only a later sweep can judge.
        in_doubt = self._offered and not self._committed and not self.folder.has_locks
        for save, (marker, release) in self._markers.items():
            with contextlib.suppress(OSError, CheckpointError):
                try:
                    if save == self.save and not self._offered:
                        _remove_files(self.folder, save)
                        marker.remove()
                    elif not in_doubt:
                        _settle(self.folder, save, marker)
                finally:
                    release()
        if self._markers and not self._committed:
            self.folder.tidy()
