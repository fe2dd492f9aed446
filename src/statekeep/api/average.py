"""`average`."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterable, Sequence

import numpy as np

from statekeep.api import options
from statekeep.api.convert import Written, check_sizes, wait_for_saves, write_stored
from statekeep.api.reading import Selection
from statekeep.api.save import check_free
from statekeep.distributed.own_values import warn_of_rank_0s_values
from statekeep.errors import MismatchError, UnsupportedValueError, listing
from statekeep.formats import writing
from statekeep.formats.opening import open_snapshot
from statekeep.native.destination import Destination
from statekeep.runtime import buffers
from statekeep.snapshot import composites, dtypes, running
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, Piece, block_ranges, read_by_boxes
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.dtypes import DType, NDArray
from statekeep.snapshot.overflow import Overflows
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.locating import Location, locate


def average(
    sources: Iterable[Location],
    dest: Location,
    *,
    weights: Iterable[float] | None = None,
    root: str | None = None,
    overwrite: bool = False,
    decryption_key: bytes | str | None = None,
) -> None:
    """Write the mean of several checkpoints' floating-point arrays, a block at a time.

    The sum is taken in float64, and stored in the last source's dtype. All else comes from the last source as it is.

    Args:
        sources: Paths, URLs, binary file objects or `Step`s, in any formats.
        dest: Where to write, as for `save`. Its extension selects the format.
        weights: One number from 0 up for each source. They need not add up to 1. By default all are equal.
        root: The name of one subtree of each source, which becomes the whole.
        overwrite: Whether an existing checkpoint at `dest` may be replaced.
        decryption_key: The key of whichever sources are encrypted.

    Raises:
        MismatchError: The sources' floating-point arrays differ in name or shape.
        CorruptCheckpointError: A source is damaged. Nothing was written.
        FormatError: A source cannot be read, or the format cannot be written.
        FileExistsError: `dest` exists, and `overwrite` is False.
        ValueError: There is no source, or the weights are not valid.

    Example:
        ```python
        with sk.Run("runs/soup", {"model": model, "optimizer": optimizer}, every=1) as run:
            for step in run.steps(5):
                train(torch.randn(2, 4))
        sk.average(run.checkpoints[-3:], "soup.safetensors", root="model")
        ```
    """
    if isinstance(sources, str | bytes | os.PathLike):
        raise TypeError("sources must be a list of checkpoints. For a run's steps, pass Run(folder).checkpoints.")
    write_average(list(sources), dest, weights, root, overwrite, options.key_bytes(decryption_key))


def write_average(
    sources: Sequence[Location],
    dest: Location,
    weights: Iterable[float] | None,
    root: str | None,
    overwrite: bool,
    key: bytes | None,
) -> Written:
    shares = _checked_weights(weights, len(sources))
    places, target = [locate(source) for source in sources], Destination(locate(dest), overwrite)
    row = writing.choose_format(target, None)
    wait_for_saves(*places, target.place)
    check_free(target)
    with contextlib.ExitStack() as resources:
        snapshots = []
        for place in places:
            stored = resources.enter_context(open_snapshot(place, key=key))
            stored.check()
            snapshots.append(Selection(root, NameFilter()).of(stored))
            warn_of_rank_0s_values(snapshots[-1])
            check_sizes(snapshots[-1])
        means, last = _means(snapshots, shares, overflows := Overflows()), snapshots[-1]
        result = dataclasses.replace(last, tree=trees.replaced(last.tree, means), step=None)
        written = write_stored(result, row, target)
    overflows.warn(str(target.place), "The last source sets the dtypes, so put the widest last.")
    return written


def _checked_weights(weights: Iterable[float] | None, count: int) -> list[float]:
    if not count:
        raise ValueError("There is nothing to average: give at least one source.")
    given = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(given) != count:
        raise ValueError(f"There are {len(given)} weights for {count} sources. Give one for each.")
    if not all(weight >= 0 for weight in given) or not 0 < sum(given) < math.inf:
        raise ValueError(f"The weights must be finite numbers from 0 up, and not all 0. They are {given}.")
    return given


def _means(snapshots: list[Snapshot], weights: list[float], overflows: Overflows) -> dict[str, Array]:
    """By name. Two names share a mean only if they are tied in every source."""
    floats = [_float_arrays(snapshot) for snapshot in snapshots]
    last = floats[-1]
    for snapshot, arrays in zip(snapshots, floats, strict=True):
        rows = [(name, "is no floating-point array in the first") for name in last if name not in arrays]
        rows += [(name, "is no floating-point array in the second") for name in arrays if name not in last]
        rows += [
            (name, f"shapes {array.shape} and {last[name].shape}")
            for name, array in arrays.items()
            if name in last and array.shape != last[name].shape
        ]
        rows += [
            (name, "is complex in only one")
            for name, array in arrays.items()
            if name in last and (array.dtype.kind == "c") != (last[name].dtype.kind == "c")
        ]
        if rows:
            raise MismatchError(
                f"{snapshot.source} and {snapshots[-1].source} cannot be averaged; nothing was written.\n"
                f"{listing(rows)}\n"
                "Pass root to take a part that they share, or convert one of them first."
            )
    made: dict[tuple[Array, ...], Array] = {}
    means = {}
    for name, like in last.items():
        if (terms := tuple(arrays[name] for arrays in floats)) not in made:
            is_mixed = like.dtype.kind != "c" and any(term.dtype != like.dtype for term in terms)
            dtype = dtypes.parse("float64") if is_mixed else like.dtype
            mean = Array(dtype, like.shape, (_Mean(terms, weights, dtype),), like.kind)
            made[terms] = overflows.watched(name, mean, like.dtype).cast(like.dtype)
        means[name] = made[terms]
    return means


def _float_arrays(snapshot: Snapshot) -> dict[str, Array]:
    """A metric's running values are no weights, and come from the last source."""
    if found := composites.descriptions(snapshot.tree):
        raise UnsupportedValueError(
            f"{snapshot.source} holds tensors whose parts cannot be averaged; nothing was written.\n{listing(found)}\n"
            "Pass root to take another part, or save them as dense tensors."
        )
    leaves = trees.leaves(running.dropped(snapshot.tree))
    return {name: leaf for name, leaf in leaves.items() if type(leaf) is Array and _is_averaged(leaf.dtype)}


def _is_averaged(dtype: DType) -> bool:
    return dtypes.is_float(dtype) or dtype.kind == "c"


class _Mean(Piece):
    __slots__ = ("_dtype", "_terms", "_total")

    def __init__(self, arrays: Sequence[Array], weights: Sequence[float], dtype: DType) -> None:
        self.box, self._dtype, self._total = None, dtype, math.fsum(weights)
        # A source with no weight is left out, so that its NaN or infinity is too.
        self._terms = [(array, weight) for array, weight in zip(arrays, weights, strict=True) if weight]

    @property
    def read_queue(self) -> object:
        queues = (piece.read_queue for array, _ in self._terms for piece in array.pieces)
        return next((queue for queue in queues if queue is not None), None)

    def read_into(self, offset: int, out: memoryview) -> None:
        read_by_boxes(Box.whole((math.prod(self._terms[0][0].shape),)), self._dtype, offset, out, self._compute)

    def _compute(self, box: Box, out: NDArray) -> None:
        first = box.start[0]
        wide: DType = np.dtype("c16" if self._dtype.kind == "c" else "f8")
        total = -np.zeros(box.size, wide)  # Adding to this keeps the sign of a zero.
        with np.errstate(all="ignore"):
            for array, weight in self._terms:
                for low, high in block_ranges(first, first + box.size, array.dtype):
                    with buffers.scratch((high - low) * array.dtype.itemsize) as block:
                        array.read_into(low * array.dtype.itemsize, block)
                        term = np.frombuffer(block, array.dtype).astype(wide)
                    term *= weight
                    total[low - first : high - first] += term
            total /= self._total
            out[...] = total.astype(self._dtype)
