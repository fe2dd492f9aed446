"""Several safetensors files under a Hugging Face index."""

import contextlib
import errno
from typing import Any

import msgspec

from statekeep.errors import CorruptCheckpointError, printable
from statekeep.formats.base import Destination, Source, parsing
from statekeep.formats.safetensors import file, layout
from statekeep.state.arrays import Array
from statekeep.state.tree import Snapshot
from statekeep.storage import Path, as_path

SUFFIX = ".safetensors.index.json"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


def recognises(source: Source) -> bool:
    text = source.head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return text[:1] == b"{" and (b'"weight_map"' in text or source.place.name.lower().endswith(".index.json"))


def shard_names(source: Source) -> dict[str, str]:
    """Each array's file, by the index."""
    import json  # It also takes the byte order marks and UTF-16 that an editor on Windows leaves.

    with parsing(source.name):
        if source.reader.size > layout.MAX_HEADER:
            raise ValueError("it is too large for an index")
        return msgspec.convert(json.loads(source.reader.read(0, source.reader.size)), _Index).weight_map


def missing_shard(index: str, shard: object) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{index} needs the shard {printable(shard)}, which is missing. Copy it too."
    )


def read(source: Source) -> Snapshot:
    folder = as_path(source.place, "A sharded checkpoint").parent
    shards: dict[str, dict[str, Array]] = {}
    arrays: dict[str, Array] = {}
    metadata: dict[str, str] = {}
    for name, shard in shard_names(source).items():
        with parsing(source.name):
            if shard not in shards:
                try:
                    reader = source.resources.enter_context((folder / shard).open())
                except (FileNotFoundError, IsADirectoryError):
                    raise missing_shard(source.name, shard) from None
                metadata, shards[shard] = file.read_arrays(reader)
            if name not in shards[shard]:
                raise ValueError(f"it places {name} in {shard}, which does not hold it")
        arrays[name] = shards[shard][name]
    metadata.pop("format", None)
    return file.with_notes(arrays, metadata, source.name)


def write(snapshot: Snapshot, dest: Destination) -> None:
    """`dest` is a folder, or the name that the file would have had unsharded."""
    assert dest.shard_size
    arrays, metadata = file.flatten(snapshot, dest)
    groups: list[dict[str, Array]] = [{}]
    room = dest.shard_size
    for name, array in arrays.items():
        if array.nbytes > room and groups[-1]:
            groups.append({})
            room = dest.shard_size
        groups[-1][name] = array
        room -= array.nbytes

    folder, stem = as_path(dest.place, "shard_size"), "model"
    for suffix in (SUFFIX, ".safetensors"):
        if dest.place.name.lower().endswith(suffix):
            folder, stem = folder.parent, dest.place.name[: -len(suffix)]
    paths = [folder / f"{stem}-{i + 1:05d}-of-{len(groups):05d}.safetensors" for i in range(len(groups))]
    # A whole file of that name would be read in preference to the index.
    for path in (folder / (stem + SUFFIX), folder / f"{stem}.safetensors", *paths):
        if path.kind():
            message = "Shards cannot be replaced atomically, so write to a new folder or remove the old ones"
            raise FileExistsError(errno.EEXIST, message, str(path))

    index = {
        "metadata": {"total_size": sum(array.nbytes for array in arrays.values())},
        "weight_map": {name: path.name for path, group in zip(paths, groups, strict=True) for name in group},
    }
    written: list[Path] = []
    try:
        for path, group in zip(paths, groups, strict=True):
            with path.create(overwrite=not path.has_locks, read_only=dest.read_only) as writer:
                file.write_arrays(group, metadata, writer, path)
            written.append(path)
    except BaseException:
        for path in written:
            with contextlib.suppress(OSError):
                path.remove()
        raise
    text = msgspec.json.format(msgspec.json.encode(index)) + b"\n"
    (folder / (stem + SUFFIX)).write_bytes(text, overwrite=False, read_only=dest.read_only)
