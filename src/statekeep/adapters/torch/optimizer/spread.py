"""An optimizer whose slots are spread over ranks, seen as the one that a single process would have."""

import abc
import collections
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from statekeep.adapters.base import MatchContext, as_items
from statekeep.adapters.shard import Shard
from statekeep.adapters.torch.optimizer.match import OptimizerMatch
from statekeep.snapshot.tree import Branch

_REPLACED = ("state", "param_groups")


class Spread(abc.ABC):
    """`plain` is a stand-in of the class that does the steps. It has every parameter, and this rank's slots."""

    can_regroup = False
    """Whether a restore can give it other groups. If not, the program must make them."""

    def __init__(self, stepping: torch.optim.Optimizer, groups: list[dict[str, Any]], state: Mapping[Any, Any]) -> None:
        self._stepping = stepping
        self.plain = object.__new__(type(stepping))
        vars(self.plain).update(vars(stepping), param_groups=groups, state=collections.defaultdict(dict, state))

    @property
    @abc.abstractmethod
    def is_whole(self) -> bool:
        """Whether no rank lacks any slot."""

    def mark_of(self, parameter: torch.Tensor) -> Shard[Any] | None:
        """For one of the stand-in's that is a part of a larger one."""
        return None

    def is_others(self, parameter: torch.Tensor) -> bool:
        return False

    def is_stored_as_it_is(self, stored: Branch | None) -> bool:
        """Whether a file has the real optimizer's own state dict, and that is not the stand-in's."""
        return False

    def plan_groups(self, groups: list[list[torch.Tensor]]) -> None:  # noqa: B027
        """The stand-in will have been given these groups by the time of `give_back`."""

    def check_alone(self) -> None:  # noqa: B027
        """Raise `Refused` unless the real optimizer's own `state_dict` works."""

    def give_back(self) -> None:
        """Give the real optimizer what the stand-in has loaded."""
        vars(self._stepping).update({key: item for key, item in vars(self.plain).items() if key not in _REPLACED})

    def _give_settings(self, groups: Sequence[dict[str, Any]]) -> None:
        for group, loaded in zip(groups, self.plain.param_groups, strict=True):
            own = {key: group[key] for key in ("params", "param_names") if key in group}
            group.clear()
            group.update({key: item for key, item in loaded.items() if key != "param_names"}, **own)


class SpreadMatch(OptimizerMatch):
    def __init__(self, optimizer: Any, spread: Spread, context: MatchContext, name: str | None) -> None:
        own, attrs = as_items(spread.plain.state_dict())
        super().__init__(spread.plain, own, context, name, is_wrapped=bool(attrs))
        self._real, self._spread = optimizer, spread

    def _take_stored_groups(self, branch: Branch) -> None:
        if self._spread.can_regroup:
            super()._take_stored_groups(branch)
        if self._is_regrouped:
            self._spread.plan_groups(self._new_groups())

    def _match_through_hooks(self) -> bool:
        """That would read every rank's slots, whole."""
        return False

    def _mark_of(self, tensor: torch.Tensor, name: str | None) -> Shard[Any] | None:
        return self._spread.mark_of(tensor) or super()._mark_of(tensor, name)

    def _is_others(self, tensor: torch.Tensor, mark: Shard[Any] | None) -> bool:
        return self._spread.is_others(tensor) or super()._is_others(tensor, mark)

    def apply(self) -> Any:
        if self._state is not None:
            super().apply()
            self._spread.give_back()
        return self._real
