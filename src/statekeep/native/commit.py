"""Change a folder checkpoint safely. Replacing or removing the manifest is the commit.

Before a process writes a save's data files, or makes them obsolete, it creates a marker that names that save. Once the
marker's owner has stopped, anyone may remove the save's files, unless the manifest names the save.
"""

import collections
import contextlib
import enum
import errno
import os
import re
import time
from collections.abc import Callable

from statekeep.errors import CheckpointError, CorruptCheckpointError
from statekeep.native import folder as folders
from statekeep.native.checksum import MANIFEST_CHECKSUM
from statekeep.native.folder import DATA_FILE, MANIFEST, SaveId
from statekeep.storage import owner
from statekeep.storage.base import DAY, Path, exists_error, impatiently, no_guard

MARKER = re.compile(rf"\.statekeep-(?P<save>[0-9a-f]{{16}})-[0-9a-f]{{8}}({owner.PATTERN})?\.intent")


def clean_up(folder: Path) -> None:
    """Remove what killed saves and prunes left."""
    markers = collections.defaultdict(list)
    for name in folder.names():
        if match := MARKER.fullmatch(name):
            markers[match["save"]].append(folder / name)
    for save, paths in markers.items():
        if all(path.is_abandoned() for path in paths):
            with contextlib.suppress(OSError, CheckpointError):
                for path in paths:
                    _resolve_marker(folder, save, path)


def leave_marker(folder: Path, save: str) -> None:
    """Leave it to a later clean-up to judge a save whose outcome this process cannot learn."""
    with contextlib.suppress(OSError):
        unlock = _new_marker(folder, save).create_marker()
        unlock()


def _new_marker(folder: Path, save: str) -> Path:
    return folder / f".statekeep-{save}-{os.urandom(4).hex()}{owner.tag()}.intent"


def _resolve_marker(folder: Path, save: str, marker: Path) -> None:
    if folders.current_save(folder) != save:
        folder.sync()  # No power cut may bring back a manifest whose files are gone.
        _remove_files(folder, save)
    marker.remove()


def _remove_files(folder: Path, save: str) -> None:
    for name in folder.names():
        if (match := DATA_FILE.fullmatch(name)) and match["save"] == save:
            (folder / name).remove()


class _Manifest(enum.Enum):
    """What has become of a transaction's new manifest."""

    NOT_SENT = enum.auto()
    SENT = enum.auto()
    """The storage has been given it, and has not said that it took it."""
    COMMITTED = enum.auto()


class Transaction:
    """One save into a folder (`begin`, then `commit`), or the checkpoint's removal (`remove`).

    Leaving the `with` block removes the files, new or old, that the manifest then does not name.
    """

    def __init__(self, folder: Path, save: str | None = None) -> None:
        self.folder = folder
        self.save = save or os.urandom(8).hex()
        """The id that the new data files carry in their names."""
        self._markers: dict[str, tuple[Path, Callable[[], None]]] = {}
        """By save: the marker, and the function that unlocks it."""
        self._has_own_id = save is None
        """If not, this is a copy, and the manifest may name the save already."""
        self._started = time.time()
        self._manifest = _Manifest.NOT_SENT

    def __enter__(self) -> "Transaction":
        return self

    def begin(self, *, overwrite: bool) -> None:
        names = self.folder.names()
        if self.folder.kind() == "file":
            message = "Is a file, and this save writes a folder; remove it or choose another name"
            raise FileExistsError(errno.EEXIST, message, str(self.folder))
        if MANIFEST in names and not (overwrite and folders.is_checkpoint(self.folder, names)):
            raise self._exists_error(overwrite)
        self._mark(self.save)  # First, so that the files which a killed copy of this same save left are kept.
        clean_up(self.folder)

    def _exists_error(self, overwrite: bool) -> FileExistsError:
        if not overwrite:
            return exists_error(self.folder)
        message = "Belongs to something other than statekeep; choose another folder"
        return FileExistsError(errno.EEXIST, message, str(self.folder / MANIFEST))

    def _mark(self, save: str) -> None:
        if save not in self._markers and re.fullmatch("[0-9a-f]{16}", save):
            marker = _new_marker(self.folder, save)
            self._markers[save] = marker, lambda: None  # So that a marker whose creation fails halfway is removed too.
            self._markers[save] = marker, marker.create_marker()

    def commit(
        self,
        manifest: bytes,
        files: list[str],
        *,
        overwrite: bool,
        read_only: bool,
        guard: Callable[[], None] = no_guard,
    ) -> None:
        """`guard` is called before each try to write the manifest, and may refuse it."""

        def update(old: bytes | None) -> bytes:
            if self._manifest is _Manifest.SENT:  # The storage turned the last try down.
                self._manifest = _Manifest.NOT_SENT
                self._check_files_remain(files)
            if old is not None:
                if not overwrite:
                    raise self._exists_error(overwrite)
                if MANIFEST_CHECKSUM.is_in(old):
                    with contextlib.suppress(CheckpointError):  # A damaged manifest names nothing to remove.
                        self._mark(folders.decode(old, SaveId, MANIFEST, None, needs_key=False).save)
            if not self.folder.has_locks and time.time() - self._started > DAY / 2:
                raise CheckpointError(f"{self.folder}: the save took so long that its files may be cleared.")
            self._manifest = _Manifest.SENT
            return manifest

        (self.folder / MANIFEST).compare_and_swap(update, read_only=read_only, guard=guard)
        self._manifest = _Manifest.COMMITTED

    def _check_files_remain(self, files: list[str]) -> None:
        """A try whose answer was lost may have landed, and then been replaced by a save that removes our files."""
        names = self.folder.names()
        markers = [name for name in names if (match := MARKER.fullmatch(name)) and match["save"] == self.save]
        if len(markers) > 1 or not set(files) <= set(names):
            raise CheckpointError(f"{self.folder}: another save replaced this one as it was being committed.")

    def remove(self, save: str, guard: Callable[[], None] = no_guard) -> None:
        """Remove the checkpoint if it is still this save, and of the folder's files only those that it names."""
        with contextlib.suppress(CorruptCheckpointError):
            if not self.folder.is_link() and folders.current_save(self.folder) == save:
                guard()
                self._mark(save)
                (self.folder / MANIFEST).remove()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        with contextlib.nullcontext() if error is None else impatiently():
            self._clean_up()

    def _clean_up(self) -> None:
        # A request that failed may still land, so then only a later clean-up can judge.
        may_still_land = self._manifest is _Manifest.SENT and not self.folder.has_rename
        for save, (marker, unlock) in self._markers.items():
            with contextlib.suppress(OSError, CheckpointError):
                try:
                    if save == self.save and self._manifest is _Manifest.NOT_SENT and self._has_own_id:
                        _remove_files(self.folder, save)
                        marker.remove()
                    elif not may_still_land:
                        _resolve_marker(self.folder, save, marker)
                finally:
                    unlock()
        if self._markers and self._manifest is not _Manifest.COMMITTED:
            self.folder.remove_if_empty()
