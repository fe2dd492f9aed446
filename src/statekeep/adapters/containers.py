"""Python's own containers, and classes that are just fields: dataclasses, named tuples and namespaces."""

import argparse
import collections
import copy
import dataclasses
import types
from collections.abc import Mapping, MutableMapping, MutableSequence
from typing import Any

from statekeep.adapters.base import CLASS_ATTR, Adapter, Attrs, Items, LiveBranch
from statekeep.snapshot.tree import KINDS, Branch

_FACTORIES: dict[Any, type] = {cls.__name__: cls for cls in (int, float, str, list, dict, set)}
_NAMESPACES = {argparse.Namespace: "namespace", types.SimpleNamespace: "simple-namespace"}


class ContainerAdapter(Adapter):
    def as_branch(self, value: Any) -> LiveBranch | None:
        return as_branch(value)


def as_branch(value: Any) -> LiveBranch | None:
    cls = type(value)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return _fields_branch(
            value, "object", names, {CLASS_ATTR: cls.__name__}, frozen=cls.__dataclass_params__.frozen
        )
    for namespace, kind in _NAMESPACES.items():
        if isinstance(value, namespace):
            return _fields_branch(value, kind, list(vars(value)), {}, frozen=False)
    if isinstance(value, tuple):
        if hasattr(cls, "_fields"):
            items = dict(zip(cls._fields, value, strict=True))
            return LiveBranch("object", items, rebuild=lambda new: cls._make(new[key] for key in cls._fields))
        return LiveBranch("tuple", dict(enumerate(value)), rebuild=lambda new: cls(new.values()))
    if isinstance(value, list):
        return _mutable_branch(value, "list", dict(enumerate(value)), {})
    if isinstance(value, collections.deque):
        attrs = {} if value.maxlen is None else {"maxlen": value.maxlen}
        return _mutable_branch(value, "deque", dict(enumerate(value)), attrs)
    if isinstance(value, Mapping):
        kind = next((KINDS[base] for base in cls.__mro__ if base in KINDS), "dict")
        if isinstance(value, MutableMapping):
            return _mutable_branch(value, kind, dict(value), _mapping_attrs(value))
        return LiveBranch(kind, dict(value), rebuild=cls)
    return None


def _mutable_branch(value: Any, kind: str, items: Items, attrs: Attrs) -> LiveBranch:
    return LiveBranch(
        kind,
        items,
        attrs=attrs,
        load=lambda new, _: refill(value, new),
        rebuild=lambda new: refill(copy.copy(value), new),
    )


def _mapping_attrs(value: Mapping[Any, Any]) -> dict[str, Any]:
    if isinstance(value, collections.OrderedDict):
        return metadata_attrs(value)
    factory = value.default_factory if isinstance(value, collections.defaultdict) else None
    return next(({"factory": name} for name, cls in _FACTORIES.items() if cls is factory), {})


def metadata_attrs(state: object) -> dict[str, Any]:
    """An ordered dict's `_metadata` attribute, in which a model's state has its layers' versions, as attrs."""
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


def children(data: Any) -> Items:
    """Of a dict, a list or a tuple, by key or position. Anything else has none."""
    if isinstance(data, dict):
        return data
    return dict(enumerate(data)) if isinstance(data, list | tuple) else {}


def refill(container: Any, items: Items) -> Any:
    if isinstance(container, MutableSequence):
        container.clear()
        container.extend(items.values())
        return container
    kept = [key for key in container if key in items]
    is_in_order = kept == list(items)[: len(kept)]
    for key in [key for key in container if key not in items or not is_in_order]:
        del container[key]
    for key, item in items.items():
        if key not in container or container[key] is not item:
            container[key] = item
    return container


def _fields_branch(value: Any, kind: str, names: list[str], attrs: Attrs, *, frozen: bool) -> LiveBranch:
    def assign(target: Any, items: Items) -> Any:
        for name in set(names).difference(items):
            object.__delattr__(target, name)
        for name, item in items.items():
            object.__setattr__(target, name, item)
        return target

    return LiveBranch(
        kind,
        {name: getattr(value, name) for name in names},
        attrs=attrs,
        load=None if frozen else lambda new, _: assign(value, new),
        rebuild=lambda new: assign(copy.copy(value), new),
    )


def build(branch: Branch, items: Items) -> Any:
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
            ordered._metadata = collections.OrderedDict(attrs["_metadata"])  # noqa: SLF001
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
