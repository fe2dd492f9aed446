"""An optimizer as a branch of the state, and as something whose groups a run can put back."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from statekeep.adapters.base import WRAPPED_KEY, Attrs, CustomMatch, Items, LiveBranch, MatchContext, Role, as_items
from statekeep.adapters.torch.fsdp1 import finding
from statekeep.adapters.torch.optimizer import flat, kinds, record, zero
from statekeep.adapters.torch.optimizer.classes import Classes
from statekeep.adapters.torch.optimizer.live import drop_orphaned_slots, groups_of, parameters_of
from statekeep.adapters.torch.optimizer.match import OptimizerMatch
from statekeep.adapters.torch.optimizer.objects import Objects
from statekeep.adapters.torch.optimizer.spread import Spread, SpreadMatch
from statekeep.adapters.training import TrainingObject

_SPREAD = {"spread": True}
"""Says that a parameter with no slots on a rank may have them on another."""


def as_branch(optimizer: torch.optim.Optimizer) -> LiveBranch:
    spread = zero.of(optimizer) or flat.of(optimizer)
    if spread is not None:
        return _spread_branch(optimizer, spread)
    live = _own_branch(optimizer)
    marks, attrs = finding.marks_of(live.parameters or ()), {**live.attrs, **_SPREAD}
    return dataclasses.replace(live, attrs=attrs, marks=marks, alone=lambda: live) if any(marks) else live


def _spread_branch(optimizer: torch.optim.Optimizer, spread: Spread) -> LiveBranch:
    """The ranks' branches together are that of one plain optimizer."""
    live = _own_branch(spread.plain)

    def alone() -> LiveBranch:
        spread.check_alone()
        return _own_branch(optimizer)

    def load(items: Items, attrs: Attrs) -> None:
        assert live.load is not None
        live.load(items, attrs)
        spread.give_back()

    def match(context: MatchContext, name: str | None) -> CustomMatch:
        if spread.is_stored_as_it_is(context.stored.branches.get(name)):
            return OptimizerMatch(optimizer, optimizer.state_dict(), context, name, is_wrapped=False)
        return SpreadMatch(optimizer, spread, context, name)

    return dataclasses.replace(
        live,
        attrs={**live.attrs, **_SPREAD},
        load=load,
        owner=optimizer,
        marks=list(map(spread.mark_of, live.parameters or ())),
        custom_match=match,
        alone=None if spread.is_whole else alone,
    )


def _own_branch(optimizer: torch.optim.Optimizer) -> LiveBranch:
    items, attrs = as_items(optimizer.state_dict())
    match = functools.partial(OptimizerMatch, optimizer, items, is_wrapped=bool(attrs))
    described = {**attrs, **record.attrs_of(optimizer)}
    saved = items
    if not kinds.is_pytorchs(optimizer):  # PyTorch's own have no odd slots, and looking for them takes time.
        classes = Classes(optimizer)
        described |= record.odd_slots(optimizer, items, classes)
        saved = Objects(classes).with_stand_ins(items)
    return LiveBranch(
        "dict",
        saved,
        Role.STATEFUL,
        attrs=described,
        load=lambda new, _: optimizer.load_state_dict(new[WRAPPED_KEY] if attrs else new),
        owner=optimizer,
        parameters=parameters_of(optimizer),
        custom_match=match,
    )


class Groups(TrainingObject):
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer

    def layout(self, weights: Sequence[Any]) -> list[list[int]]:
        """Each group's parameters by their places among the weights, with -1 for any other."""
        places = {id(weight): place for place, weight in enumerate(weights)}
        return [[places.get(id(each), -1) for each in group["params"]] for group in groups_of(self._optimizer)]

    def updated_weights(self) -> list[Any]:
        return parameters_of(self._optimizer)

    def take_layout(self, layout: list[list[int]], weights: Sequence[Any]) -> None:
        groups = groups_of(self._optimizer)
        del groups[len(layout) :]
        if all(0 <= place < len(weights) for group in layout for place in group):
            groups += [dict(groups[0]) for _ in layout[len(groups) :]]
            for group, places in zip(groups, layout, strict=True):
                group["params"] = [weights[place] for place in places]
        drop_orphaned_slots(self._optimizer)
        zero.follow_groups(self._optimizer)
