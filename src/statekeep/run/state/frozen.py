"""A small value as bytes, which later changes to the value do not reach, and which are equal for equal values."""

import math
from typing import Any

import msgspec
import numpy as np

from statekeep.adapters.base import Refused
from statekeep.errors import UnsupportedValueError
from statekeep.native import tree_json
from statekeep.objects import apply
from statekeep.objects.capture import walk
from statekeep.objects.growth import Grown, Outline
from statekeep.objects.match import match
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.selection import NameFilter, for_rank
from statekeep.snapshot.tree import Snapshot
from statekeep.snapshot.values import Tagged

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
        tree = walked.tree
        leaves = trees.leaves(tree).values()
    except UnsupportedValueError:
        return None
    arrays = list(dict.fromkeys(leaf for leaf in leaves if type(leaf) is Array))
    if any(type(leaf) is Refused for leaf in leaves) or any(array.boxes is not None for array in arrays):
        return None
    if sum(array.nbytes for array in arrays) > most_bytes:
        return None
    encoded = tree_json.encode(tree, {array: number for number, array in enumerate(arrays)}.__getitem__)
    rows = [(dtypes.name_of(array.dtype), array.shape, array.kind, array.numpy().tobytes()) for array in arrays]
    has_own_types = (
        any(branch.kind == "object" for branch in walked.live)
        or any(type(leaf) is Tagged for leaf in leaves)
        or any(array.kind not in ("numpy", "scalar") for array in arrays)
    )
    frozen = msgspec.msgpack.encode(_Frozen(encoded, rows, _NOTHING.growth(walked) if has_own_types else Grown()))
    return frozen if len(frozen) <= most_bytes else None


def thaw(frozen: bytes, into: object = None) -> Any:
    """The value again. `into` is filled in place and returned, where it can be."""
    contents = msgspec.msgpack.decode(frozen, type=_Frozen)
    arrays = [
        Array.of(np.frombuffer(values, dtypes.parse(dtype)).reshape(shape), kind)
        for dtype, shape, kind, values in contents.arrays
    ]
    stored = for_rank(Snapshot(tree_json.decode(contents.tree, arrays, "a step's record"), exact_types=True), 0)
    holder = {_KEY: into}
    walked = walk(holder, _EVERYTHING)
    changed = Outline(walked, _EVERYTHING, 0).changes_to_undo(walked, stored)
    matched = match(holder, stored, _EVERYTHING, leeway=contents.grown.leeway(changed))
    apply.read_arrays(matched)
    apply.update_objects(matched)
    return holder[_KEY]
