"""Find a bundle's index from the other ways of naming it: a prefix, a data file, or a folder."""

import codecs
import re

from statekeep.errors import missing_file, parsing
from statekeep.formats.base import FolderSource
from statekeep.formats.common.unread import other_checkpoints, warn_of_unread
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Path

_DATA_FILE = re.compile(r"\.data-\d{5}-of-\d{5}$")
_LATEST = re.compile(rb'^model_checkpoint_path: "(.*)"', re.MULTILINE)


def index_of(path: Path, kind: str | None) -> Path | None:
    if not path.name or (kind is not None and not _DATA_FILE.search(path.name)):
        return None
    index = path.parent / f"{_DATA_FILE.sub('', path.name)}.index"
    return index if index.kind() == "file" else None


def read_folder(source: FolderSource) -> Snapshot | None:
    folder, names = source.folder, source.names
    if "variables" in names and (folder / "variables").kind() == "folder":  # A SavedModel's.
        folder = folder / "variables"
        names = folder.names()
    prefixes = {_DATA_FILE.sub("", name) for name in names if _DATA_FILE.search(name)}
    prefix = (_latest(folder) if "checkpoint" in names else None) or (prefixes.pop() if len(prefixes) == 1 else None)
    if prefix is None:
        return None
    if f"{prefix}.index" not in names:
        raise missing_file(str(folder), f"{prefix}.index")
    warn_of_unread(str(source.folder), other_checkpoints(source.names))
    return source.open_part(folder / f"{prefix}.index")


def _latest(folder: Path) -> str | None:
    """The file may give a path from where the folder once was, so only its last part counts."""
    path = folder / "checkpoint"
    if path.kind() != "file" or (match := _LATEST.search(path.read_bytes(8192))) is None:
        return None
    with parsing(str(path)):
        text = codecs.decode(match[1], "unicode_escape").encode("latin1").decode()
    return re.split(r"[/\\]", text)[-1]
