"""What a run sees of a module between saves: its weights and its switches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from statekeep.adapters.torch.wrappers import without_wrappers
from statekeep.adapters.training import TrainingObject


class Model(TrainingObject):
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def layout(self, weights: Sequence[Any]) -> list[list[int]]:
        return [[len(self.weights()), len(list(self._module.buffers()))]]

    def weights(self) -> list[Any]:
        return list(self._module.parameters())

    def synchronised_weights(self) -> list[tuple[Any, int]]:
        return [
            (weight, wrapper.process_group.size())
            for wrapper in self._module.modules()
            if isinstance(wrapper, torch.nn.parallel.DistributedDataParallel)
            for name, weight in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        ]

    def named_tensors(self) -> dict[str, Any]:
        tensors = (*self._module.named_parameters(), *self._module.named_buffers())
        return {without_wrappers(name): tensor for name, tensor in tensors}

    def trained_tensors(self) -> list[Any]:
        return [*(weight for weight in self.weights() if weight.requires_grad), *self._module.buffers()]

    def switches(self) -> dict[str, bool]:
        return {name: getattr(owner, attribute) for name, owner, attribute in self._switches()}

    def set_switches(self, switches: Mapping[str, bool]) -> None:
        for name, owner, attribute in self._switches():
            if name in switches and getattr(owner, attribute) != switches[name]:
                setattr(owner, attribute, switches[name])

    def _switches(self) -> Iterator[tuple[str, Any, str]]:
        module = self._module
        for attribute, owners in ("training", module.named_modules()), ("requires_grad", module.named_parameters()):
            yield from (
                (without_wrappers(f"{name}.{attribute}").lstrip("."), owner, attribute) for name, owner in owners
            )
