"""Choose the memory that an optimizer's tensor is read into: its dtype, device, strides and sharding."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from statekeep.adapters.base import MatchContext, ReadTarget
from statekeep.adapters.shard import Shard, as_part
from statekeep.adapters.torch import tensors
from statekeep.adapters.torch.composite_parts import is_composite
from statekeep.adapters.torch.optimizer.kinds import PARAMETER_SHAPED
from statekeep.adapters.torch.optimizer.live import shape_of
from statekeep.adapters.torch.optimizer.record import Record
from statekeep.snapshot.arrays import Array


class Owner(NamedTuple):
    """The parameter that some slots belong to."""

    parameter: torch.Tensor | None
    casts_slots: bool = False
    """Whether its floating-point slots are to be read in its dtype."""
    through_an_object: bool = False
    """Whether they are the attributes of an object, which `load_state_dict` neither casts nor moves."""
    mark: Shard[Any] | None = None
    """If the parameter is a part of a larger one."""


NO_OWNER = Owner(None)


class TensorReader:
    def __init__(self, context: MatchContext, record: Record) -> None:
        self._context, self._record = context, record
        self._planned: dict[tuple[Array, torch.dtype], Callable[[], Any]] = {}
        self._refilled: set[Hashable] = set()

    def plan(self, name: str, node: Array, dtype: torch.dtype, old: Any, owner: Owner) -> Callable[[], Any]:
        """`dtype` is the stored one, and `old` is what the optimizer has in this place now."""
        if owner.through_an_object and self._is_stored_parameter(node, owner.parameter):
            self._context.mark_used(name)
            return lambda: owner.parameter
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
        if parameter is not None and owner.mark and node.shape == owner.mark.shape:
            part = Array(node.dtype, tuple(parameter.shape), ())
            target = as_part(self._target(part, dtype, old, parameter, device), owner.mark)
        elif strides and len(strides) == len(node.shape) and not lies_as_parameter and not tensors.is_distributed(old):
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
        if is_ordinary(old) and not old.is_meta and (tuple(old.shape), old.dtype) == (node.shape, dtype):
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
    return parameter is not None and is_ordinary(parameter) and node.shape == shape_of(parameter)


def is_ordinary(value: object) -> bool:
    """Whether it is a tensor that is stored as one array."""
    return isinstance(value, torch.Tensor) and not is_composite(tensors.local(value))


def _device_of(*values: object) -> torch.device:
    """That of the first tensor that has memory."""
    found = (value.device for value in values if isinstance(value, torch.Tensor) and not value.is_meta)
    return next(found, torch.device("cpu"))
