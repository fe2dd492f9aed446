"""A row of the table of formats, and what its functions are given."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from statekeep.errors import UnsupportedValueError, listing
from statekeep.native.destination import Destination
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Path, Place
from statekeep.storage.files import Reader

HEAD = 1024


@dataclasses.dataclass
class Source:
    """An open file. Anything more that a reader opens goes into `resources`, to close with the snapshot."""

    place: Place
    reader: Reader
    head: bytes
    """The first `HEAD` bytes."""
    verify: bool
    key: bytes | None = dataclasses.field(repr=False)
    resources: contextlib.ExitStack
    open_part: Callable[[Place], Snapshot]
    """Opens a file that this one refers to. It may be in any other format."""
    archive: Any = None
    """The zip directory, once one format has parsed it."""

    @property
    def name(self) -> str:
        return self.reader.name


@dataclasses.dataclass(frozen=True)
class FolderSource:
    folder: Path
    names: list[str]
    """What the folder holds."""
    verify: bool
    key: bytes | None = dataclasses.field(repr=False)
    open_part: Callable[[Place], Snapshot]
    """Opens one of the folder's files, in any format."""


class FileReader(Protocol):
    """A module with these two functions."""

    def recognises(self, source: Source) -> bool: ...

    def read(self, source: Source) -> Snapshot:
        """Lazy arrays. Check every declared size against the file, and raise a ValueError for damage."""


@dataclasses.dataclass(frozen=True, eq=False)
class Format:
    """A format has whichever of these it needs. One with only a name and extensions is known, and refused by name."""

    name: str
    file_reader: FileReader | None = None
    _: dataclasses.KW_ONLY
    read_folder: Callable[[FolderSource], Snapshot | None] | None = None
    """Returns None if the folder is not in this format."""
    steps: Callable[[FolderSource], dict[int, Path]] | None = None
    """By number, the finished checkpoints in a folder of several. Such a folder stands for its latest."""
    redirect: Callable[[Path, str | None], Path | None] | None = None
    """Given a path that is no folder, and its `kind`: the path to open in its place, if it stands for another."""
    has_unique_names: bool = False
    """Whether its writer ensured that no two entries share a name, which spares checking it."""

    write: Callable[[Snapshot, Destination], object] | None = None
    write_sharded: Callable[[Snapshot, Destination], object] | None = None
    """Used in place of `write` with `shard_size`."""
    has_folder_checkpoints: bool = False
    """Whether it can be written as a folder under a manifest, which is what several ranks need."""
    has_patches_and_encryption: bool = False
    extensions: tuple[str, ...] = ()
    compresses: bool = False
    metadata: tuple[str, ...] | type | None = None
    """The keys that it can hold, or the type that the values of any keys must have."""


def refuse(dest: Destination, format: str, problems: list[tuple[str, str]]) -> None:
    """Raise for the entries that a format cannot hold, if there are any."""
    if problems:
        raise UnsupportedValueError(
            f"{dest.place}: the {format} format cannot hold these entries; nothing was written.\n"
            f"{listing(problems)}\n"
            "Leave them out with exclude, or use the statekeep format, which holds them all."
        )
