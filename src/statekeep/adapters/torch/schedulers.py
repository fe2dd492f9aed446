"""Learning-rate schedulers. Their state is their attributes, which differ from one PyTorch to the next."""

from collections.abc import Iterator
from typing import Any

from torch.optim.lr_scheduler import OneCycleLR
from torch.optim.swa_utils import SWALR

from statekeep.adapters.base import LiveBranch
from statekeep.adapters.protocols import ProtocolAdapter

# What some versions of PyTorch note on a scheduler and others do not. None of them says where the schedule is.
_BOOKKEEPING = (
    *("verbose", "_is_initial", "_get_lr_called_within_step", "_last_lr", "_step_count"),
    *("default_min_lr", "_anneal_func_type", "_anneal_strategy"),
)

_FUNCTION = "anneal_func"
"""Older versions report this method as state. The scheduler keeps its own."""

_BY_PROTOCOL = ProtocolAdapter(is_array=lambda _: False)


class _Portable:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def state_dict(self) -> Any:
        return self._without_function(self._scheduler.state_dict())

    def load_state_dict(self, state: Any) -> None:
        self._scheduler.load_state_dict(self._without_function(state))

    def _without_function(self, state: Any) -> Any:
        if not isinstance(state, dict):
            return state
        is_pytorchs = isinstance(self._scheduler, SWALR | OneCycleLR)
        return {key: item for key, item in state.items() if key != _FUNCTION} if is_pytorchs else state


def as_branch(scheduler: Any) -> LiveBranch | None:
    if (branch := _BY_PROTOCOL.as_branch(_Portable(scheduler))) is not None:
        branch.owner, branch.may_be_absent = scheduler, frozenset(_bookkeeping_in(branch.items, ""))
    return branch


def _bookkeeping_in(state: Any, prefix: str) -> Iterator[str]:
    """`SequentialLR` and `ChainedScheduler` hold the states of others."""
    yield from (prefix + key for key in _BOOKKEEPING)
    for number, inner in enumerate(state.get("_schedulers", ())):
        if isinstance(inner, dict):
            yield from _bookkeeping_in(inner, f"{prefix}_schedulers/{number}/")
