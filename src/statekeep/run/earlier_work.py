"""Notice that a folder with no steps has been trained in before."""

import contextlib

from statekeep.formats.table import CHECKPOINT_EXTENSIONS
from statekeep.native import folder as folders
from statekeep.native.checksum import HEADER_CHECKSUM
from statekeep.native.steps import Scan
from statekeep.storage.base import Path

_MOST_FILES_READ = 50


def signs_of_earlier_work(found: Scan) -> list[tuple[str, str]]:
    """Each sign's name in the folder, and what it is."""
    signs = [(place.name, "data files with no manifest.json") for place in found.without_manifest]
    files_without_extension = []
    for place, names in sorted(found.others, key=lambda other: other[0].name):
        has_extension = any(name.lower().endswith(CHECKPOINT_EXTENSIONS) for name in (place.name, *names))
        if folders.DATA_FILE.fullmatch(place.name):
            signs.append((place.name, "a data file with no manifest.json"))
        elif has_extension or folders.is_checkpoint(place, names):
            signs.append((place.name, "a checkpoint that is no step of a run"))
        elif not names and "." not in place.name:
            files_without_extension.append(place)
    ours = [place for place in files_without_extension[:_MOST_FILES_READ] if _is_our_file(place)]
    return signs + [(place.name, "a checkpoint that is no step of a run") for place in ours]


def _is_our_file(place: Path) -> bool:
    with contextlib.suppress(OSError):
        return place.is_regular_file() and HEADER_CHECKSUM.is_in(place.read_bytes(128))
    return False
