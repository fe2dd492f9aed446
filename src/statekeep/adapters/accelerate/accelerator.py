"""An `Accelerator` in a state. It stands for all that `save_state` would write and the state lacks elsewhere."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from accelerate import DistributedType
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from statekeep.adapters.accelerate import private
from statekeep.adapters.accelerate.progress import Progress
from statekeep.adapters.base import LiveBranch, MatchContext, Refused, Role
from statekeep.adapters.torch.optimizer import parameters_of
from statekeep.adapters.torch.training import Model
from statekeep.snapshot.tree import prefix_of

_ENGINES = {DistributedType.DEEPSPEED: "DeepSpeed", DistributedType.MEGATRON_LM: "Megatron-LM"}
_ELSEWHERE = None
"""What is stored for a member that the state has under another name, or has replaced."""


def _unwrapped(value: Any) -> Any:
    """The program's own optimizer or scheduler, for a prepared one."""
    if isinstance(value, AcceleratedOptimizer):
        return value.optimizer
    return value.scheduler if isinstance(value, AcceleratedScheduler) else value


def among(objects: Sequence[Any]) -> Callable[[Any], bool]:
    """A test of whether these objects have all of a member's state, whatever wraps either."""
    known = {id(_unwrapped(each)) for each in objects}
    known.update(id(tensor) for each in objects for tensor in _tensors(each))
    return lambda member: all(id(part) in known for part in _tensors(member) or [_unwrapped(member)])


def _tensors(value: Any) -> list[torch.Tensor]:
    return [*value.parameters(), *value.buffers()] if isinstance(value, torch.nn.Module) else []


def as_branch(accelerator: Any) -> LiveBranch:
    if engine := _ENGINES.get(accelerator.distributed_type):
        raise Refused(f"is an Accelerator whose state {engine} keeps to itself. Save that with accelerator.save_state")
    return dataclasses.replace(
        _branch(accelerator, {}),
        for_save=functools.partial(_for_save, accelerator),
        for_restore=functools.partial(_for_restore, accelerator),
    )


def _branch(accelerator: Any, members: dict[str, Any]) -> LiveBranch:
    """Each item is filled in place, so there is nothing to hand back."""
    items = {"progress": Progress(accelerator), **members}
    return LiveBranch("dict", items, Role.MODEL, load=lambda *_: None, owner=accelerator)


def _named_members(accelerator: Any) -> dict[str, Any]:
    found = private.members(accelerator).items()
    return {f"{kind}.{number}": member for kind, members in found for number, member in enumerate(members)}


def _for_save(accelerator: Any, objects: Sequence[Any]) -> LiveBranch:
    is_in_state = among(objects)
    replaced = _replaced(accelerator, is_in_state)

    def is_elsewhere(member: Any) -> bool:
        return is_in_state(member) or id(member) in replaced

    members = _named_members(accelerator).items()
    return _branch(accelerator, {key: _ELSEWHERE if is_elsewhere(member) else member for key, member in members})


def _replaced(accelerator: Any, is_in_state: Callable[[Any], bool]) -> set[int]:
    """The `id` of each optimizer whose parameters a later one in the state has taken over, and of its schedulers."""
    members, taken, replaced = private.members(accelerator), set[int](), set[int]()
    for optimizer in reversed(members["optimizers"]):
        parameters = set(map(id, parameters_of(optimizer)))
        if is_in_state(optimizer):
            taken |= parameters
        elif parameters & taken:
            replaced.add(id(optimizer))
    return replaced | {id(each) for each in members["schedulers"] if replaced.intersection(map(id, each.optimizers))}


def _for_restore(accelerator: Any, context: MatchContext, name: str | None) -> LiveBranch:
    def is_elsewhere(key: str) -> bool:
        return context.stored.leaves.get(prefix_of(name) + key, "absent") is _ELSEWHERE

    members = _named_members(accelerator).items()
    return _branch(accelerator, {key: _ELSEWHERE if is_elsewhere(key) else member for key, member in members})


class Models(Model):
    """An `Accelerator`'s prepared models, as one."""

    def __init__(self, accelerator: Any) -> None:
        self._members = private.members(accelerator)
        super().__init__(torch.nn.ModuleList(self._members["models"]))

    def layout(self, weights: Sequence[Any]) -> list[list[int]]:
        """It changes when anything more is prepared, which tells the run that a replay will prepare that again."""
        return [*super().layout(weights), [len(members) for members in self._members.values()]]
