"""Read an optimizer's slots, which take the file's structure, shapes and dtypes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from statekeep.adapters import containers
from statekeep.adapters.base import MatchContext
from statekeep.adapters.torch import instances, tensors
from statekeep.adapters.torch.optimizer.classes import Classes
from statekeep.adapters.torch.optimizer.live import items_of
from statekeep.adapters.torch.optimizer.record import Record
from statekeep.adapters.torch.optimizer.slot_tensors import NO_OWNER, Owner, TensorReader, is_ordinary
from statekeep.errors import printable
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.instances import IDENTITY, class_of
from statekeep.snapshot.tree import KINDS, Branch, Node, branches, key_name
from statekeep.snapshot.values import Tagged, is_plain, untagged

Planned: TypeAlias = Callable[[], Any]
"""Gives the value once the arrays have been read."""


class SlotReader:
    def __init__(self, context: MatchContext, record: Record, classes: Classes) -> None:
        self._context, self._classes, self._tensors = context, classes, TensorReader(context, record)
        self._objects: dict[tuple[type, str], Planned] = {}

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
        if type(node) is Branch:
            return self._plan_branch(name, node, old, owner)
        if type(node) is Array and (dtype := tensors.torch_dtype(node.dtype)) is not None:
            # A format such as npz does not say whose array it holds.
            may_be_tensor = node.kind == "numpy" and not isinstance(old, np.ndarray) and not owner.through_an_object
            if node.kind == "torch" or may_be_tensor:
                return self._tensors.plan(name, node, dtype, old, owner)
        planned = self._context.plan_build(name, node, None)
        cls = self._classes.find(str(node.value)) if type(node) is Tagged and node.tag == "class" else None
        return constant(cls) if cls else planned

    def _plan_branch(self, name: str, node: Branch, old: Any, owner: Owner) -> Planned:
        if (cls := self._classes.find(class_of(node) or "")) and self.makes_objects(node):
            return self._plan_object(name, node, cls, old, owner)
        if not (type(old) in KINDS or is_plain(old) or is_ordinary(old)):
            return self._context.plan_item(name, old)  # An object, which only it can fill.
        if _is_plain_container(node) or self.makes_objects(node):
            items = self.plan_items(name, old, owner)
            return lambda: containers.build(node, values_of(items))
        if reason := self._classes.obstacle(node):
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
            items = self.plan_items(name, own, Owner(owner.parameter, through_an_object=True, mark=owner.mark))
            self._objects[identity] = functools.cache(lambda: instances.make(cls, values_of(items)))
        return self._objects[identity]


def _is_plain_container(node: Branch) -> bool:
    return node.kind in KINDS.values() and node.attrs.keys() <= {"maxlen", "factory"}


def values_of(planned: Mapping[Any, Planned]) -> dict[Any, Any]:
    return {key: value() for key, value in planned.items()}


def constant(value: Any) -> Planned:
    return lambda: value
