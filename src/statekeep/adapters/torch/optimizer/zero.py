"""`ZeroRedundancyOptimizer`: each parameter's slots are on one rank, in an inner optimizer with numbers of its own."""

import sys
from typing import Any

import torch

from statekeep.adapters.base import Refused
from statekeep.adapters.torch.optimizer import live, private
from statekeep.adapters.torch.optimizer.spread import Spread


def _is_one(optimizer: Any) -> bool:
    """A subclass that has its own idea of its state is not."""
    cls: Any = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    return isinstance(optimizer, cls) and type(optimizer).state_dict is cls.state_dict


def follow_groups(optimizer: Any) -> None:
    """Call this on any optimizer whose groups were changed."""
    if _is_one(optimizer):
        private.partition_again(optimizer)
        live.drop_orphaned_slots(optimizer.optim)


def of(optimizer: Any) -> Spread | None:
    if not _is_one(optimizer):
        return None
    if not isinstance(getattr(optimizer, "optim", None), torch.optim.Optimizer):
        raise Refused(
            "is a ZeroRedundancyOptimizer that has overlap_with_ddp, or is a copy, so its slots are out of reach. "
            "Make it without that option and restore it in place"
        )
    return _Zero(optimizer)


class _Zero(Spread):
    """The outer groups have the settings that count: a scheduler writes there, and each step copies them inwards."""

    can_regroup = True

    def __init__(self, optimizer: Any) -> None:
        inner = optimizer.optim
        super().__init__(inner, [dict(group) for group in optimizer.param_groups], inner.state)
        private.add_state_hooks(self.plain, optimizer)
        self._outer, self._own = optimizer, set(live.parameters_of(inner))
        self._new_groups: list[dict[str, Any]] | None = None

    @property
    def is_whole(self) -> bool:
        return bool(self._outer.world_size == 1)

    def is_others(self, parameter: torch.Tensor) -> bool:
        return parameter not in self._own

    def plan_groups(self, groups: list[list[torch.Tensor]]) -> None:
        self._new_groups = [{"params": parameters} for parameters in groups]
        self._own = {each for group in private.own_groups(self._outer, self._new_groups) for each in group["params"]}

    def check_alone(self) -> None:
        if not private.is_consolidated(self._outer):
            raise Refused(
                "is a ZeroRedundancyOptimizer, of whose slots this rank has only some. Save it to a folder from every "
                "rank with group= and no PerRank, call its consolidate_state_dict first"
            )

    def give_back(self) -> None:
        loaded = {key: slots for key, slots in self.plain.state.items() if not torch.is_tensor(key) or key in self._own}
        hooks = private.state_hooks(self._stepping)
        super().give_back()
        vars(self._stepping).update(hooks)
        self._stepping.state.clear()
        self._stepping.state.update(loaded)
        if self._new_groups is not None:
            self._outer.param_groups[:] = self._new_groups
            private.partition_again(self._outer)
        self._give_settings(self._outer.param_groups)
        self._give_settings(self._stepping.param_groups)
