"""Write one process's data files for a folder checkpoint. `commit.py` then makes them the checkpoint."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from statekeep.errors import CheckpointError
from statekeep.native import file_writer
from statekeep.native import folder as folders
from statekeep.native.destination import Destination
from statekeep.native.folder_reader import DataFiles
from statekeep.native.hashing import content_hashes
from statekeep.native.manifest import FileRecord, FolderManifest
from statekeep.native.steps import RUN_KEY
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.tree import Branch, Snapshot
from statekeep.storage.base import Path, as_path
from statekeep.storage.files import in_order_if_needed

_OWN_FILE_FROM = 1 << 20
_MOST_BRANCH_FILES = 6
_LINK_FROM = 16 << 10
_UNCHANGED = "unchanged"


class WrittenFile(NamedTuple):
    record: FileRecord
    names: list[str]
    part: int = 0
    """Which of its writer's boxes of those arrays it holds."""


class LinkSource(NamedTuple):
    """An earlier checkpoint, whose files are linked and not written again where their arrays have not changed."""

    folder: Path
    is_same_step: bool
    """No training lies between two saves of one step, so that an array is equal does not show that it is frozen."""


def large_branches(snapshot: Snapshot, names: Mapping[Array, str]) -> list[str]:
    """The top-level branches that are large enough for a file of their own."""
    tops = snapshot.tree.items if type(snapshot.tree) is Branch else {}
    sizes = {key: 0 for key, node in tops.items() if type(node) is Branch and _is_file_name(key)}
    for array, name in names.items():
        if (top := name.partition("/")[0]) in sizes:
            sizes[top] += array.nbytes
    floor = min(_OWN_FILE_FROM, sum(array.nbytes for array in names) // 10 + 1)
    largest = sorted(sizes, key=lambda top: -sizes[top])[:_MOST_BRANCH_FILES]
    return list({top.lower(): top for top in largest if sizes[top] >= floor}.values())  # Some disks ignore case.


def _is_file_name(key: object) -> bool:
    return type(key) is str and bool(re.fullmatch(r"[A-Za-z]\w{0,40}", key, re.ASCII)) and key != _UNCHANGED


def group_into_files(
    parts: Sequence[Mapping[str, Array]], branches: list[str], stems: Mapping[str, str] | None = None
) -> dict[tuple[str, int], dict[str, Array]]:
    """Each file's arrays, by its name's stem and its part. Each of `branches` gets a file, and the rest share one.

    `parts` has the first box of each array, then the second of those with several, and so on. A file holds a name
    once, so each further part gets a file too. `stems` sends arrays elsewhere, by name.
    """
    groups: dict[str, dict[str, Array]] = collections.defaultdict(dict)
    for name, array in parts[0].items():
        top = name.partition("/")[0]
        groups[stems[name] if stems and name in stems else top if top in branches else "state"][name] = array
    further = {(f"_box{at}", at): dict(group) for at, group in enumerate(parts) if at and group}
    return {(stem, 0): group for stem, group in groups.items()} | further


def writer_of(file: str) -> int:
    """The rank that wrote the data file of this name."""
    return int(file.rpartition("-")[0].partition("-rank")[2] or 0)


class DataFileWriter:
    def __init__(self, dest: Destination, save: str, rank: int | None, boxes: Sequence[Mapping[str, Box]]) -> None:
        """`boxes` has, for each part, where its arrays lie in larger ones."""
        self._dest, self._boxes = dest, boxes
        self._folder = as_path(dest.place, "A folder checkpoint")
        self._rank_suffix = "" if rank is None else f"-rank{rank}"
        self._save = save
        self._paths: list[Path] = []

    def _new_path(self, stem: str) -> Path:
        self._paths.append(self._folder / f"{stem}{self._rank_suffix}-{self._save}.safetensors")
        return self._paths[-1]

    def write(
        self, parts: Sequence[Mapping[str, Array]], branches: list[str], link_from: LinkSource | None
    ) -> list[WrittenFile]:
        """As `group_into_files` has them, except that unchanged arrays get a file of their own."""
        written, unchanged = self._link(parts[0], link_from) if link_from else ([], set())
        linked = {name for file in written for name in file.names}
        rest = {name: array for name, array in parts[0].items() if name not in linked} if linked else parts[0]
        files = group_into_files([rest, *parts[1:]], branches, dict.fromkeys(unchanged, f"{_UNCHANGED}{len(written)}"))
        return written + [self._write_file(stem, arrays, part) for (stem, part), arrays in files.items()]

    def _write_file(self, stem: str, arrays: Mapping[str, Array], part: int) -> WrittenFile:
        path = self._new_path(stem)
        dest = dataclasses.replace(self._dest, place=path, overwrite=True)
        options = file_writer.DataFileOptions(self._folder / folders.MANIFEST, self._boxes[part])
        identity = in_order_if_needed(partial(file_writer.write, Snapshot(Branch("dict", dict(arrays))), dest, options))
        return WrittenFile(FileRecord(path.name, identity), list(arrays), part)

    def discard(self) -> None:
        """Remove the files of a save that is known not to be committed."""
        for path in self._paths:
            with contextlib.suppress(OSError):
                path.remove()

    def _link(self, arrays: Mapping[str, Array], source: LinkSource) -> tuple[list[WrittenFile], set[str]]:
        """Link each earlier file whose every array is unchanged. Also returns all the unchanged names."""
        large = [name for name, a in arrays.items() if a.nbytes >= _LINK_FROM and not name.startswith(RUN_KEY)]
        hashes = dict(zip(large, content_hashes(arrays[name] for name in large), strict=True))
        written: list[WrittenFile] = []
        unchanged: set[str] = set()
        with contextlib.suppress(OSError, CheckpointError, ValueError):  # What cannot be linked is written.
            contents = folders.read_manifest(source.folder, FolderManifest, self._dest.key)
            with contextlib.closing(DataFiles(source.folder, contents, verify=True, key=self._dest.key)) as files:
                for number, record in enumerate(contents.files):
                    if record.name.rpartition("-")[0].partition("-")[2] != self._rank_suffix[1:]:
                        continue  # Another rank's file.
                    file, _ = files.open(number)
                    same = [name for name in file.tensors if hashes.get(name) == file.content_hashes(name)]
                    if not source.is_same_step:
                        unchanged.update(same)
                    form = bool(file.encodings), file.cipher is None
                    if len(same) == len(file.tensors) and form == (self._dest.compression, self._dest.key is None):
                        path = self._new_path(f"{_UNCHANGED}{len(written)}")
                        if path.link_to(files.paths[number]):
                            written.append(WrittenFile(FileRecord(path.name, record.identity), same))
        return written, unchanged
