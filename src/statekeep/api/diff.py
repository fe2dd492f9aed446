"""`diff`."""

import contextlib
import dataclasses
import itertools
import math
from pathlib import PurePath
from typing import Any

import numpy as np

from statekeep.api import options
from statekeep.api.reading import Selection
from statekeep.distributed.own_values import warn_of_rank_0s_values
from statekeep.formats.opening import open_snapshot
from statekeep.runtime import progress
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, bytes_of
from statekeep.snapshot.dtypes import NDArray
from statekeep.snapshot.selection import NameFilter, subtree
from statekeep.snapshot.tree import Node, Snapshot
from statekeep.storage.base import Place
from statekeep.storage.locating import Location, locate

_CHUNK = 1 << 19  # Elements at a time: whole blocks of the widest real dtype, and little memory once widened.


@dataclasses.dataclass(frozen=True)
class Change:
    """How one entry differs between two checkpoints.

    Attributes:
        before: The first checkpoint's plain value, or its array's dtype as text.
        after: The same for the second checkpoint.
        count: How many elements differ.
        max_abs: The largest absolute difference, or None if the entry holds no numbers.

    Example:
        ```python
        sk.save({"lr": 0.5}, "a.safetensors")
        sk.save({"lr": 0.25}, "b.safetensors")
        assert sk.diff("a.safetensors", "b.safetensors").changed["lr"].max_abs == 0.25
        ```
    """

    before: Any
    after: Any
    count: int
    max_abs: float | None


@dataclasses.dataclass(frozen=True)
class Diff:
    """What `diff` found. It is false when nothing differs.

    Attributes:
        added: The names that only the second checkpoint has.
        removed: The names that only the first has.
        reshaped: For each array whose shape differs, the two shapes.
        changed: For each entry whose values or dtype differ, a `Change`.

    Example:
        ```python
        if found := sk.diff("state.safetensors", "state.safetensors"):
            print(found.added, found.removed, list(found.changed))
        ```
    """

    added: list[str]
    removed: list[str]
    reshaped: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]
    changed: dict[str, Change]

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.reshaped or self.changed)


def diff(
    a: Location, b: Location, *, rtol: float = 0, atol: float = 0, decryption_key: bytes | str | None = None
) -> Diff:
    """Compare two checkpoints of any formats, by name.

    With no tolerance, arrays must have the same dtype and bits. With one, numbers of any dtype are equal when
    `|a - b| <= atol + rtol * |b|`. A number equals an array that holds just that number.

    Args:
        a: A path, a URL or a binary file object. A run's folder means its latest step.
        b: The checkpoint to compare it with.
        rtol: The relative difference to allow.
        atol: The absolute difference to allow.
        decryption_key: The key of whichever is encrypted.

    Returns:
        The differences, as an object that is false when there are none.

    Raises:
        CorruptCheckpointError: One of them is damaged.
        FormatError: A format is unknown or too new, or needs an extra or a key.
        FileNotFoundError: One of them does not exist.
        ValueError: A tolerance is negative.

    Example:
        ```python
        sk.convert("state.safetensors", "copy.pt")
        assert not sk.diff("state.safetensors", "copy.pt")
        ```
    """
    whole = Selection(None, NameFilter())
    return diff_selection(locate(a), locate(b), whole, rtol, atol, options.key_bytes(decryption_key))


def diff_selection(a: Place, b: Place, selection: Selection, rtol: float, atol: float, key: bytes | None) -> Diff:
    """The two are often laid out differently, so `root` and `rename` each apply to whichever they suit."""
    if not (rtol >= 0 and atol >= 0):
        raise ValueError("rtol and atol cannot be negative.")
    with open_snapshot(a, key=key) as first, open_snapshot(b, key=key) as second:
        for snapshot in (first, second):
            snapshot.check()
            warn_of_rank_0s_values(snapshot)
        has_root = [_has_root(snapshot, selection.root) for snapshot in (first, second)]
        roots = [selection.root if found or not any(has_root) else None for found in has_root]
        old, new = _paired(selection._replace(root=roots[0]), first, selection._replace(root=roots[1]), second)
        selection.name_filter.warn_of_unused()
        found = Diff([name for name in new if name not in old], [name for name in old if name not in new], {}, {})
        for name in (name for name in old if name in new):
            _compare(name, old[name], new[name], rtol, atol, found)
        return found


def _has_root(snapshot: Snapshot, root: str | None) -> bool:
    with contextlib.suppress(KeyError):
        return bool(root) and subtree(snapshot.tree, str(root).rstrip("/")) is not None
    return False


def _paired(of_a: Selection, a: Snapshot, of_b: Selection, b: Snapshot) -> tuple[dict[str, Node], dict[str, Node]]:
    """The entries of each, with `rename` applied to both, to the first or to the second: whichever pairs most."""
    pairs = itertools.product(_namings(of_a, a), _namings(of_b, b))
    return max(pairs, key=lambda pair: len(pair[0].keys() & pair[1].keys()))


def _namings(selection: Selection, snapshot: Snapshot) -> list[dict[str, Node]]:
    choices = [selection, selection._replace(rename=None)] if selection.rename else [selection]
    return [trees.leaves(choice.of(snapshot).tree) for choice in choices]


def _compare(name: str, a: Node, b: Node, rtol: float, atol: float, found: Diff) -> None:
    if type(a) is Array and type(b) is Array:
        if a.shape != b.shape:
            found.reshaped[name] = (a.shape, b.shape)
            return
        count, largest = _compare_arrays(a, b, rtol, atol)
        if count or (a.dtype != b.dtype and not (rtol or atol)):
            found.changed[name] = Change(dtypes.name_of(a.dtype), dtypes.name_of(b.dtype), count, largest)
        return
    x, y = _as_value(a, b), _as_value(b, a)
    if not _equal(x, y, rtol, atol):
        numbers = all(isinstance(value, int | float) and abs(value) < 1e308 for value in (x, y))
        found.changed[name] = Change(x, y, 1, float(abs(x - y)) if numbers else None)


def _as_value(node: Node, other: Node) -> Any:
    if type(node) is not Array:
        return trees.plain_value(node)
    if node.kind == "bytes":
        return node.numpy().tobytes()
    if isinstance(other, list | tuple) and node.shape == (len(other),):
        return node.numpy().tolist()
    return node.numpy().item() if math.prod(node.shape) == 1 else f"an array of shape {node.shape}"


def _equal(x: Any, y: Any, rtol: float, atol: float) -> bool:
    if isinstance(x, list | tuple) and isinstance(y, list | tuple):
        return len(x) == len(y) and all(_equal(p, q, rtol, atol) for p, q in zip(x, y, strict=True))
    if isinstance(x, np.dtype | PurePath) or isinstance(y, np.dtype | PurePath):  # Most formats hold them as text.
        return str(x) == str(y)
    if x == y or (x != x and y != y):
        return True
    numbers = all(isinstance(value, int | float | complex) and abs(value) < 1e308 for value in (x, y))
    return numbers and bool(rtol or atol) and abs(x - y) <= atol + rtol * abs(y)


def _read(array: Array, low: int, count: int) -> NDArray:
    values = np.empty(count, array.dtype)
    array.read_into(low * array.dtype.itemsize, bytes_of(values))
    return values


def _compare_arrays(a: Array, b: Array, rtol: float, atol: float) -> tuple[int, float | None]:
    numeric = all(dtypes.is_float(array.dtype) or array.dtype.kind in "biuc" for array in (a, b))
    size, count, largest = math.prod(a.shape), 0, 0.0
    step = max(1, 8 * _CHUNK // min(a.dtype.itemsize, b.dtype.itemsize))
    for low in range(0, size, step):
        x, y = (_read(array, low, min(step, size - low)) for array in (a, b))
        progress.advance(x.nbytes)
        if a.dtype == b.dtype and np.array_equal(x.view(np.uint8), y.view(np.uint8)):
            continue
        for at in range(0, len(x), _CHUNK):
            differs, difference = _differences(x[at : at + _CHUNK], y[at : at + _CHUNK], numeric, rtol, atol)
            count, largest = count + differs, max(largest, difference)
    return count, largest if numeric else None


def _differences(x: NDArray, y: NDArray, numeric: bool, rtol: float, atol: float) -> tuple[int, float]:
    unequal = np.ones(len(x), bool)
    if x.dtype == y.dtype:
        unequal = (x.view(np.uint8) != y.view(np.uint8)).reshape(len(x), -1).any(axis=1)
    if not numeric:
        return int(unequal.sum()), 0.0
    wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64
    with np.errstate(all="ignore"):
        p, q = x.astype(wide), y.astype(wide)
        if rtol or atol or x.dtype != y.dtype:
            unequal &= ~np.isclose(p, q, rtol, atol, equal_nan=True)
        same = (p == q) | (np.isnan(p) & np.isnan(q))
        differences = np.nan_to_num(np.abs(p - q)[unequal & ~same], nan=np.inf, posinf=np.inf)
    return int(unequal.sum()), float(differences.max(initial=0))
