"""What callbacks set on a model and its `state_dict` lacks: which parameters are frozen, and rates such as dropout's.

A callback that gets its attributes back does not do again what it has noted as done.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch


class ModelSettings:
    """Make it once training has begun."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._at_start = self._read()
        self._restored: set[str] = set()

    def _places(self) -> Iterator[tuple[str, Any, str]]:
        """Each setting's name, the object that has it, and its attribute there."""
        for name, parameter in self._model.named_parameters():
            yield name, parameter, "requires_grad"
        for name, module in self._model.named_modules():
            for attribute, value in vars(module).items():
                if isinstance(value, float) and not attribute.startswith("_"):
                    yield f"{name}.{attribute}", module, attribute

    def _read(self) -> dict[str, bool | float]:
        return {name: getattr(owner, attribute) for name, owner, attribute in self._places()}

    def changed(self) -> dict[str, bool | float]:
        now = self._read().items()
        return {name: value for name, value in now if name in self._restored or value != self._at_start.get(name)}

    def put_back(self, changed: Mapping[str, bool | float]) -> None:
        self._restored.update(changed)
        wanted = {**self._at_start, **changed}
        for name, owner, attribute in list(self._places()):
            if name in wanted and getattr(owner, attribute) != wanted[name]:
                setattr(owner, attribute, wanted[name])
