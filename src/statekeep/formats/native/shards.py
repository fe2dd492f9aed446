"""Write one process's share of a folder checkpoint, in a few files."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from xxhash import xxh3_128_digest

from statekeep.errors import CheckpointError
from statekeep.formats.base import Destination
from statekeep.formats.native import folder as folders
from statekeep.formats.native.manifest import FileRecord, FolderManifest
from statekeep.formats.native.writer import FileImage
from statekeep.state import memory, workers
from statekeep.state.arrays import Array, LivePiece
from statekeep.state.memory import BLOCK
from statekeep.state.tree import RUN_KEY, Branch, Snapshot
from statekeep.storage import Path, as_path

_OWN_FILE_FROM = 1 << 20
_MOST_BRANCH_FILES = 6
_LINK_FROM = 16 << 10
_UNCHANGED = "unchanged"


class Written(NamedTuple):
    file: FileRecord
    entries: list[str]


def branch_files(snapshot: Snapshot, names: Mapping[Array, str]) -> list[str]:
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


class ShardWriter:
    def __init__(self, dest: Destination, save: str, rank: int | None) -> None:
        self._dest = dest
        self._folder = as_path(dest.place, "A folder checkpoint")
        self._label = "" if rank is None else f"-rank{rank}"
        self._save = save
        self._paths: list[Path] = []

    def _new_path(self, stem: str) -> Path:
        self._paths.append(self._folder / f"{stem}{self._label}-{self._save}.safetensors")
        return self._paths[-1]

    def write(
        self, arrays: Mapping[str, Array], branches: list[str], previous: Path | None, step: int | None
    ) -> list[Written]:
        """With `previous`, a folder checkpoint, arrays that it also holds are linked where they can be."""
        written, unchanged = self._link(arrays, previous, step) if previous else ([], set())
        linked = {name for _, entries in written for name in entries}
        groups: dict[str, dict[str, Array]] = {}
        for name, array in arrays.items():
            if name not in linked:
                top = name.partition("/")[0]
                stem = top if top in branches else "state"
                stem = f"{_UNCHANGED}{len(written)}" if name in unchanged else stem
                groups.setdefault(stem, {})[name] = array
        for stem, group in groups.items():
            path = self._new_path(stem)
            image = FileImage(Snapshot(Branch("dict", dict(group))), self._dest.compression, str(path))
            with path.create(fresh=True, read_only=self._dest.read_only) as writer:
                checksum = image.write(writer)
            written.append(Written(FileRecord(path.name, checksum), list(group)))
        return written

    def discard(self) -> None:
        """Remove the files of a save that is known not to be committed."""
        for path in self._paths:
            with contextlib.suppress(OSError):
                path.remove()

    def _link(self, arrays: Mapping[str, Array], previous: Path, step: int | None) -> tuple[list[Written], set[str]]:
        """Link each earlier file whose every entry is unchanged. Also returns all the unchanged names."""
        large = [name for name, a in arrays.items() if a.nbytes >= _LINK_FROM and not name.startswith(RUN_KEY)]
        hashes = dict(zip(large, content_hashes(arrays[name] for name in large), strict=True))
        written: list[Written] = []
        unchanged: set[str] = set()
        with contextlib.suppress(OSError, CheckpointError, ValueError):  # What cannot be linked is written.
            contents = folders.read_manifest(previous, FolderManifest)
            with contextlib.closing(folders.Files(previous, contents, verify=True)) as files:
                for number, record in enumerate(contents.files):
                    if record.name.rpartition("-")[0].partition("-")[2] != self._label[1:]:
                        continue
                    file, _ = files.open(number)
                    same = [name for name in file.entries if hashes.get(name) == file.content_hashes(name)]
                    if contents.run is None or contents.run.step != step:  # Within a step nothing changes.
                        unchanged.update(same)
                    if len(same) == len(file.entries) and bool(file.packed) == self._dest.compression:
                        path = self._new_path(f"{_UNCHANGED}{len(written)}")
                        if path.link_to(files.paths[number]):
                            written.append(Written(FileRecord(path.name, record.checksum), same))
        return written, unchanged


def content_hashes(arrays: Iterable[Array]) -> list[bytes]:
    """For each array, the hashes of its blocks, as `DataFile.content_hashes` would give them once stored."""
    arrays = list(arrays)
    digests = [[b""] * -(-array.nbytes // BLOCK) for array in arrays]

    def digest(job: tuple[int, int]) -> None:
        array, at = arrays[job[0]], job[1] * BLOCK
        piece = array.pieces[0]
        if isinstance(piece, LivePiece) and piece.memory is not None:
            digests[job[0]][job[1]] = xxh3_128_digest(piece.memory[at : at + BLOCK])
            return
        with memory.scratch(min(BLOCK, array.nbytes - at)) as block:
            array.read_into(at, block)
            digests[job[0]][job[1]] = xxh3_128_digest(block)

    workers.for_each([(i, block) for i, row in enumerate(digests) for block in range(len(row))], digest)
    return [b"".join(row) for row in digests]
