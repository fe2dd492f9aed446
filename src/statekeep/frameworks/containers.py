"""Python's own containers, and the plain values that need a tag."""

import argparse
import collections
import copy
import dataclasses
import enum
import types
from collections.abc import Mapping, MutableMapping, MutableSequence
from typing import Any

import numpy as np

from statekeep.frameworks.base import Opened
from statekeep.state.tree import KINDS, Branch
from statekeep.state.values import Tagged, class_name, is_key

_FACTORIES: dict[Any, type] = {cls.__name__: cls for cls in (int, float, str, list, dict, set)}
_NAMESPACES = {argparse.Namespace: "namespace", types.SimpleNamespace: "simple-namespace"}


def tag(value: object) -> Any:
    """The plain form of a class, an enum's member or a subclass of a scalar; otherwise None."""
    if isinstance(value, type):
        return Tagged("class", class_name(value))
    if isinstance(value, enum.Enum):
        return Tagged("enum", value.value if is_key(value.value) else value.name)
    if isinstance(value, np.generic) and not isinstance(value, str | bytes):
        return None
    if isinstance(value, str):
        return str.__str__(value)
    return next((base(value) for base in (int, float, bytes) if isinstance(value, base)), None)  # type: ignore[arg-type]


def open_container(value: Any) -> Opened | None:
    cls = type(value)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return _open_fields(value, "object", names, frozen=cls.__dataclass_params__.frozen)
    for namespace, kind in _NAMESPACES.items():
        if isinstance(value, namespace):
            return _open_fields(value, kind, list(vars(value)), frozen=False)
    if isinstance(value, tuple):
        if hasattr(cls, "_fields"):
            items = dict(zip(cls._fields, value, strict=True))
            return Opened("object", items, rebuild=lambda new: cls._make(new[key] for key in cls._fields))
        return Opened("tuple", dict(enumerate(value)), rebuild=lambda new: cls(new.values()))
    if isinstance(value, list | collections.deque):
        opened = Opened("list" if isinstance(value, list) else "deque", dict(enumerate(value)))
        if getattr(value, "maxlen", None) is not None:
            opened.attrs = {"maxlen": value.maxlen}  # type: ignore[union-attr]
    elif isinstance(value, Mapping):
        kind = next((KINDS[base] for base in cls.__mro__ if base in KINDS), "dict")
        opened = Opened(kind, dict(value), attrs=_mapping_attrs(value))
        if not isinstance(value, MutableMapping):
            opened.rebuild = cls
            return opened
    else:
        return None
    opened.load = lambda new: refill(value, new)
    opened.rebuild = lambda new: refill(copy.copy(value), new)
    return opened


def _mapping_attrs(value: Mapping[Any, Any]) -> dict[str, Any]:
    if isinstance(value, collections.OrderedDict):
        return module_metadata(value)
    factory = value.default_factory if isinstance(value, collections.defaultdict) else None
    return next(({"factory": name} for name, cls in _FACTORIES.items() if cls is factory), {})


def module_metadata(state: object) -> dict[str, Any]:
    """The versions that PyTorch hangs on a state dict, as a branch's attrs."""
    metadata = getattr(state, "_metadata", None)
    if not isinstance(metadata, dict):
        return {}
    simple = (type(None), bool, int, float, str)
    rows = {
        name: {key: item for key, item in row.items() if type(key) is str and type(item) in simple}
        for name, row in metadata.items()
        if type(name) is str and isinstance(row, dict)
    }
    return {"_metadata": rows}


def refill(container: Any, items: dict[Any, Any]) -> Any:
    if isinstance(container, MutableSequence):
        container.clear()
        container.extend(items.values())
        return container
    for key in [key for key in container if key not in items]:
        del container[key]
    for key, item in items.items():
        if key not in container or container[key] is not item:
            container[key] = item
    return container


def _open_fields(value: Any, kind: str, names: list[str], *, frozen: bool) -> Opened:
    def assign(target: Any, new: dict[Any, Any]) -> Any:
        for name, item in new.items():
            object.__setattr__(target, name, item)
        return target

    opened = Opened(kind, {name: getattr(value, name) for name in names})
    opened.rebuild = lambda new: assign(copy.copy(value), new)
    opened.load = None if frozen else lambda new: assign(value, new)
    return opened


def build(branch: Branch, items: dict[Any, Any]) -> Any:
    """The standard container of a stored branch's kind."""
    kind, attrs = branch.kind, branch.attrs
    if kind in ("list", "tuple"):
        return list(items.values()) if kind == "list" else tuple(items.values())
    if kind == "deque":
        maxlen = attrs.get("maxlen")
        return collections.deque(items.values(), maxlen if type(maxlen) is int and maxlen >= 0 else None)
    if kind == "ordered":
        ordered: Any = collections.OrderedDict(items)
        if isinstance(attrs.get("_metadata"), dict):
            ordered._metadata = collections.OrderedDict(attrs["_metadata"])
        return ordered
    if kind == "counter":
        return collections.Counter(items)
    if kind == "defaultdict":
        return collections.defaultdict(_FACTORIES.get(str(attrs.get("factory"))), items)
    for cls, name in _NAMESPACES.items():
        if kind == name:
            namespace = cls()
            vars(namespace).update(items)
            return namespace
    return items
