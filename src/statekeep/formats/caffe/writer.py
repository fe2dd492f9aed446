"""Write a `.caffemodel` of modern layers, or a `.solverstate`."""

import re

from statekeep.formats.base import refuse
from statekeep.formats.common import flat, protobuf
from statekeep.formats.common.flat import FlatValue
from statekeep.native.destination import Destination
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Snapshot

_BLOB_NAME = re.compile(r"(.*?)(?:/param:|@param|/)(\d+)", re.DOTALL)
_COUNTERS = {"iter": 1, "current_step": 4}

_Parts = list[bytes | Array]


def write(snapshot: Snapshot, dest: Destination) -> None:
    names = trees.leaves(snapshot.tree)
    is_state = "iter" in names or dest.place.name.lower().endswith(".solverstate")
    layers: dict[str, dict[int, Array]] = {}

    def fit(name: str, entry: FlatValue) -> FlatValue:
        if is_state and name == "learned_net" and isinstance(entry, str):
            return entry
        if is_state and name in _COUNTERS:
            array = flat.numeric(entry, lambda dtype: dtype.kind in "iu")
            if array.nbytes != array.dtype.itemsize or not 0 <= array.numpy().item() < 1 << 31:
                raise ValueError("not one number from 0 to 2**31")
            return array
        match = _BLOB_NAME.fullmatch(name)
        if is_state and not (match and match[1] == "history"):
            raise ValueError("a solver state holds iter, current_step, learned_net and history/<i>")
        if not match:
            raise ValueError("blobs are named <layer>/<i> or <layer>/param:<i>; use rename")
        array = flat.numeric(entry, dtypes.is_float)
        array = array if array.dtype.itemsize >= 4 else array.cast(dtypes.parse("float32"))
        if layers.setdefault(match[1], {}).setdefault(int(match[2]), array) is not array:
            raise ValueError("a second name for one blob")
        return array

    entries = flat.entries(snapshot, dest, "caffe", fit)
    incomplete = [name for name, blobs in layers.items() if sorted(blobs) != list(range(len(blobs)))]
    refuse(dest, "caffe", [(name, "blobs have only positions, so none may be left out") for name in incomplete])
    parts: _Parts = []
    if is_state:
        counts = {key: a.numpy().item() if isinstance(a := entries.get(key), Array) else 0 for key in _COUNTERS}
        parts += [protobuf.integer(number, counts[key]) for key, number in _COUNTERS.items()]
        if isinstance(path := entries.get("learned_net"), str):
            parts.append(protobuf.message(2, path.encode()))
        parts += _blobs(3, layers.get("history", {}))
    else:
        refuse(dest, "caffe", [] if layers else [("", "a state with no arrays")])
        if "name" in snapshot.metadata:
            parts.append(protobuf.message(1, str(snapshot.metadata["name"]).encode()))
        for name, blobs in layers.items():
            content = _blobs(7, blobs)
            parts += [protobuf.message(100, protobuf.message(1, name.encode()), _size(content)), *content]
    if _size(parts) >= 1 << 31:
        refuse(dest, "caffe", [("", f"{_size(parts):,} bytes in all, and Caffe reads under 2 GiB")])
    with dest.create() as writer:
        for part in parts:
            for block in part.blocks() if isinstance(part, Array) else [part]:
                writer.stream.write(block)


def _size(parts: _Parts) -> int:
    return sum(part.nbytes if isinstance(part, Array) else len(part) for part in parts)


def _blobs(number: int, blobs: dict[int, Array]) -> _Parts:
    parts: _Parts = []
    for _, array in sorted(blobs.items(), key=lambda item: item[0]):
        # Caffe lets (1, 1, 1, N) from an old file fit a bias of (N,) only in the legacy fields.
        padded = len(array.shape) == 4 and array.shape[0] == 1
        head = b"".join(protobuf.integer(i, n) for i, n in enumerate(array.shape, 1)) if padded else b""
        head += protobuf.message(7, protobuf.message(1, b"".join(map(protobuf.varint, array.shape))))
        head += protobuf.message(5 if array.dtype.itemsize == 4 else 8, b"", array.nbytes)
        parts += [protobuf.message(number, head, array.nbytes), array]
    return parts
