"""Learning-rate schedulers. Their state is their attributes, which differ from one PyTorch to the next."""

from collections.abc import Iterator
from typing import Any

from statekeep.adapters.base import LiveBranch
from statekeep.adapters.protocols import ProtocolAdapter

# What some versions of PyTorch note on a scheduler and others do not. None of them says where the schedule is.
_BOOKKEEPING = ("verbose", "_is_initial", "_get_lr_called_within_step", "_last_lr", "_step_count", "default_min_lr")

_BY_PROTOCOL = ProtocolAdapter(is_array=lambda _: False)


def as_branch(scheduler: Any) -> LiveBranch | None:
    if (branch := _BY_PROTOCOL.as_branch(scheduler)) is not None:
        branch.may_be_absent = frozenset(_bookkeeping_in(branch.items, ""))
    return branch


def _bookkeeping_in(state: Any, prefix: str) -> Iterator[str]:
    """`SequentialLR` and `ChainedScheduler` hold the states of others."""
    yield from (prefix + key for key in _BOOKKEEPING)
    for number, inner in enumerate(state.get("_schedulers", ())):
        if isinstance(inner, dict):
            yield from _bookkeeping_in(inner, f"{prefix}_schedulers/{number}/")
