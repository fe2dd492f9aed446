"""Instances: objects that are stored as a branch of their attributes, with their class's name."""

from statekeep.snapshot.tree import Branch, Node

CLASS = "class"
"""The attribute that marks such a branch. It has the dotted name, which nothing imports."""

IDENTITY = "identity"
"""An attribute that is equal on two such branches if they were one object."""


def class_of(node: Node) -> str | None:
    """None for any other node."""
    return str(node.attrs[CLASS]) if type(node) is Branch and CLASS in node.attrs else None
