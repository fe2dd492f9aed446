"""Which adapter handles a live value. A new framework adds a line to each function here."""

import sys
from types import ModuleType
from typing import Any

import numpy as np

from statekeep.frameworks import containers, generators, ndarrays, protocols
from statekeep.frameworks.base import BOX, ArrayType, Opened, boxed
from statekeep.state import registry
from statekeep.state.registry import PerRank
from statekeep.state.tree import KINDS
from statekeep.state.values import IMMUTABLE, is_key, is_plain

NOT_PLAIN: Any = object()

_array_types: dict[type, ArrayType] = {np.ndarray: ndarrays.NUMPY}


def _torch() -> ModuleType | None:
    if "torch" not in sys.modules:
        return None
    from statekeep.frameworks import torch_objects

    return torch_objects


def _jax() -> ModuleType | None:
    if "jax" not in sys.modules:
        return None
    from statekeep.frameworks import jax_objects

    return jax_objects


def array_type(value: object) -> ArrayType | None:
    cls = type(value)
    if cls in IMMUTABLE or cls in KINDS or cls in registry.by_class:
        return None
    if (known := _array_types.get(cls)) is not None:
        return known
    if isinstance(value, str | bytes):
        return None
    if isinstance(value, np.ndarray | np.generic):
        return _array_types.setdefault(cls, ndarrays.NUMPY)
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        from statekeep.frameworks import torch_tensors

        return _array_types.setdefault(cls, torch_tensors.TENSOR)
    if (jax := _jax()) and jax.is_array(value):
        return None if jax.is_key(value) else jax.ARRAY
    return ndarrays.CONVERTED if ndarrays.converts(value) and open_branch(value) is None else None


def plain(value: Any) -> Any:
    """A value as a snapshot's leaf, which later changes to it do not reach; or NOT_PLAIN."""
    if type(value) in IMMUTABLE:
        return value
    if type(value) in registry.by_class:
        return NOT_PLAIN
    if isinstance(value, set | frozenset):
        members = [key(member) for member in value]
        if any(member is NOT_PLAIN for member in members):
            return NOT_PLAIN
        return set(members) if isinstance(value, set) else frozenset(members)
    if is_plain(value):
        return value.copy() if isinstance(value, list | bytearray) else value
    tagged = ((torch := _torch()) and torch.tag(value)) or containers.tag(value)
    return NOT_PLAIN if tagged is None else tagged


def key(value: Any) -> Any:
    """A mapping's key or a set's member as a snapshot holds it; or NOT_PLAIN."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is tuple:
        parts = tuple(map(key, value))
        return NOT_PLAIN if any(part is NOT_PLAIN for part in parts) else parts
    found = plain(value)
    return found if found is not NOT_PLAIN and is_key(found) else NOT_PLAIN


def open_branch(value: Any) -> Opened | None:
    if type(value) in KINDS:
        return containers.open_container(value)
    if (known := registry.by_class.get(type(value))) is not None:
        items, attrs = boxed(known.to_state(value))
        return Opened("object", items, "opaque", attrs={**attrs, "type": known.name})
    if isinstance(value, PerRank):
        return Opened(
            "ranks",
            {BOX: value.value},
            "per-rank",
            load=lambda new: setattr(value, "value", new[BOX]),
            rebuild=lambda new: PerRank(new[BOX]),
        )
    torch, jax = _torch(), _jax()
    if jax and jax.is_array(value):
        return jax.open_key(value)  # type: ignore[no-any-return]
    return (
        (torch.open_object(value) if torch else None)
        or generators.open_generator(value)
        or protocols.open_stateful(value, lambda item: array_type(item) is not None)
        or (jax.open_object(value) if jax else None)
        or containers.open_container(value)
    )
