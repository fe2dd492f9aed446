"""The fields of a pytree dataclass that are none of its children, as text that any process would give for them."""

import dataclasses
import enum
import hashlib
import pathlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from statekeep.adapters import functions
from statekeep.adapters.base import CLASS_ATTR, STATIC_ATTR, Attrs
from statekeep.snapshot.values import IMMUTABLE

_LONGEST = 80
_DEEPEST = 6


def attrs_of(value: Any, children: Collection[object]) -> Attrs:
    """`children` has the keys of its children. If those are not fields, nothing says which fields are static."""
    if not dataclasses.is_dataclass(value):
        return {}
    fields, attrs = _fields(value), {CLASS_ATTR: type(value).__name__}
    if any(key not in fields for key in children):
        return attrs
    static = {name: _shortened(_text(item, 0)) for name, item in fields.items() if name not in children}
    return {**attrs, STATIC_ATTR: static} if static else attrs


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}


def _text(value: Any, depth: int) -> str:
    """Most objects have an address in their `repr`, so any but a plain value or a container gives its class's name."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in IMMUTABLE:
        return repr(int(value) if type(value) is float and value.is_integer() else value)
    if isinstance(value, np.dtype | pathlib.PurePath):
        return str(value)
    if isinstance(value, type) or functions.is_function(value):
        return str(value.__name__)
    if depth < _DEEPEST and (parts := _parts(value, depth + 1)) is not None:
        return parts
    return type(value).__name__


def _parts(value: Any, depth: int) -> str | None:
    if functions.is_partial(value):
        return f"partial{_text((value.func, *value.args, value.keywords), depth)}"
    if dataclasses.is_dataclass(value):
        return type(value).__name__ + _text(_fields(value), depth)
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{_text(key, depth)}: {_text(item, depth)}' for key, item in value.items()))}}}"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(_text(item, depth) for item in value))}}}"
    return f"({', '.join(_text(item, depth) for item in value)})" if isinstance(value, list | tuple) else None


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST:
        return text
    return f"{text[: _LONGEST // 2]}... (hash {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]})"
