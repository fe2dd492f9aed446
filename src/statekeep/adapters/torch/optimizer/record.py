"""What a file notes of an optimizer, beside its state dict. `torch.save` and early releases note nothing."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from statekeep.adapters.torch.optimizer import kinds, live
from statekeep.snapshot.tree import key_name, prefix_of


class Form(NamedTuple):
    """Of a parameter, when it was saved."""

    dtype: str
    shape: tuple[int, ...]


class Record:
    def __init__(self, attrs: Mapping[str, Any], name: str | None = None) -> None:
        self._attrs, self._prefix = attrs, prefix_of(name)
        self.class_name = found if type(found := attrs.get("optimizer")) is str else None
        self.settings = {key for key in self._list("settings") if type(key) is str}
        self.objects = {key for key in self._list("objects") if type(key) is str}
        """The keys of the slots that were objects with a state of their own."""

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


def attrs_of(optimizer: torch.optim.Optimizer, state: dict[Any, Any]) -> dict[str, Any]:
    """`state` is its state dict."""
    forms = [
        None if (shape := live.shape_of(parameter)) is None else [str(parameter.dtype).removeprefix("torch."), *shape]
        for parameter in live.parameters_of(optimizer)
    ]
    attrs: dict[str, Any] = {"optimizer": kinds.class_of(optimizer), "settings": kinds.settings_of(optimizer)}
    attrs["forms"] = forms
    if kinds.required_slots(optimizer) is None:  # PyTorch's own have neither of these.
        attrs |= {key: found for key, found in _odd_slots(optimizer, state).items() if found}
    return attrs


def _odd_slots(optimizer: torch.optim.Optimizer, state: dict[Any, Any]) -> dict[str, Any]:
    """A product rounds otherwise when a factor lies in another order, and eigenvectors come column by column."""
    reordered, objects = set(), set()
    for parameter, slots in (item for own in live.states_of(optimizer) for item in own.items()):
        for key, slot in _leaves(slots, ""):
            if not isinstance(slot, torch.Tensor):
                objects |= {key} if hasattr(slot, "load_state_dict") or isinstance(slot, torch.Generator) else set()
            elif slot.layout is torch.strided and not slot.is_contiguous() and not _lies_as(slot, parameter):
                reordered.add(id(slot))
    strides = {name: list(slot.stride()) for name, slot in _leaves(state, "") if id(slot) in reordered}
    return {"strides": strides, "objects": sorted(objects)}


def _lies_as(slot: torch.Tensor, parameter: object) -> bool:
    return isinstance(parameter, torch.Tensor) and (slot.shape, slot.stride()) == (parameter.shape, parameter.stride())


def _leaves(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list | tuple | collections.deque):
        yield name, value
    elif depth < 8:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{name}/{key_name(key)}" if depth else key_name(key), depth + 1)
