"""Objects that report their own state: by `state_dict`, as Grain's iterators do, or in Chainer's or SINGA's ways."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from statekeep.adapters import containers
from statekeep.adapters.base import WRAPPED_KEY, Adapter, LiveBranch, Role, as_items

_ADDRESS = re.compile(rb" object at 0x[0-9a-fA-F]+>")


class PerRankStateful:
    """A base for stateful objects whose state is each rank's own, and is handed back whole. New ranks get rank 0's."""

    _statekeep_per_rank = True
    """An attribute, so that a wrapper which forwards `state_dict` forwards this too."""


class ProtocolAdapter(Adapter):
    def __init__(self, is_array: Callable[[object], bool]) -> None:
        self._is_array = is_array

    def as_branch(self, value: Any) -> LiveBranch | None:
        if (branch := _by_protocol(value)) is None:
            return None
        branch.owner = value
        if getattr(value, "_statekeep_per_rank", False) is True or is_iterator_with_state(value):
            branch.role, branch.differs_by_rank, branch.attrs = Role.OPAQUE, True, {"shared": True}
        elif branch.items and all(map(self._is_array, branch.items.values())):
            branch.role = Role.MODEL
            branch.any_shape = frozenset(key for key, item in branch.items.items() if 0 in getattr(item, "shape", ()))
        return branch


def is_iterator_with_state(value: Any) -> bool:
    """As Grain's are. One that has a `state_dict` too is known by that."""
    has_methods = all(callable(getattr(value, name, None)) for name in ("__next__", "get_state", "set_state"))
    return has_methods and not hasattr(value, "state_dict")


def set_iterator_state(iterator: Any, state: Any) -> None:
    """Grain's `DataLoader` refuses a state in which its source's `repr` differs, as one with an address always does."""
    if isinstance(state, bytes) and (stored := _ADDRESS.findall(state)):
        own = dict(zip(stored, _ADDRESS.findall(iterator.get_state()), strict=False))
        state = _ADDRESS.sub(lambda found: own.get(found[0], found[0]), state)
    iterator.set_state(state)


def _by_protocol(value: Any) -> LiveBranch | None:
    def has(*methods: str) -> bool:
        return all(callable(getattr(value, method, None)) for method in methods)

    if has("state_dict", "load_state_dict"):
        return _state_branch(value.state_dict(), value.load_state_dict)
    if is_iterator_with_state(value):
        return _state_branch(value.get_state(), functools.partial(set_iterator_state, value))
    if has("get_states", "set_states"):
        return _state_branch(value.get_states(), value.set_states)
    if has("param_specs", "param_values"):
        names = (getattr(spec, "name", spec) for spec in value.param_specs())
        # The values are the parameters themselves, so filling them is all there is to do.
        return LiveBranch("dict", dict(zip(names, value.param_values(), strict=True)), Role.MODEL, load=lambda *_: None)
    if has("serialize") and _takes_serializer(value.serialize):
        loader = _serializer(_Loader, "Deserializer")
        return LiveBranch(
            "dict",
            _serialized(value),
            Role.STATEFUL,
            load=lambda items, _: value.serialize(loader(_flat(items, ""), "")),
        )
    return None


def _state_branch(state: Any, load: Callable[[Any], object]) -> LiveBranch:
    inner = containers.as_branch(state) if isinstance(state, dict) else None
    if inner is None or (rebuild := inner.rebuild) is None:
        items, attrs = as_items(state)
        return LiveBranch("dict", items, Role.STATEFUL, attrs=attrs, load=lambda new, _: load(new[WRAPPED_KEY]))
    return LiveBranch(inner.kind, inner.items, Role.STATEFUL, attrs=inner.attrs, load=lambda new, _: load(rebuild(new)))


def _takes_serializer(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def _serialized(value: Any) -> dict[str, Any]:
    items: dict[str, Any] = {}
    try:
        value.serialize(_serializer(_Saver, "Serializer")(items))
    except RuntimeError:  # A Chainer trainer that has not started has no elapsed time to give a `Serializer`.
        value.serialize(_Saver(items))
    return items


def _serializer(cls: type, base: str) -> type:
    """Chainer's objects tell saving from loading by the serializer's base class."""
    return _derived(cls, getattr(sys.modules.get("chainer"), base, object))


@functools.cache
def _derived(cls: type, base: type) -> type:
    return type(cls.__name__, (cls, base), {})


class _Saver:
    def __init__(self, items: dict[str, Any], prefix: str = "") -> None:
        self._items, self._prefix = items, prefix

    def __getitem__(self, key: str) -> Any:
        return _serializer(_Saver, "Serializer")(self._items, f"{self._prefix}{key.strip('/')}/")

    def __call__(self, key: str, value: Any) -> Any:
        *parents, last = (self._prefix + key.strip("/")).split("/")
        functools.reduce(lambda items, parent: items.setdefault(parent, {}), parents, self._items)[last] = value
        return value


def _flat(items: dict[Any, Any], prefix: str) -> dict[str, Any]:
    flat = {}
    for key, item in items.items():
        flat[f"{prefix}{key}"] = item
        if isinstance(item, dict):
            flat.update(_flat(item, f"{prefix}{key}/"))
    return flat


class _Loader:
    def __init__(self, items: dict[str, Any], prefix: str) -> None:
        self._items, self._prefix = items, prefix

    def __getitem__(self, key: str) -> Any:
        return type(self)(self._items, f"{self._prefix}{key.strip('/')}/")

    def __call__(self, key: str, value: Any) -> Any:
        new = self._items.get(self._prefix + key.strip("/"), value)
        if isinstance(value, np.ndarray) and new is not value:  # Callers may ignore what is returned.
            if new is not None:
                np.copyto(value, new, casting="same_kind")
            return value
        if type(value) in (bool, int, float) and isinstance(new, np.ndarray | np.generic) and new.size == 1:
            return new.item()
        return new
