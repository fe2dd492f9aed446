"""A quick look at a model or an optimizer, which does not ask for its `state_dict`."""

from collections.abc import Mapping, Sequence
from typing import Any

_MOST_IN_A_LIST = 64


class TrainingObject:
    """Every method must work on one rank alone."""

    def layout(self, weights: Sequence[Any]) -> list[list[int]]:
        """What changes when it gains or loses parameters. `weights` are those of all the state's models."""
        raise NotImplementedError

    def take_layout(self, layout: list[list[int]], weights: Sequence[Any]) -> None:
        """Go back to an earlier one, as far as that can be done."""

    def weights(self) -> list[Any]:
        return []

    def synchronised_weights(self) -> list[tuple[Any, int]]:
        """Those that the framework keeps equal, as DDP does, each with the number of ranks."""
        return []

    def named_tensors(self) -> dict[str, Any]:
        """A model's weights and buffers."""
        return {}

    def updated_weights(self) -> list[Any]:
        """Those that an optimizer has been given."""
        return []

    def trained_tensors(self) -> list[Any]:
        """Those that training is likely to change."""
        return self.updated_weights()

    def switches(self) -> dict[str, bool]:
        """By name, the settings that training may turn on and off, and that the `state_dict` lacks."""
        return {}

    def set_switches(self, switches: Mapping[str, bool]) -> None:
        """Names that it does not have are passed over."""


def with_what_they_hold(objects: Sequence[Any]) -> list[Any]:
    """Under any attribute's name, and through other stateful objects."""
    found = list({id(item): item for item in objects}.values())
    seen = set(map(id, found))
    for item in found:
        if hasattr(type(item), "named_parameters") or hasattr(type(item), "dtype"):  # Their attributes are no state.
            continue
        for value in getattr(item, "__dict__", {}).values():
            is_few = type(value) in (list, tuple) and len(value) <= _MOST_IN_A_LIST
            for held in value if is_few else [value]:
                if id(held) not in seen and hasattr(type(held), "state_dict"):
                    seen.add(id(held))
                    found.append(held)
    return found
