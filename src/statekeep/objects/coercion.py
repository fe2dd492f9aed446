"""Give a stored plain value the type that the target has in its place."""

import enum
import pathlib
from typing import Any

from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node
from statekeep.snapshot.values import Tagged, class_name, untagged

AS_STORED: Any = object()


def coerce(current: Any, node: Node, *, exact_types: bool) -> Any:
    """The value to put in place of `current`, or AS_STORED. ValueError, with the reason, if there is none.

    Without `exact_types`, the format may have stored a number as an array, or lost a container's type.
    """
    if isinstance(current, enum.Enum):
        return _member(type(current), _item(node))
    if isinstance(current, type):
        if untagged(node) != class_name(current):
            raise ValueError(f"class {untagged(node)} in the file, {class_name(current)} in the target")
        return current
    if type(node) is Array:
        return _from_array(current, node, exact_types)
    if isinstance(current, set | frozenset) and isinstance(node, set | frozenset):
        classes = {type(member) for member in current if isinstance(member, enum.Enum)}
        if len(classes) == 1 and all(type(member) is Tagged for member in node):
            return type(current)(_member(next(iter(classes)), member) for member in node)
    if not exact_types and type(current) in (list, tuple, set, frozenset) and type(node) in (list, tuple, set):
        return type(current)(node)
    if not exact_types and isinstance(current, pathlib.PurePath) and isinstance(node, str | pathlib.PurePath):
        return type(current)(node)
    return AS_STORED


def _item(node: Node) -> Any:
    if type(node) is Branch and node.kind == "object" and type(args := node.items.get("args")) is list and args:
        return args[0]  # A pickle holds a member as the call that makes it.
    return node.numpy().item() if type(node) is Array and node.nbytes == node.dtype.itemsize else node


def _member(cls: type[enum.Enum], stored: Any) -> enum.Enum:
    value = untagged(stored)
    try:
        return cls(value)
    except ValueError:
        if isinstance(value, str) and value in cls.__members__:
            return cls[value]
        raise ValueError(f"{value!r} in the file, which is no {cls.__name__}") from None


def _from_array(current: Any, array: Array, exact_types: bool) -> Any:
    floating = dtypes.is_float(array.dtype)
    if array.kind == "bytes" or not (floating or array.dtype.kind in "biu"):
        return AS_STORED
    if type(current) in (list, tuple) and len(array.shape) == 1 and not exact_types:
        return type(current)(array.numpy().tolist())
    if type(current) not in (bool, int, float) or array.nbytes != array.dtype.itemsize:
        return AS_STORED
    if exact_types and (array.kind != "numpy" or (floating and array.dtype.itemsize < 8)):
        return AS_STORED
    number = float(array.numpy().reshape(())) if floating else array.numpy().item()
    exact = type(current) is float or (float(number).is_integer() and type(current)(number) == number)
    return type(current)(number) if exact else number
