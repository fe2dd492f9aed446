"""Questions about a live optimizer, none of which changes it."""

import collections
import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from statekeep.adapters.torch.optimizer import private


def groups_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """A wrapper need not have any of its own."""
    if hasattr(optimizer, "param_groups"):
        return optimizer.param_groups
    return next(map(groups_of, _held_by(optimizer)), [])


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in groups_of(optimizer) for parameter in group["params"]]


def shape_of(parameter: torch.Tensor) -> tuple[int, ...] | None:
    """None for a lazy module's parameter."""
    return None if torch.nn.parameter.is_lazy(parameter) else tuple(parameter.shape)


def layers_of(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    """The optimizer, the one that it wraps if it is such as Lookahead or SAM, and so on."""
    layers = [optimizer]
    for layer in layers:
        layers += [
            inner for inner in _held_by(layer) if inner not in layers and group_sizes(inner) == group_sizes(layer)
        ][:1]
    return layers


def members_of(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    """The optimizers that it holds, such as Muon for its matrices and AdamW for the rest, in its groups' order."""
    held = (each for value in vars(optimizer).values() for each in (value, *items_of(value).values()))
    members = {id(each): each for each in held if isinstance(each, torch.optim.Optimizer)}
    order = {id(group): number for number, group in enumerate(groups_of(optimizer))}
    return sorted(members.values(), key=lambda each: min((order.get(id(g), 0) for g in groups_of(each)), default=0))


def optimizers_in(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    """The optimizer, its members, theirs, and so on."""
    found = [optimizer]
    for each in found:
        found += [member for member in members_of(each) if member not in found]
    return found


def items_of(value: Any) -> dict[Any, Any]:
    """Of a dict or a sequence. Anything else has none."""
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def _held_by(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    return [value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer)]


def states_of(optimizer: torch.optim.Optimizer) -> list[dict[Any, Any]]:
    """Its layers' slots, by parameter."""
    found = (getattr(layer, "state", None) for layer in layers_of(optimizer))
    return list({id(state): state for state in found if isinstance(state, dict)}.values())


def drop_orphaned_slots(optimizer: torch.optim.Optimizer) -> None:
    """Those of parameters that are no longer in its groups."""
    for state in states_of(optimizer):
        for dropped in set(filter(torch.is_tensor, state)).difference(parameters_of(optimizer)):
            del state[dropped]


def group_sizes(optimizer: torch.optim.Optimizer) -> list[int]:
    return [len(group["params"]) for group in groups_of(optimizer)]


def has_own_loader(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict


def has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return any(map(private.load_pre_hooks, layers_of(optimizer)))


def settings_filled_on_load(optimizer: torch.optim.Optimizer, given: Mapping[str, Any]) -> set[str]:
    """The keys of a group that is loaded with only these. `__setstate__` adds the ones that older files lack."""
    group = {**given, "params": []}
    for layer in layers_of(optimizer):
        with contextlib.suppress(Exception):  # If it cannot do without some key, it has added no more.
            _stand_in(layer, without=("state", "param_groups")).__setstate__(
                {"state": collections.defaultdict(dict), "param_groups": [group]}
            )
    return set(group)


def after_load_hooks(optimizer: torch.optim.Optimizer, state: Any) -> Any:
    """What its hooks make of a state dict. They are given a stand-in for the optimizer."""
    for layer in layers_of(optimizer):
        stand_in = _stand_in(layer)
        for hook in private.load_pre_hooks(layer):
            result = hook(stand_in, state)
            state = state if result is None else result
    return state


def _stand_in(optimizer: torch.optim.Optimizer, without: tuple[str, ...] = ()) -> torch.optim.Optimizer:
    """It shares the optimizer's tensors, and none of its plain containers."""
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(
        {key: _with_new_containers(item) for key, item in vars(optimizer).items() if key not in without}
    )
    return stand_in


def _with_new_containers(value: Any) -> Any:
    if type(value) is list:
        return list(map(_with_new_containers, value))
    if type(value) in (dict, collections.defaultdict, collections.OrderedDict):
        new = value.copy()
        new.update({key: _with_new_containers(item) for key, item in value.items()})
        return new
    return value
