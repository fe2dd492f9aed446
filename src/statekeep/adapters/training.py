"""A quick look at a model or an optimizer, which does not ask for its `state_dict`."""

from collections.abc import Mapping, Sequence
from typing import Any


class TrainingObject:
    """Every method must work on one rank alone."""

    def layout(self, weights: Sequence[Any]) -> list[list[int]]:
        """What changes when it gains or loses parameters. `weights` are those of all the state's models."""
        raise NotImplementedError

    def take_layout(self, layout: list[list[int]], weights: Sequence[Any]) -> None:
        """Go back to an earlier one, as far as that can be done."""

    def weights(self) -> list[Any]:
        return []

    def switches(self) -> dict[str, bool]:
        """By name, the settings that training may turn on and off, and that the `state_dict` lacks."""
        return {}

    def set_switches(self, switches: Mapping[str, bool]) -> None:
        """Names that it does not have are passed over."""
