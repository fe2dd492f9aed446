"""Composites: tensors that are stored as a branch of parts, such as sparse and quantized ones."""

from collections.abc import Sequence

from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node

DESCRIPTION = "tensor"
"""The attribute that marks such a branch. It has the tensor's kind, shape and dtype, as text."""

CONTEXT = "__context__"
"""The entry with a subclass's metadata, as `__tensor_flatten__` gave it."""

ATTRIBUTES = "__attributes__"
"""In its place for a subclass that was pickled: the attributes that are no tensors."""


def describe(kind: str, shape: Sequence[int], dtype: object) -> str:
    """Such as "sparse_csr [3, 4] of float32"."""
    return f"{kind} {list(shape)} of {dtype}".replace("torch.", "")


def description(node: Node) -> str | None:
    """None for any other node."""
    return str(node.attrs[DESCRIPTION]) if type(node) is Branch and DESCRIPTION in node.attrs else None


def descriptions(tree: Node) -> list[tuple[str, str]]:
    """Each composite's name and description."""
    return [(name or "", text) for name, branch in trees.branches(tree) if (text := description(branch))]


def parts(tree: Node) -> set[Array]:
    """The arrays that mean nothing on their own, so that they must not be cast or averaged."""
    return {array for _, branch in trees.branches(tree) if description(branch) for array in trees.arrays(branch)}
