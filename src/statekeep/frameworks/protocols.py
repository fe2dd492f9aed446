"""Objects that report their own state: by PyTorch's protocol, Chainer's, or either of SINGA's."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from statekeep.frameworks import containers
from statekeep.frameworks.base import BOX, Opened, boxed


def open_stateful(value: Any, is_array: Callable[[object], bool]) -> Opened | None:
    def has(*methods: str) -> bool:
        return all(callable(getattr(value, method, None)) for method in methods)

    if has("state_dict", "load_state_dict"):
        opened = _open_state(value.state_dict(), value.load_state_dict)
    elif has("get_states", "set_states"):
        opened = _open_state(value.get_states(), value.set_states)
    elif has("param_specs", "param_values"):
        names = (getattr(spec, "name", spec) for spec in value.param_specs())
        # The values are the parameters themselves, so filling them is all there is to do.
        opened = Opened("dict", dict(zip(names, value.param_values(), strict=True)), "model", lambda _: None)
    elif has("serialize") and _takes_serializer(value.serialize):
        loader = _serializer(_Loader, "Deserializer")
        opened = Opened("dict", _serialized(value), "stateful", lambda new: value.serialize(loader(_flat(new, ""), "")))
    else:
        return None
    opened.source = value
    opened.per_rank = getattr(value, "_statekeep_per_rank", False) is True
    if opened.per_rank:
        opened.role, opened.attrs = "opaque", {"shared": True}
    elif opened.items and all(map(is_array, opened.items.values())):
        opened.role = "model"
        opened.loose = frozenset(key for key, item in opened.items.items() if 0 in getattr(item, "shape", ()))
    return opened


def _open_state(state: Any, load: Callable[[Any], object]) -> Opened:
    opened = containers.open_container(state) if isinstance(state, dict) else None
    if opened is None or opened.rebuild is None:
        items, attrs = boxed(state)
        return Opened("dict", items, "stateful", lambda new: load(new[BOX]), attrs=attrs)
    rebuild = opened.rebuild
    return Opened(opened.kind, opened.items, "stateful", lambda new: load(rebuild(new)), attrs=opened.attrs)


def _takes_serializer(method: Callable[..., Any]) -> bool:
    import inspect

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
