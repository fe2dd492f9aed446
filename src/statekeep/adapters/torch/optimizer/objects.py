"""Save the objects in an optimizer's state dict, such as GaLore's projectors, as their attributes."""

import dataclasses
import enum
from typing import Any

import numpy as np
import torch

from statekeep.adapters import containers, registered
from statekeep.adapters.base import WRAPPED_ATTRS, LiveBranch
from statekeep.adapters.classes import can_be_made
from statekeep.adapters.stand_ins import StandIn
from statekeep.adapters.torch import instances
from statekeep.adapters.torch.optimizer.classes import Classes
from statekeep.adapters.torch.optimizer.live import items_of
from statekeep.snapshot.instances import CLASS, IDENTITY
from statekeep.snapshot.tree import KINDS, MAX_DEPTH, key_name
from statekeep.snapshot.values import class_name, is_key, is_plain

_DATA = (torch.Tensor, torch.Size, torch.dtype, torch.device, np.ndarray, np.generic)


def is_data(value: object) -> bool:
    """Whether it comes back as it was with no help from its optimizer."""
    return isinstance(value, _DATA) or is_plain(value) or type(value) in registered.by_class


def holds_an_object(value: object) -> bool:
    return any(map(holds_an_object, items_of(value).values())) if type(value) in KINDS else not is_data(value)


class Objects:
    """An object that a restore could not make again is left as it is, to be saved in its own way or refused."""

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self._taken_apart: dict[int, tuple[StandIn, str]] = {}
        self._open: set[int] = set()

    def with_stand_ins(self, items: dict[Any, Any], prefix: str = "", *, are_slots: bool = False) -> dict[Any, Any]:
        """`are_slots` is for the places where a fresh optimizer has nothing to fill."""
        return {
            key: item if is_data(item) else self._stand_in(item, prefix + key_name(key), are_slots or key == "state")
            for key, item in items.items()
        }

    def _stand_in(self, value: Any, name: str, is_slot: bool) -> Any:
        if type(value) in KINDS:
            return self._container(value, name, is_slot)
        if isinstance(value, type) or (not is_slot and _can_be_filled(value)) or not self._can_be_made(value, ()):
            return value
        if id(value) not in self._taken_apart:
            return self._take_apart(value, name)
        stand_in, first_name = self._taken_apart[id(value)]
        stand_in.branch.attrs = {**stand_in.branch.attrs, IDENTITY: first_name}
        return stand_in

    def _container(self, value: Any, name: str, is_slot: bool) -> Any:
        if id(value) in self._open or len(self._open) > MAX_DEPTH or (live := containers.as_branch(value)) is None:
            return value
        goes_by_position = isinstance(value, dict) and all(type(key) is int for key in value)
        self._open.add(id(value))
        items = self.with_stand_ins(live.items, f"{name}/", are_slots=is_slot or goes_by_position)
        self._open.remove(id(value))
        is_the_same = all(item is live.items[key] for key, item in items.items())
        return value if is_the_same else StandIn(value, dataclasses.replace(live, items=items))

    def _take_apart(self, value: Any, name: str) -> StandIn:
        items = self.with_stand_ins(instances.attributes_of(value), f"{name}/", are_slots=True)
        attrs = {CLASS: class_name(type(value)), **(WRAPPED_ATTRS if isinstance(value, enum.Enum) else {})}
        stand_in = StandIn(value, LiveBranch("object", items, attrs=attrs))
        self._taken_apart[id(value)] = stand_in, name
        return stand_in

    def _can_be_made(self, value: Any, parents: tuple[int, ...]) -> bool:
        if is_data(value):
            return True
        if isinstance(value, type):
            return self._classes.find(class_name(value)) is value
        if id(value) in parents or len(parents) > MAX_DEPTH:
            return False
        if type(value) in KINDS:
            if (live := containers.as_branch(value)) is None or not can_be_made(value, live):  # It has its own factory.
                return False
            items = live.items
        elif self._classes.can_make(type(value)):
            items = instances.attributes_of(value)
        else:
            return False
        return all(is_key(key) and self._can_be_made(item, (*parents, id(value))) for key, item in items.items())


def _can_be_filled(value: object) -> bool:
    return isinstance(value, enum.Enum) or hasattr(value, "load_state_dict") or containers.as_branch(value) is not None
