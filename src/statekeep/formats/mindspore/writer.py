"""Write a checkpoint that MindSpore's `load_checkpoint` reads."""

import numpy as np

from statekeep.formats.base import refuse
from statekeep.formats.common import flat, protobuf
from statekeep.formats.common.flat import FlatValue
from statekeep.formats.mindspore.reader import DTYPES
from statekeep.native.destination import Destination
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Snapshot

SLICE = 512 << 20
"""MindSpore's own threshold, and a whole number of our blocks."""

_TYPES = {name: spelled for spelled, name in DTYPES.items()}


def _fit(_: str, entry: FlatValue) -> FlatValue:
    if isinstance(entry, str):
        return entry
    array = flat.numeric(entry, lambda dtype: dtypes.name_of(dtype) in _TYPES)
    if array.shape == (0,):
        raise ValueError("shape (0,), which MindSpore reads as the number 0")
    return array


def _record(name: str, dims: tuple[int, ...], kind: str, size: int) -> bytes:
    """All of a record but its `size` bytes of content."""
    tensor = b"".join(protobuf.integer(1, n) for n in dims) + protobuf.message(2, kind.encode())
    value = protobuf.message(1, name.encode()) + protobuf.message(2, tensor + protobuf.message(3, b"", size), size)
    return protobuf.message(1, value, size)


def write(snapshot: Snapshot, dest: Destination) -> None:
    entries = flat.entries(snapshot, dest, "mindspore", _fit)
    refuse(dest, "mindspore", [] if entries else [("", "a state with no entries")])
    with dest.create() as writer:
        stream = writer.stream
        for name, entry in entries.items():
            if isinstance(entry, Array):
                array, dims, kind = entry, entry.shape, _TYPES[dtypes.name_of(entry.dtype)]
            else:
                array, dims, kind = Array.of(np.array(entry)), (0,), "str"
            if not array.nbytes:
                stream.write(_record(name, dims, kind, 0))
            done = 0
            for block in array.blocks():
                if done % SLICE == 0:
                    stream.write(_record(name, dims, kind, min(SLICE, array.nbytes - done)))
                done += stream.write(block)
        if "model_type" in snapshot.metadata:
            stream.write(protobuf.message(2, str(snapshot.metadata["model_type"]).encode()))
