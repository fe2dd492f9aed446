"""A small value as bytes, which later changes to the value do not reach, and which are equal for equal values."""

import math
from typing import Any

import msgspec
import numpy as np

from statekeep.errors import UnsupportedValueError
from statekeep.native import tree_json
from statekeep.objects import apply
from statekeep.objects.capture import to_snapshot, walk
from statekeep.objects.growth import Grown, Outline
from statekeep.objects.match import match
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.selection import NameFilter, for_rank
from statekeep.snapshot.tree import Branch, Snapshot

_KEY = "value"
_EVERYTHING = NameFilter()
_NOTHING = Outline(walk({}, _EVERYTHING), _EVERYTHING, 0)


class _Frozen(msgspec.Struct, array_like=True):
    tree: Any
    arrays: list[tuple[str, tuple[int, ...], str, bytes]]
    """The dtype, the shape, the kind and the values of each."""
    grown: Grown


def freeze(value: object, most_bytes: float = math.inf) -> bytes | None:
    """None if the value cannot be saved, or is too large."""
    try:
        walked = walk({_KEY: value}, _EVERYTHING)
        tree = for_rank(to_snapshot(walked, _EVERYTHING), 0).tree
    except UnsupportedValueError:
        return None
    arrays = list(trees.arrays(tree))
    if sum(array.nbytes for array in arrays) > most_bytes or any(array.shard for array in arrays):
        return None
    encoded = tree_json.encode(tree, {array: number for number, array in enumerate(arrays)}.__getitem__)
    rows = [(dtypes.name_of(array.dtype), array.shape, array.kind, array.numpy().tobytes()) for array in arrays]
    is_simple = type(value) is np.ndarray or (type(value) is list and type(tree.items[_KEY]) is not Branch)
    frozen = msgspec.msgpack.encode(_Frozen(encoded, rows, Grown() if is_simple else _NOTHING.growth(walked)))
    return frozen if len(frozen) <= most_bytes else None


def thaw(frozen: bytes, into: object = None) -> Any:
    """The value again. `into` is filled in place and returned, where it can be."""
    contents = msgspec.msgpack.decode(frozen, type=_Frozen)
    arrays = [
        Array.of(np.frombuffer(values, dtypes.parse(dtype)).reshape(shape), kind)
        for dtype, shape, kind, values in contents.arrays
    ]
    stored = Snapshot(tree_json.decode(contents.tree, arrays, "a step's record"), exact_types=True)
    holder = {_KEY: into}
    walked = walk(holder, _EVERYTHING)
    changed = Outline(walked, _EVERYTHING, 0).changes_to_undo(walked, stored)
    matched = match(holder, stored, _EVERYTHING, leeway=contents.grown.leeway(changed))
    apply.read_arrays(matched)
    apply.update_objects(matched)
    return holder[_KEY]
