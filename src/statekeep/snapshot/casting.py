"""Cast a snapshot's floating-point arrays as they are read."""

import dataclasses

from statekeep.snapshot import composites, dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, placed
from statekeep.snapshot.overflow import Overflows
from statekeep.snapshot.tree import Snapshot


def with_dtype(snapshot: Snapshot, dtype: dtypes.DType | None, overflows: Overflows) -> Snapshot:
    """Those with no dimensions are counters and rates, and stay as they are. So do the parts of a quantized tensor."""
    if dtype is None:
        return snapshot

    def cast(array: Array, name: str) -> Array:
        if array.boxes is None:
            return overflows.watched(name, array, dtype).cast(dtype)
        parts = ((Array(array.dtype, box.shape, (placed(p, None),)), box) for p in array.pieces if (box := p.box))
        return Array(
            dtype, array.shape, tuple(placed(cast(part, name).pieces[0], box) for part, box in parts), array.kind
        )

    parts = composites.parts(snapshot.tree)
    casts = {
        array: cast(array, name)
        for array, name in trees.arrays(snapshot.tree).items()
        if array.shape and dtypes.is_float(array.dtype) and array.dtype != dtype and array not in parts
    }
    return dataclasses.replace(snapshot, tree=trees.map_arrays(snapshot.tree, lambda array: casts.get(array, array)))
