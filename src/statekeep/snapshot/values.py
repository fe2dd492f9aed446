"""Plain values: the leaves that are not arrays."""

import datetime
import pathlib
from typing import Any, NamedTuple

import numpy as np

SCALARS = frozenset({type(None), bool, int, float, str})
"""A list or tuple of these alone is one leaf."""

IMMUTABLE = SCALARS | {
    *(complex, bytes, range),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta),
}


class Tagged(NamedTuple):
    """A value whose type belongs to a framework or a user, held as plain data.

    The tags are "class" (a dotted name), "enum" (the member's value), and those of the frameworks' adapters, which
    start with the adapter's name and a dot. docs/format.md lists them.
    """

    tag: str
    value: Any


_OTHER_PLAIN = (bytearray, Tagged, pathlib.PurePath, np.dtype)


def is_plain(value: object) -> bool:
    """Whether `value` can stand in a snapshot as one leaf."""
    if type(value) in IMMUTABLE or isinstance(value, _OTHER_PLAIN):
        return True
    if type(value) is list or type(value) is tuple:
        return SCALARS.issuperset(map(type, value))
    return isinstance(value, set | frozenset) and all(map(is_key, value))


def is_key(value: object) -> bool:
    """Whether `value` can be a mapping's key or a set's member."""
    if type(value) in (tuple, frozenset):
        return all(map(is_key, value))  # type: ignore[call-overload]
    return not isinstance(value, list | set | bytearray) and is_plain(value)


def untagged(value: Any) -> Any:
    """A plain value with no `Tagged` left in it."""
    if isinstance(value, Tagged):
        return untagged(value.value)
    if type(value) in (tuple, set, frozenset):
        return type(value)(map(untagged, value))
    return value


def is_same(a: Any, b: Any) -> bool:
    """Whether two values are one object, or are equal plain values or standard containers of the same types."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is dict:
        return a.keys() == b.keys() and all(is_same(item, b[key]) for key, item in a.items())
    if type(a) in (list, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    return is_plain(a) and bool(a == b)


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
