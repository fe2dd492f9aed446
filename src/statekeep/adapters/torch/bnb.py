"""bitsandbytes' 4- and 8-bit layers, whose `load_state_dict` does not take the scales that `state_dict` gives."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from statekeep.adapters.base import MatchContext
from statekeep.adapters.torch import tensors
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Node

_SETTINGS = ".quant_state.bitsandbytes__"
"""Is in the name of a 4-bit weight's settings, which are JSON in an array of bytes."""

_FOUR_BIT_SCALES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def is_settings(name: str) -> bool:
    return _SETTINGS in name


class Layer(NamedTuple):
    """Its weight and its scales mean nothing apart, so they are restored together or not at all."""

    module: Any
    weight: str
    scales: list[str]

    def check(self, items: Mapping[str, Any], prefix: str, context: MatchContext) -> bool:
        """Whether to match its entries. If not, the findings about them have been noted."""
        names, leaves = [self.weight, *self.scales], context.stored.leaves
        if not any(prefix + name in leaves for name in names):
            return True
        if prefix + self.weight in leaves or not context.stored.is_excluded(prefix + self.weight):
            reasons = (_misfit(name, items[name], leaves.get(prefix + name), context.read_now) for name in names)
            if (reason := next(filter(None, reasons), None)) is None:
                return True
            context.note_mismatch(prefix + self.weight, f"quantized in another way: {reason}")
        for name in self.scales:
            context.mark_used(prefix + name)
        return False

    def take_scales(self, entries: Mapping[str, Any]) -> None:
        """Call this once the weight has its values."""
        layer, weight = self.module, self.module.weight
        if any(map(is_settings, self.scales)):
            scales = {name.removeprefix(self.weight + "."): entries[name] for name in self.scales}
            layer.quant_state = weight.quant_state = type(weight.quant_state).from_dict(scales, weight.device)
            return
        for holder in weight, layer.state:  # The first forward pass moves both from the one to the other.
            if holder.SCB is not None:
                holder.CB, holder.SCB = weight.data, entries[self.scales[0]].to(weight.device)


def quantized_layers(modules: Iterable[tuple[str, torch.nn.Module]], items: Mapping[str, Any]) -> list[Layer]:
    """`modules` are by the names that start those of their `items`."""
    if (bnb := sys.modules.get("bitsandbytes.nn")) is None:
        return []
    layers = []
    for path, module in modules:
        prefix, names = f"{path}.".lstrip("."), []
        if isinstance(module, bnb.Linear8bitLt):
            names = [f"{prefix}SCB"]
        elif isinstance(module, bnb.Linear4bit) and (state := getattr(module.weight, "quant_state", None)) is not None:
            names = [f"{prefix}weight.{name}" for name in _FOUR_BIT_SCALES]
            names.append(f"{prefix}weight{_SETTINGS}{state.quant_type}")
        if scales := [name for name in names if name in items]:
            layers.append(Layer(module, f"{prefix}weight", scales))
    return layers


def _misfit(name: str, own: torch.Tensor, stored: Node, read: Callable[[Node], Any]) -> str | None:
    if type(stored) is not Array:
        return f"the file lacks {name}"
    if is_settings(name):
        found, wanted = _settings(read(tensors.as_torch(stored))), _settings(own)
        differing = [key for key in wanted if key not in found or (key == "shape" and found[key] != wanted[key])]
        differing += [key for key in found if key not in wanted or ("dtype" in key and not _is_dtype(found[key]))]
        key = next(iter(differing), None)
        return key and f"{key} {found.get(key)} in the file, {wanted.get(key)} in the target"
    if (stored.shape, tensors.torch_dtype(stored.dtype)) != (own.shape, own.dtype):
        return (
            f"{name} is {stored.shape} of {stored.dtype} in the file, {tuple(own.shape)} of {own.dtype} in the target"
        )
    return None


def _settings(packed: torch.Tensor) -> dict[str, Any]:
    try:
        return dict(json.loads(bytes(packed.tolist())))
    except (ValueError, TypeError):
        return {}


def _is_dtype(name: object) -> bool:
    """bitsandbytes would look any other name up in `torch`, too."""
    return tensors.dtype_named(str(name)) is not None
