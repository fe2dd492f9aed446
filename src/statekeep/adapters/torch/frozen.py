"""A module's parameters among its entries: whether each is frozen, and a cheap sign that it has changed."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from statekeep.adapters.shard import unmarked
from statekeep.adapters.torch import private, tensors
from statekeep.adapters.torch.modules import ModelState

_BESIDE_AN_8_BIT_WEIGHT = ("SCB", "weight_format")


class Weight(NamedTuple):
    parameter: torch.Tensor
    entries: dict[str, Any]
    """Its own entry, and those that say how it is quantized."""

    @property
    def is_frozen(self) -> bool:
        return not self.parameter.requires_grad

    @property
    def has_values(self) -> bool:
        return not self.parameter.is_meta and not torch.nn.parameter.is_lazy(self.parameter)

    @property
    def is_sharded(self) -> bool:
        return tensors.is_distributed(self.parameter)

    @property
    def dtype(self) -> Hashable:
        return self.parameter.dtype

    def stamp(self) -> Hashable:
        """It changes with any write that PyTorch counts. One through `.data` is not counted."""
        parameter = self.parameter
        is_in_one_place = type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided
        changes = 0 if parameter.is_inference() else private.change_count(parameter)
        return id(parameter), changes, parameter.data_ptr() if is_in_one_place else 0

    def whole(self) -> list[Any]:
        """The entries' values, the same on any number of ranks. If it is sharded, every rank must call this."""
        with torch.no_grad():
            values = map(unmarked, self.entries.values())
            return [value.full_tensor() if tensors.is_distributed(value) else value for value in values]


def weights_of(module: torch.nn.Module, state: ModelState) -> dict[str, Weight]:
    """By the names that they are saved with."""
    entries = state.items
    parameters = {state.names.name(key): each for key, each in module.named_parameters(remove_duplicate=False)}
    weights = {name: Weight(parameters[name], {name: value}) for name, value in entries.items() if name in parameters}
    for name, value in entries.items():
        if name not in weights and (owner := next((each for each in _owners(name) if each in weights), None)):
            weights[owner].entries[name] = value
    return weights


def _owners(name: str) -> list[str]:
    """The parameters that such an entry would describe, as bitsandbytes' `weight.absmax` does `weight`."""
    *path, last = name.split(".")
    if last in _BESIDE_AN_8_BIT_WEIGHT:
        return [".".join([*path, "weight"])]
    return [".".join(path[:length]) for length in range(len(path), 0, -1)]
