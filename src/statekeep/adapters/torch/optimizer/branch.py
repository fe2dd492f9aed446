"""An optimizer as a branch of the state, and as something whose groups a run can put back."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from statekeep.adapters.base import WRAPPED_KEY, LiveBranch, Role, as_items
from statekeep.adapters.torch.optimizer import kinds, record
from statekeep.adapters.torch.optimizer.classes import Classes
from statekeep.adapters.torch.optimizer.live import groups_of, parameters_of, states_of
from statekeep.adapters.torch.optimizer.match import OptimizerMatch
from statekeep.adapters.torch.optimizer.objects import Objects
from statekeep.adapters.training import TrainingObject


def as_branch(optimizer: torch.optim.Optimizer) -> LiveBranch:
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
        for state in states_of(self._optimizer):
            for dropped in set(filter(torch.is_tensor, state)).difference(parameters_of(self._optimizer)):
                del state[dropped]
