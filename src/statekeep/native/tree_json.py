"""Trees and plain values as JSON. Whatever JSON lacks is a list that starts with a tag."""

import ast
import base64
import datetime
import math
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from statekeep.errors import FormatError
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import MAX_DEPTH, SEQUENCES, Branch, Node
from statekeep.snapshot.values import Tagged, is_key

_BRANCHES = SEQUENCES | {"dict", "ordered", "counter", "defaultdict", "namespace", "simple-namespace"}
_BRANCHES |= {"object", "ranks"}
_TAGGED = frozenset({"class", "enum", "torch.dtype", "torch.device", "torch.Size"})
_COLLECTIONS: dict[str, type] = {"[]": list, "()": tuple, "set": set, "frozenset": frozenset}
_COLLECTION_TAGS = {cls: tag for tag, cls in _COLLECTIONS.items()}


def encode(node: Node, number: Callable[[Array], int]) -> Any:
    """`number` gives each array its place in the manifest's table."""
    kind = type(node)
    if kind is Array:
        return ("array", number(node))
    if kind is Branch:
        keys = [key if type(key) is str and key.isascii() else encode(key, number) for key in node.items]
        children = [encode(child, number) for child in node.items.values()]
        return (node.kind, keys, children, *([dict(node.attrs)] if node.attrs else []))
    if node is None or kind is bool or kind is msgspec.Raw:  # The last has been encoded already.
        return node
    if kind is int:
        return node if abs(node) <= 1 << 53 else ("int", hex(node))
    if kind is float:
        return node if math.isfinite(node) else ("float", repr(math.copysign(1, node))[:-3] + repr(abs(node)))
    if kind is str:
        return node if node.isascii() or _is_unicode(node) else ("str", _text(node.encode(errors="surrogatepass")))
    if kind in _COLLECTION_TAGS:
        items = [encode(item, number) for item in node]
        return (_COLLECTION_TAGS[kind], items if kind in (list, tuple) else sorted(items, key=repr))
    if kind is Tagged:
        return (node.tag, encode(node.value, number))
    return _encode_standard(node, number)


def _encode_standard(value: Any, number: Callable[[Array], int]) -> Any:
    if isinstance(value, bytes | bytearray):
        return ("bytes" if isinstance(value, bytes) else "bytearray", _text(value))
    if isinstance(value, complex):
        return ("complex", encode(value.real, number), encode(value.imag, number))
    if isinstance(value, range):
        return ("range", *(encode(n, number) for n in (value.start, value.stop, value.step)))
    if isinstance(value, pathlib.PurePath):
        pure = "windows-path" if isinstance(value, pathlib.PureWindowsPath) else "posix-path"
        return ("path" if isinstance(value, pathlib.Path) else pure, encode(value.as_posix(), number))
    if isinstance(value, datetime.timedelta):
        return ("timedelta", value.days, value.seconds, value.microseconds)
    if isinstance(value, datetime.date | datetime.time):
        return (type(value).__name__, value.isoformat())
    assert isinstance(value, np.dtype), f"{type(value)} is not a plain value"
    return ("dtype", repr(value.descr) if value.names else value.str if dtypes.is_standard(value) else value.name)


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _text(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _dtype(name: str) -> Any:
    if name.startswith("["):
        return np.lib.format.descr_to_dtype(ast.literal_eval(name))
    return np.dtype(name) if name[0] in "<>|" else dtypes.parse(name)


_STANDARD: dict[str, Callable[..., Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "str": lambda text: base64.b64decode(text).decode(errors="surrogatepass"),
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "complex": complex,
    "range": range,
    "path": pathlib.Path,
    "posix-path": pathlib.PurePosixPath,
    "windows-path": pathlib.PureWindowsPath,
    "timedelta": datetime.timedelta,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "time": datetime.time.fromisoformat,
    "dtype": _dtype,
}


def decode(data: Any, arrays: Sequence[Array], where: str, depth: int = 0) -> Node:
    if type(data) is not list:
        if type(data) is dict:
            raise ValueError("its tree holds an untagged object")
        return data
    tag = data[0]
    if tag == "array":
        return arrays[data[1]]
    if depth > 2 * MAX_DEPTH:
        raise ValueError("its tree is nested too deeply")
    if tag in _BRANCHES:
        keys = [key if type(key) is str else _key(decode(key, (), where, depth + 1)) for key in data[1]]
        children = [decode(child, arrays, where, depth + 1) for child in data[2]]
        return Branch(tag, dict(zip(keys, children, strict=True)), dict(data[3]) if len(data) > 3 else None)
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](_key(decode(item, (), where, depth + 1)) for item in data[1])
    if tag in _TAGGED:
        return Tagged(tag, _key(decode(data[1], (), where, depth + 1)))
    if tag in _STANDARD:
        try:
            return _STANDARD[tag](*(decode(part, (), where, depth + 1) for part in data[1:]))
        except SyntaxError as error:
            raise ValueError(error) from error
    raise FormatError(f"{where} holds a kind of value, {tag!r}, that is new to this statekeep. Upgrade it.")


def _key(value: Any) -> Any:
    if not is_key(value):
        raise ValueError("its tree holds a container where a plain value belongs")
    return value
