"""Read an optimizer's slots, which take the file's shapes and dtypes, and keep them through `load_state_dict`."""

import collections
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from statekeep.adapters import containers
from statekeep.adapters.base import MatchContext, ReadTarget
from statekeep.adapters.torch import tensors
from statekeep.adapters.torch.composite_parts import is_composite
from statekeep.adapters.torch.optimizer.kinds import PARAMETER_SHAPED
from statekeep.adapters.torch.optimizer.live import shape_of
from statekeep.adapters.torch.optimizer.parts import items_of
from statekeep.adapters.torch.optimizer.record import Record
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import KINDS, Branch, Node, key_name
from statekeep.snapshot.values import is_plain, untagged

Planned: TypeAlias = Callable[[], Any]
"""Gives the value once the arrays have been read."""


class Owner(NamedTuple):
    """The parameter that some slots belong to."""

    parameter: torch.Tensor
    casts_slots: bool
    """Whether its floating-point slots are to be read in its dtype."""


class SlotReader:
    def __init__(self, context: MatchContext, record: Record) -> None:
        self._context, self._record = context, record
        self._planned: dict[tuple[Array, torch.dtype], Planned] = {}
        self._refilled: set[Hashable] = set()

    def plan_items(self, name: str, old: Any, owner: Owner | None) -> dict[Any, Planned]:
        """The file's items of this name, and those of `old` that were excluded."""
        stored, old = self._context.stored, items_of(old)
        if name in stored.leaves:
            self._context.mark_used(name)
        planned = {}
        for key, node in stored.branches.get(name, Branch("dict", {})).items.items():
            planned[untagged(key)] = self.plan(f"{name}/{key_name(key)}", node, old.get(key), owner)
        for key, value in old.items():
            if key not in planned and stored.is_excluded(f"{name}/{key_name(key)}"):
                planned[key] = constant(value)
        return planned

    def plan(self, name: str, node: Node, old: Any, owner: Owner | None) -> Planned:
        """`old` is what the optimizer has in this place now, if anything."""
        if type(node) is Array:
            dtype = tensors.torch_dtype(node.dtype)
            # A format such as npz does not say whose array it holds.
            is_tensor = node.kind == "torch" or (node.kind == "numpy" and not isinstance(old, np.ndarray))
            if dtype is not None and is_tensor:
                return self._plan_tensor(name, node, dtype, old, owner)
        elif type(node) is Branch and not (type(old) in KINDS or is_plain(old) or _is_ordinary(old)):
            return self._context.plan_item(name, old)  # An object, which only it can fill.
        elif type(node) is Branch and node.kind in ("dict", "list", "tuple") and not node.attrs:
            items = self.plan_items(name, old, owner)
            return lambda: containers.build(node, values_of(items))
        return self._context.plan_build(name, node, None)

    def _plan_tensor(self, name: str, node: Array, dtype: torch.dtype, old: Any, owner: Owner | None) -> Planned:
        if owner and owner.casts_slots and node.shape and getattr(old, "dtype", None) != dtype:
            are_floats = dtype.is_floating_point and owner.parameter.is_floating_point()
            dtype = owner.parameter.dtype if are_floats else dtype
        if (tied := self._planned.get((node, dtype))) is not None:
            self._context.mark_used(name)
            return tied
        key = name.rpartition("/")[2]
        parameter = None if owner is None or key == "step" else owner.parameter
        strides = self._record.strides(name) or (node.pieces[0].stored_strides if len(node.pieces) == 1 else None)
        lies_as_parameter = _fits(parameter, node) and (key in PARAMETER_SHAPED or tensors.is_distributed(parameter))
        if strides and len(strides) == len(node.shape) and not lies_as_parameter and not tensors.is_distributed(old):
            target = _new_in_order(node, dtype, strides, old if _has_memory(old) else None)
        else:
            target = self._target(node, dtype, old, parameter)
        self._context.plan_read(name, node, target)
        assert target.finish is not None
        self._planned[node, dtype] = target.finish
        return target.finish

    def _target(self, node: Array, dtype: torch.dtype, old: Any, parameter: torch.Tensor | None) -> ReadTarget:
        if _is_ordinary(old) and not old.is_meta and (tuple(old.shape), old.dtype) == (node.shape, dtype):
            identity = tensors.TENSOR.identity(old)
            if identity not in self._refilled and self._context.name_of(old) is None:  # It is no other's memory.
                self._refilled.add(identity)
                return tensors.TENSOR.target(old, copy=False)._replace(finish=lambda: old)
        if parameter is not None and _fits(parameter, node):
            return tensors.new_like(parameter, dtype)
        node.check()
        target = tensors.new_array(node.cast(tensors.numpy_dtype(dtype)), old.device if _has_memory(old) else None)
        assert target is not None
        return target


def _new_in_order(node: Array, dtype: torch.dtype, strides: tuple[int, ...], old: torch.Tensor | None) -> ReadTarget:
    node.check()
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    new = torch.empty_permuted(node.shape, order, dtype=dtype, device="cpu" if old is None else old.device)
    return tensors.TENSOR.target(new, copy=False)._replace(finish=lambda: new)


def _fits(parameter: torch.Tensor | None, node: Array) -> bool:
    """If so, the slot gets the parameter's device, strides and sharding."""
    return parameter is not None and _is_ordinary(parameter) and node.shape == shape_of(parameter)


def _is_ordinary(value: object) -> bool:
    """Whether it is a tensor that is stored as one array."""
    return isinstance(value, torch.Tensor) and not is_composite(tensors.local(value))


def _has_memory(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_meta


def values_of(planned: Mapping[Any, Planned]) -> dict[Any, Any]:
    return {key: value() for key, value in planned.items()}


def constant(value: Any) -> Planned:
    return lambda: value


def without_casts(loaded: Any, given: Any, parameter: torch.Tensor, *, floats_too: bool) -> Any:
    """The slots as they were given, where `load_state_dict` has only mangled them.

    It casts each tensor to its parameter's dtype, master weights and counters too. It also rebuilds whatever it can
    iterate over, which garbles text and makes a deque unbounded.
    """

    def again(new: Any, old: Any) -> Any:
        return without_casts(new, old, parameter, floats_too=floats_too)

    if isinstance(given, torch.Tensor) and isinstance(loaded, torch.Tensor):
        may_differ = floats_too or not given.is_floating_point() or not given.shape
        was_cast = may_differ and given.dtype != loaded.dtype == parameter.dtype and _is_cast_of(loaded, given)
        return given.to(loaded.device) if was_cast else loaded
    if isinstance(given, dict) and isinstance(loaded, dict):
        loaded.update({key: again(loaded[key], given[key]) for key in given if key in loaded and key != "step"})
    elif type(given) is type(loaded) and type(given) in (list, tuple, collections.deque) and len(given) == len(loaded):
        items = map(again, loaded, given)
        return collections.deque(items, given.maxlen) if type(given) is collections.deque else type(given)(items)
    elif type(given) is str and type(loaded) is str and loaded.startswith("<generator object "):
        return given
    return loaded


def _is_cast_of(loaded: torch.Tensor, given: torch.Tensor) -> bool:
    """If not, a hook has put something else there."""
    if not _is_ordinary(given):
        return type(loaded) is type(given)
    if loaded.shape != given.shape:
        return False
    loaded, given = tensors.local(loaded), tensors.local(given)
    return bool(torch.allclose(loaded, given.to(loaded), rtol=0, atol=0, equal_nan=True))
