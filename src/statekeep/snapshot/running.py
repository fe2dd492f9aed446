"""Running values: what a metric has counted so far. They lie beside a model's entries, and are none of its state dict.

Only a restore takes them. A load and an export give the model as its own `state_dict` does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from statekeep.errors import parsing
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node, prefix_of

KEY = "__running__"
"""Follows the metric's dotted path in the model."""

_INLINE = {"inline": True}


def is_key(key: object) -> bool:
    return type(key) is str and (key == KEY or key.endswith("." + KEY))


def metric_name(name: str) -> str:
    """That of the metric whose running values have this name."""
    return name.removesuffix(KEY).rstrip("./")


def keys_in(node: Node) -> list[str]:
    is_model = type(node) is Branch and "_metadata" in node.attrs
    return list(filter(is_key, node.items)) if is_model else []


def names(tree: Node) -> list[str]:
    return [prefix_of(name) + key for name, branch in trees.branches(tree) for key in keys_in(branch)]


def own_items(branch: Branch) -> dict[Any, Node]:
    """A branch's children, less the running values."""
    keys = keys_in(branch)
    return {key: node for key, node in branch.items.items() if key not in keys} if keys else branch.items


def dropped(tree: Node) -> Node:
    """The tree with no running values."""
    if type(tree) is not Branch:
        return tree
    return Branch(tree.kind, {key: dropped(node) for key, node in own_items(tree).items()}, tree.attrs)


def lone_metrics(tree: Node) -> list[str]:
    """The names of the metrics that are in no model, and have nothing but running values."""
    found = ((name, branch) for name, branch in trees.branches(tree) if KEY in keys_in(branch))
    return [prefix_of(name) + KEY for name, branch in found if len(branch.items) == 1]


def nbytes_at_top(tree: Node) -> int:
    return sum(array.nbytes for key in keys_in(tree) for array in trees.arrays(tree.items[key]))


def changed_at_top(tree: Branch, change: Callable[[Array], Node]) -> Branch:
    return tree.with_items(tree.items | {key: trees.map_arrays(tree.items[key], change) for key in keys_in(tree)})


def inline(array: Array) -> Branch:
    """An array as plain values, which a file has in its manifest, where other readers do not look."""
    items = {"dtype": dtypes.name_of(array.dtype), "shape": array.shape, "kind": array.kind}
    return Branch("object", {**items, "bytes": array.numpy().tobytes()}, _INLINE)


def with_arrays(node: Node) -> Node:
    """Undo `inline` throughout a tree."""
    if type(node) is not Branch:
        return node
    if node.attrs != _INLINE:
        return Branch(node.kind, {key: with_arrays(child) for key, child in node.items.items()}, node.attrs)
    with parsing("A metric's running value"):
        values = np.frombuffer(node.items["bytes"], dtypes.parse(node.items["dtype"])).reshape(node.items["shape"])
        return Array.of(values, node.items["kind"])
