"""Several safetensors files under a Hugging Face index."""

import contextlib
import errno
import json
from typing import Any

import msgspec

from statekeep.errors import missing_file, parsing
from statekeep.formats.base import Source
from statekeep.formats.safetensors import file
from statekeep.native import container
from statekeep.native.destination import Destination
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node, Snapshot, leaves
from statekeep.storage.base import Path, as_path

SUFFIX = ".safetensors.index.json"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


def recognises(source: Source) -> bool:
    text = source.head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return text[:1] == b"{" and (b'"weight_map"' in text or source.place.name.lower().endswith(".index.json"))


def shard_names(source: Source) -> dict[str, str]:
    """Each array's file, by the index."""
    with parsing(source.name):
        if source.reader.size > container.MAX_HEADER:
            raise ValueError("it is too large for an index")
        # The standard parser takes the byte order marks and UTF-16 that an editor on Windows leaves.
        return msgspec.convert(json.loads(source.reader.read(0, source.reader.size)), _Index).weight_map


def read(source: Source) -> Snapshot:
    folder = as_path(source.place, "A sharded checkpoint").parent
    shards: dict[str, tuple[Snapshot, dict[str, Node]]] = {}
    arrays: dict[str, Node] = {}
    for name, shard in shard_names(source).items():
        if shard not in shards:
            try:
                opened = source.open_part(folder / shard)
            except (FileNotFoundError, IsADirectoryError):
                raise missing_file(source.name, shard) from None
            shards[shard] = source.resources.enter_context(opened), leaves(opened.tree)
        if name not in shards[shard][1]:
            raise ValueError(f"it places {name} in {shard}, which does not hold it")
        arrays[name] = shards[shard][1][name]
    snapshot = Snapshot(Branch("dict", arrays))
    for opened, held in shards.values():
        arrays.update({name: node for name, node in held.items() if name not in arrays})  # Ties are not indexed.
        snapshot.format, snapshot.exact_types, snapshot.excluded = opened.format, opened.exact_types, opened.excluded
        snapshot.saved_types = opened.saved_types
        snapshot.metadata = {key: value for key, value in opened.metadata.items() if key != "format"}
    snapshot.checksummed = bool(shards) and all(opened.checksummed for opened, _ in shards.values())
    return snapshot


class Export:
    """The files that a snapshot makes. Any process may write any of them, and the index comes after all."""

    def __init__(self, snapshot: Snapshot, dest: Destination) -> None:
        """`dest` is a folder, or the name that the file would have had unsharded. Nothing is touched."""
        assert dest.shard_size
        arrays, self.metadata = file.flatten(snapshot, dest)
        groups = _grouped(arrays, dest.shard_size)
        self.folder, self._stem = as_path(dest.place, "shard_size"), "model"
        for suffix in (SUFFIX, ".safetensors"):
            if dest.place.name.lower().endswith(suffix):
                self.folder, self._stem = self.folder.parent, dest.place.name[: -len(suffix)]
        self.files = {
            f"{self._stem}-{number:05d}-of-{len(groups):05d}.safetensors": group
            for number, group in enumerate(groups, 1)
        }
        """By each file's name, its arrays."""
        self._read_only = dest.read_only
        self._written: list[Path] = []

    def check_free(self) -> None:
        # A whole file of that name would be read in preference to the index.
        for name in (self._stem + SUFFIX, f"{self._stem}.safetensors", *self.files):
            if (path := self.folder / name).kind():
                message = "Shards cannot be replaced atomically, so write to a new folder or remove the old ones"
                raise FileExistsError(errno.EEXIST, message, str(path))

    def write_file(self, name: str) -> None:
        path = self.folder / name
        with path.create(overwrite=not path.has_rename, read_only=self._read_only) as writer:
            file.write_arrays(self.files[name], self.metadata, writer, path)
        self._written.append(path)

    def discard(self) -> None:
        """Remove the files that this process wrote. Call it only if there is surely no index."""
        for path in self._written:
            with contextlib.suppress(OSError):
                path.remove()

    def write_index(self) -> None:
        index = {
            "metadata": {"total_size": sum(array.nbytes for group in self.files.values() for array in group.values())},
            "weight_map": {name: file_name for file_name, group in self.files.items() for name in group},
        }
        text = msgspec.json.format(msgspec.json.encode(index)) + b"\n"
        (self.folder / (self._stem + SUFFIX)).write_bytes(text, overwrite=False, read_only=self._read_only)


def _grouped(arrays: dict[str, Array], shard_size: int) -> list[dict[str, Array]]:
    groups: list[dict[str, Array]] = [{}]
    room = shard_size
    for name, array in arrays.items():
        if array.nbytes > room and groups[-1]:
            groups.append({})
            room = shard_size
        groups[-1][name] = array
        room -= array.nbytes
    return groups


def write(snapshot: Snapshot, dest: Destination) -> None:
    export = Export(snapshot, dest)
    export.check_free()
    try:
        for name in export.files:
            export.write_file(name)
    except BaseException:
        export.discard()
        raise
    export.write_index()
