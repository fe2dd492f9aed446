"""What DCP's `HuggingFaceStorageWriter` leaves when each rank writes its own: safetensors files of boxes, no index."""

import contextlib
import json
import re

from statekeep.errors import parsing, warn
from statekeep.formats.base import FolderSource
from statekeep.formats.common.pieces import OffsetPiece
from statekeep.snapshot import boxes
from statekeep.snapshot.arrays import Array, check_shape
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.tree import Branch, Snapshot

_FILE = re.compile(r"shard-(\d+)-model-\d+-of-\d+\.safetensors")
_PLACES = "DCP_SHARDING_INFO"


def read_folder(source: FolderSource) -> Snapshot | None:
    ranks = {name: int(match[1]) for name in source.names if (match := _FILE.fullmatch(name))}
    if not ranks:
        return None
    parts: dict[str, dict[Box, Array]] = {}
    with contextlib.ExitStack() as resources, parsing(where := str(source.folder)):
        for name in ranks:
            file = resources.enter_context(source.open_part(source.folder / name))
            places = json.loads(file.metadata[_PLACES])
            for key, array in file.tree.items.items():
                start = check_shape(places[key]["saved_offsets"], array.dtype)
                parts.setdefault(key, {})[Box(start, array.shape)] = array
        arrays = {name: _joined(name, found) for name, found in parts.items()}
        warn(
            f"{where} has the files of {len({*ranks.values()})} ranks, and does not say how many saved it. If the last "
            "rank's are missing, its arrays are too short. Restore into the model, which checks their shapes."
        )
        return Snapshot(Branch("dict", arrays), resources=resources.pop_all())


def _joined(name: str, parts: dict[Box, Array]) -> Array:
    first = next(iter(parts.values()))
    if not (parts := {box: array for box, array in parts.items() if box.size}):
        return first
    ends = ([at + count for at, count in zip(*box, strict=True)] for box in parts)
    shape = check_shape([max(axis) for axis in zip(*ends, strict=True)], first.dtype)
    if not boxes.tiles(shape, list(parts)) or any(array.dtype != first.dtype for array in parts.values()):
        raise ValueError(f"the ranks' parts of {name} do not make up an array, as when a rank's file is missing")
    pieces = [OffsetPiece(array.pieces[0], 0, box if len(parts) > 1 else None) for box, array in parts.items()]
    return Array(first.dtype, shape, pieces, first.kind)
