"""What a file notes of an optimizer, beside its state dict. `torch.save` and early releases note nothing."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from statekeep.adapters.torch import instances
from statekeep.adapters.torch.optimizer import kinds, live
from statekeep.adapters.torch.optimizer.classes import Classes
from statekeep.adapters.torch.optimizer.objects import is_data
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import KINDS, Branch, key_name, leaves, prefix_of

_DEEPEST = 10


class Form(NamedTuple):
    """Of a parameter, when it was saved."""

    dtype: str
    shape: tuple[int, ...]


class Record:
    def __init__(self, attrs: Mapping[str, Any], name: str | None = None) -> None:
        self._attrs, self._prefix = attrs, prefix_of(name)
        found = attrs.get("optimizer")  # A consolidated ZeRO does not say which class did its steps.
        self.class_name = found if type(found) is str and found != "ZeroRedundancyOptimizer" else None
        self.settings = {key for key in self._list("settings") if type(key) is str}
        self.objects = {key for key in self._list("objects") if type(key) is str}
        """The names, within a parameter's slots, of the objects with a state of their own."""

    def names(self, count: int) -> list[str | None]:
        """What the parameters are called in the file."""
        return [name if type(name) is str else None for name in self._for_each_parameter("parameters", count)]

    def forms(self, count: int) -> list[Form | None]:
        forms = self._for_each_parameter("forms", count)
        return [Form(form[0], tuple(form[1:])) if form and type(form) is list else None for form in forms]

    def strides(self, name: str) -> tuple[int, ...] | None:
        """Of the slot with this name, if they were neither C's nor its parameter's."""
        table = self._attrs.get("strides")
        found = table.get(name.removeprefix(self._prefix)) if type(table) is dict else None
        return tuple(found) if type(found) is list and all(type(stride) is int for stride in found) else None

    def _for_each_parameter(self, key: str, count: int) -> list[Any]:
        return found if len(found := self._list(key)) == count else [None] * count

    def _list(self, key: str) -> list[Any]:
        return found if type(found := self._attrs.get(key)) is list else []


def attrs_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    forms = [
        None if (shape := live.shape_of(parameter)) is None else [str(parameter.dtype).removeprefix("torch."), *shape]
        for parameter in live.parameters_of(optimizer)
    ]
    return {"optimizer": kinds.class_of(optimizer), "settings": kinds.settings_of(optimizer), "forms": forms}


def is_of_local_parts(stored: Branch | None, parameters: Sequence[torch.Tensor], are_parts: Sequence[bool]) -> bool:
    """Whether a rank saved the optimizer for just these tensors, and not for larger ones that they are parts of."""
    if stored is None:
        return False
    shapes = list(map(live.shape_of, parameters))
    noted = Record(stored.attrs)
    if any(name and is_part for name, is_part in zip(noted.names(len(shapes)), are_parts, strict=True)):
        return False
    if "forms" in stored.attrs:
        return [form and form.shape for form in noted.forms(len(shapes))] == shapes
    found = ((name.split("/"), node) for name, node in leaves(stored).items() if type(node) is Array and node.shape)
    slots = {(path[1], node.shape) for path, node in found if len(path) > 1 and path[0] == "state"}
    count = sum(len(keys) for name, keys in leaves(stored).items() if name.endswith("/params") and type(keys) is list)
    return count == len(shapes) and slots <= {(str(at), shape) for at, shape in enumerate(shapes)}


def odd_slots(optimizer: torch.optim.Optimizer, state: dict[Any, Any], classes: Classes) -> dict[str, Any]:
    """More attrs, if it has such slots. `state` is its state dict.

    A product rounds otherwise when a factor lies in another order, and eigenvectors come column by column.
    """
    reordered, objects = set(), set()
    for parameter, slots in (item for own in live.states_of(optimizer) for item in own.items()):
        for key, slot in _values_in(slots, classes):
            if hasattr(slot, "load_state_dict") or isinstance(slot, torch.Generator):
                objects.add(key)
            elif isinstance(slot, torch.Tensor) and _lies_in_its_own_order(slot, parameter):
                reordered.add(id(slot))
    strides = {name: list(slot.stride()) for name, slot in _values_in(state, classes) if id(slot) in reordered}
    return {key: found for key, found in (("strides", strides), ("objects", sorted(objects))) if found}


def _lies_in_its_own_order(slot: torch.Tensor, parameter: object) -> bool:
    if slot.layout is not torch.strided or slot.is_contiguous():
        return False
    return not isinstance(parameter, torch.Tensor) or (slot.shape, slot.stride()) != (
        parameter.shape,
        parameter.stride(),
    )


def _values_in(value: Any, classes: Classes, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The value and all that it holds, by name."""
    yield "/".join(path), value
    if len(path) < _DEEPEST and not is_data(value):
        is_object = type(value) not in KINDS and classes.can_make(type(value))
        for key, item in (instances.attributes_of(value) if is_object else live.items_of(value)).items():
            yield from _values_in(item, classes, (*path, key_name(key)))
