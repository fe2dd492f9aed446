"""For formats that hold only named arrays: a tree's leaves, with numbers and lists of them as arrays."""

import pathlib
from collections.abc import Callable

import numpy as np

from statekeep.formats.base import refuse
from statekeep.native.destination import Destination
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node, Snapshot
from statekeep.snapshot.values import untagged

FlatValue = Array | str | None
"""What such a format can store under a name."""


def entries(
    snapshot: Snapshot, dest: Destination, format: str, fit: Callable[[str, FlatValue], FlatValue]
) -> dict[str, FlatValue]:
    """`fit` returns an entry as the format stores it, or raises a ValueError that says what it is."""
    found, problems = {}, []
    for name, leaf in trees.leaves(snapshot.tree).items():
        try:
            name.encode()
            found[name] = fit(name, flat_value(leaf))
        except ValueError as error:
            problems.append((name, str(error)))
    refuse(dest, format, problems)
    return found


def flat_value(leaf: Node) -> FlatValue:
    if type(leaf) is Array and leaf.kind != "bytes":
        return leaf
    if type(leaf) is Branch:
        raise ValueError("an empty container")
    value = untagged(leaf)
    if isinstance(value, str | pathlib.PurePath | np.dtype):
        if "\0" in (text := str(value)) or text.encode(errors="replace").decode() != text:
            raise ValueError("text with a NUL or a lone surrogate")
        return text
    if value is None:
        return None
    items = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(item, int | float | complex) for item in items):
        values = np.array(value)
        if values.dtype.kind in "biufc" and all(
            a == b or a != a for a, b in zip(values.reshape(-1).tolist(), items, strict=True)
        ):
            return Array.of(values)
    raise ValueError(f"a plain {'bytes' if type(leaf) is Array else type(value).__name__} that no array can hold")


def numeric(found: FlatValue, allowed: Callable[[dtypes.DType], bool]) -> Array:
    if not isinstance(found, Array):
        raise ValueError("None" if found is None else "text")
    if not allowed(found.dtype):
        hint = "; convert with dtype=float32" if dtypes.is_float(found.dtype) else ""
        raise ValueError(f"dtype {dtypes.name_of(found.dtype)}{hint}")
    return found
