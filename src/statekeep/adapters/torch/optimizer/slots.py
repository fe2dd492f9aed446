"""Read an optimizer's slots, which take the file's shapes and dtypes."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from statekeep.adapters import containers
from statekeep.adapters.base import MatchContext, ReadTarget
from statekeep.adapters.torch import instances, tensors
from statekeep.adapters.torch.composite_parts import is_composite
from statekeep.adapters.torch.optimizer.classes import Classes
from statekeep.adapters.torch.optimizer.kinds import PARAMETER_SHAPED
from statekeep.adapters.torch.optimizer.live import items_of, shape_of
from statekeep.adapters.torch.optimizer.record import Record
from statekeep.errors import printable
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.instances import IDENTITY, class_of
from statekeep.snapshot.tree import KINDS, Branch, Node, branches, key_name
from statekeep.snapshot.values import Tagged, is_plain, untagged

Planned: TypeAlias = Callable[[], Any]
"""Gives the value once the arrays have been read."""


class Owner(NamedTuple):
    """The parameter that some slots belong to."""

    parameter: torch.Tensor | None
    casts_slots: bool = False
    """Whether its floating-point slots are to be read in its dtype."""
    through_an_object: bool = False
    """Whether they are the attributes of an object, which `load_state_dict` neither casts nor moves."""


NO_OWNER = Owner(None)


class SlotReader:
    def __init__(self, context: MatchContext, record: Record, classes: Classes) -> None:
        self._context, self._record, self._classes = context, record, classes
        self._objects: dict[tuple[type, str], Planned] = {}
        self._planned: dict[tuple[Array, torch.dtype], Planned] = {}
        self._refilled: set[Hashable] = set()

    def plan_items(self, name: str, old: Any, owner: Owner = NO_OWNER) -> dict[Any, Planned]:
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

    def plan(self, name: str, node: Node, old: Any, owner: Owner = NO_OWNER) -> Planned:
        """`old` is what the optimizer has in this place now, if anything."""
        if type(node) is Array:
            dtype = tensors.torch_dtype(node.dtype)
            # A format such as npz does not say whose array it holds.
            may_be_tensor = node.kind == "numpy" and not isinstance(old, np.ndarray) and not owner.through_an_object
            if dtype is not None and (node.kind == "torch" or may_be_tensor):
                return self._plan_tensor(name, node, dtype, old, owner)
        elif type(node) is Tagged and node.tag == "class" and (cls := self._classes.find(str(node.value))):
            self._context.mark_used(name)
            return constant(cls)
        elif (cls := self._classes.find(class_of(node) or "")) and self.makes_objects(node):
            return self._plan_object(name, node, cls, old, owner)
        elif type(node) is Branch and not (type(old) in KINDS or is_plain(old) or _is_ordinary(old)):
            return self._context.plan_item(name, old)  # An object, which only it can fill.
        elif type(node) is Branch and (_is_plain_container(node) or self.makes_objects(node)):
            items = self.plan_items(name, old, owner)
            return lambda: containers.build(node, values_of(items))
        elif reason := self._classes.obstacle(node):
            self._context.note_warning(
                f"has an object in {printable(name)} that is restored as a dict of its attributes: {reason}."
            )
        return self._context.plan_build(name, node, None)

    def makes_objects(self, node: Branch) -> bool:
        """Whether it has any, and all can be made."""
        return any(class_of(branch) for _, branch in branches(node)) and self._classes.obstacle(node) is None

    def _plan_object(self, name: str, node: Branch, cls: type, old: Any, owner: Owner) -> Planned:
        identity = cls, str(node.attrs.get(IDENTITY, f"/{name}"))
        if identity in self._objects:
            self._context.mark_used(name)
        else:
            own = instances.attributes_of(old) if type(old) is cls else {}
            items = self.plan_items(name, own, Owner(owner.parameter, through_an_object=True))
            self._objects[identity] = functools.cache(lambda: instances.make(cls, values_of(items)))
        return self._objects[identity]

    def _plan_tensor(self, name: str, node: Array, dtype: torch.dtype, old: Any, owner: Owner) -> Planned:
        if owner.through_an_object and self._is_stored_parameter(node, owner.parameter):
            self._context.mark_used(name)
            return constant(owner.parameter)
        if owner.parameter is not None and owner.casts_slots and node.shape and getattr(old, "dtype", None) != dtype:
            are_floats = dtype.is_floating_point and owner.parameter.is_floating_point()
            dtype = owner.parameter.dtype if are_floats else dtype
        if (tied := self._planned.get((node, dtype))) is not None:
            self._context.mark_used(name)
            return tied
        key = name.rpartition("/")[2]
        parameter = None if key == "step" else owner.parameter
        device = _device_of(old, parameter if owner.through_an_object and node.shape else None)
        strides = self._record.strides(name) or (node.pieces[0].stored_strides if len(node.pieces) == 1 else None)
        lies_as_parameter = _fits(parameter, node) and (key in PARAMETER_SHAPED or tensors.is_distributed(parameter))
        if strides and len(strides) == len(node.shape) and not lies_as_parameter and not tensors.is_distributed(old):
            target = _new_in_order(node, dtype, strides, device)
        else:
            target = self._target(node, dtype, old, parameter, device)
        self._context.plan_read(name, node, target)
        assert target.finish is not None
        self._planned[node, dtype] = target.finish
        return target.finish

    def _is_stored_parameter(self, node: Array, parameter: torch.Tensor | None) -> bool:
        name = self._context.name_of(parameter)
        return name is not None and self._context.stored.leaves.get(name) is node

    def _target(
        self, node: Array, dtype: torch.dtype, old: Any, parameter: torch.Tensor | None, device: torch.device
    ) -> ReadTarget:
        if _is_ordinary(old) and not old.is_meta and (tuple(old.shape), old.dtype) == (node.shape, dtype):
            identity = tensors.TENSOR.identity(old)
            if identity not in self._refilled and self._context.name_of(old) is None:  # It is no other's memory.
                self._refilled.add(identity)
                return tensors.TENSOR.target(old, copy=False)._replace(finish=lambda: old)
        if parameter is not None and _fits(parameter, node):
            return tensors.new_like(parameter, dtype)
        node.check()
        target = tensors.new_array(node.cast(tensors.numpy_dtype(dtype)), device)
        assert target is not None
        return target


def _new_in_order(node: Array, dtype: torch.dtype, strides: tuple[int, ...], device: torch.device) -> ReadTarget:
    node.check()
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    new = torch.empty_permuted(node.shape, order, dtype=dtype, device=device)
    return tensors.TENSOR.target(new, copy=False)._replace(finish=lambda: new)


def _fits(parameter: torch.Tensor | None, node: Array) -> bool:
    """If so, the slot gets the parameter's device, strides and sharding."""
    return parameter is not None and _is_ordinary(parameter) and node.shape == shape_of(parameter)


def _is_ordinary(value: object) -> bool:
    """Whether it is a tensor that is stored as one array."""
    return isinstance(value, torch.Tensor) and not is_composite(tensors.local(value))


def _device_of(*values: object) -> torch.device:
    """That of the first tensor that has memory."""
    found = (value.device for value in values if isinstance(value, torch.Tensor) and not value.is_meta)
    return next(found, torch.device("cpu"))


def _is_plain_container(node: Branch) -> bool:
    return node.kind in ("dict", "list", "tuple") and not node.attrs


def values_of(planned: Mapping[Any, Planned]) -> dict[Any, Any]:
    return {key: value() for key, value in planned.items()}


def constant(value: Any) -> Planned:
    return lambda: value
