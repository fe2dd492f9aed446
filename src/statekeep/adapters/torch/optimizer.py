"""Restore an optimizer, new or used, with each parameter getting its own slots, such as Adam's moments."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from statekeep.adapters.base import LiveBranch, MatchContext, Role
from statekeep.adapters.torch import tensors
from statekeep.adapters.training import TrainingObject
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.outline import optimizer_groups
from statekeep.snapshot.tree import Branch, Node, key_name, prefix_of

# The slots of PyTorch's own optimizers that have their parameter's shape. Others, such as Adafactor's, do not.
_PARAMETER_SHAPED = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_avg", "acc_delta"}
    | {"sum", "exp_inf", "ax", "prev", "step_size"}
)

_Planned: TypeAlias = dict[Any, Callable[[], Any]]
"""By key, a function that gives the value once the arrays have been read."""


def as_branch(optimizer: torch.optim.Optimizer) -> LiveBranch:
    state = optimizer.state_dict()
    branch = LiveBranch(
        "dict", state, Role.STATEFUL, load=lambda new, _: optimizer.load_state_dict(new), owner=optimizer
    )
    if state.keys() == {"state", "param_groups"}:  # Any other is restored as any stateful object is.
        branch.parameters = parameters_of(optimizer)
        branch.custom_match = functools.partial(_OptimizerMatch, optimizer, state["param_groups"])
    return branch


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Groups(TrainingObject):
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer

    def layout(self, weights: Sequence[Any]) -> list[list[int]]:
        """Each group's parameters by their places among the weights, with -1 for any other."""
        places = {id(weight): place for place, weight in enumerate(weights)}
        return [[places.get(id(each), -1) for each in group["params"]] for group in self._optimizer.param_groups]

    def take_layout(self, layout: list[list[int]], weights: Sequence[Any]) -> None:
        groups = self._optimizer.param_groups
        del groups[len(layout) :]
        if all(0 <= place < len(weights) for group in layout for place in group):
            groups += [dict(groups[0]) for _ in layout[len(groups) :]]
            for group, places in zip(groups, layout, strict=True):
                group["params"] = [weights[place] for place in places]
        for dropped in set(self._optimizer.state).difference(parameters_of(self._optimizer)):
            del self._optimizer.state[dropped]


class _StoredParameter(NamedTuple):
    group: int
    key: Any
    """What its slots are stored under."""


class _OptimizerMatch:
    def __init__(self, optimizer: Any, groups: list[dict[str, Any]], context: MatchContext, name: str | None) -> None:
        self._optimizer, self._groups = optimizer, groups
        self._parameters = parameters_of(optimizer)
        self._context, self._stored, self._name = context, context.stored, name
        self._groups_name, self._slots_name = f"{prefix_of(name)}param_groups", f"{prefix_of(name)}state"
        self._is_regrouped = False
        self._settings: list[_Planned] | None = None
        """For each group. It stays None if the optimizer does not fit."""
        self._slots: dict[int, _Planned] = {}
        """By the parameter's position."""

    def match(self) -> None:
        context = self._context
        if self._groups_name not in self._stored.branches and not self._stored.is_excluded(self._groups_name):
            context.note_missing(self._groups_name)
            return
        if context.may_reshape(self._name) and self._name in self._stored.branches:
            self._take_stored_groups()
        keys = self._stored_keys()
        stored = [_StoredParameter(number, key) for number, group in enumerate(keys) for key in group]
        names = self._stored_names(len(stored))
        if context.keeps_what_fits and any(names):
            self._match_shared_parameters([None if at is None else stored[at] for at in self._find_by_name(names)])
        elif (pairs := self._pair_parameters(stored)) is None or (
            groups := self._pair_groups(pairs, len(keys))
        ) is None:
            context.mark_used(self._name)
            return
        else:
            self._settings = [self._match_settings(*pair) for pair in zip(self._groups, groups, strict=True)]
            self._match_all_slots(pairs)
        if self._slots_name in self._stored.leaves:  # No parameter has slots yet.
            context.mark_used(self._slots_name)

    def _take_stored_groups(self) -> None:
        """Plan to give the optimizer the file's groups, if the target has all their parameters."""
        names = optimizer_groups(self._stored.branches[self._name]) or []
        parameters = [self._context.array_named(name) for group in names for name in group]
        if parameters and all(parameter is not None for parameter in parameters):
            positions = itertools.count()
            self._groups = [{"params": [next(positions) for _ in group]} for group in names]
            self._parameters, self._is_regrouped = parameters, True

    def _match_shared_parameters(self, pairs: list[_StoredParameter | None]) -> None:
        """A group takes the settings of the first stored group that it shares a parameter with."""
        remaining, self._settings = iter(pairs), []
        for number, group in enumerate(self._groups):
            shared = [pair.group for _ in group["params"] if (pair := next(remaining))]
            self._settings.append(self._match_settings(group, shared[0]) if shared else {})
            if not shared:
                self._context.note_missing(f"{self._groups_name}/{number}")
        for position, (parameter, pair) in enumerate(zip(self._parameters, pairs, strict=True)):
            if pair is None:
                self._context.note_missing(f"{self._slots_name} of {self._context.name_of(parameter) or position}")
        self._match_all_slots(pairs)

    def _match_all_slots(self, pairs: Sequence[_StoredParameter | None]) -> None:
        for position, (parameter, pair) in enumerate(zip(self._parameters, pairs, strict=True)):
            if pair and (slots := self._match_slots(parameter, f"{self._slots_name}/{key_name(pair.key)}")):
                self._slots[position] = slots

    def _stored_keys(self) -> list[list[Any]]:
        """Each stored group's `params`. If they were excluded, the target's stand in."""
        if (stored := self._stored.branches.get(self._groups_name)) is not None:
            groups = [self._stored.branches.get(f"{self._groups_name}/{i}") for i in range(len(stored.items))]
            keys = [_as_list(group.items.get("params")) if group else None for group in groups]
            if None not in keys:
                return [group or [] for group in keys]
        return [group["params"] for group in self._groups]

    def _stored_names(self, count: int) -> list[str | None]:
        branch = self._stored.branches.get(self._name)
        names = branch.attrs.get("parameters") if branch else None
        return names if isinstance(names, list) and len(names) == count else [None] * count

    def _find_by_name(self, names: list[str | None]) -> list[int | None]:
        """For each parameter, its position among the stored ones, which have these names."""
        leaves = self._stored.leaves
        by_name = {name: position for position, name in enumerate(names) if name}
        # A tied parameter may have another first name in the target than in the file.
        by_array = {array: position for position, name in enumerate(names) if type(array := leaves.get(name)) is Array}

        def find(name: str | None) -> int | None:
            array = leaves.get(name)
            return by_name.get(name, by_array.get(array) if type(array) is Array else None) if name else None

        return [find(self._context.name_of(parameter)) for parameter in self._parameters]

    def _pair_parameters(self, stored: list[_StoredParameter]) -> list[_StoredParameter] | None:
        """For each parameter, the stored one: by name where both have a name, and by position for the rest."""
        context, leaves, count = self._context, self._stored.leaves, len(stored)
        if count != len(self._parameters):
            reason = f"{count} parameters in the file, {len(self._parameters)} in the target"
            if stored and stored[-1].group >= len(self._groups):
                reason += "; the file has more groups, as add_param_group makes"
            context.note_mismatch(self._groups_name, reason)
            return None
        names = self._stored_names(count)
        wanted = [context.name_of(parameter) for parameter in self._parameters]
        found = self._find_by_name(names)
        unclaimed = iter(sorted(set(range(count)) - set(found)))
        positions = [next(unclaimed) if position is None else position for position in found]
        for name, position, by_own_name in zip(wanted, positions, found, strict=True):
            if by_own_name is None and name in leaves and names[position] in leaves:
                reason = f"{name} is in the target's optimizer, and {names[position]} in the file's"
                context.note_mismatch(self._groups_name, reason)
                return None
        return [stored[position] for position in positions]

    def _pair_groups(self, pairs: list[_StoredParameter], stored_count: int) -> list[int] | None:
        """For each group, the stored group that held its parameters."""
        remaining, found = iter(pairs), []
        for number, group in enumerate(self._groups):
            stored_groups = {next(remaining).group for _ in group["params"]} or {number}
            found.append(min(stored_groups) if len(stored_groups) == 1 else -1)
        if sorted(found) != list(range(stored_count)):
            reason = "the parameters are grouped otherwise in the file than in the target"
            self._context.note_mismatch(self._groups_name, reason)
            return None
        return found

    def _match_settings(self, group: dict[str, Any], stored_group: int) -> _Planned:
        """A group's learning rate and the like."""
        name = f"{self._groups_name}/{stored_group}"
        stored = self._stored.branches.get(name, Branch("dict", {})).items
        planned = {key: self._context.plan_build(f"{name}/{key}", node, group.get(key)) for key, node in stored.items()}
        own = ("params",) if self._is_regrouped else ("params", "param_names")
        return {key: value for key, value in planned.items() if key not in own}

    def _match_slots(self, parameter: Any, name: str) -> _Planned:
        context, existing = self._context, self._optimizer.state.get(parameter, {})
        stored = self._stored.branches.get(name, Branch("dict", {})).items
        parameter_name = context.name_of(parameter)
        is_resized = parameter_name is not None and context.may_reshape(parameter_name)
        if name in self._stored.leaves:
            context.mark_used(name)
        for key, node in stored.items():
            wanted = tuple(existing[key].shape if torch.is_tensor(existing.get(key)) else parameter.shape)
            must_fit = key in _PARAMETER_SHAPED and not is_resized
            if type(node) is Array and must_fit and node.shape and node.shape != wanted:
                if parameter_name is None or not self._stored.is_excluded(parameter_name):
                    context.note_mismatch(f"{name}/{key}", f"shape {node.shape} in the file, {wanted} in the target")
                context.mark_used(name)
                return {key: _constant(value) for key, value in existing.items()}

        saved = self._stored.leaves.get(parameter_name) if parameter_name else None
        same_dtype = is_resized or (type(saved) is Array and tensors.torch_dtype(saved.dtype) == parameter.dtype)
        slots = {key: _constant(value) for key, value in existing.items() if self._stored.is_excluded(f"{name}/{key}")}
        for key, node in stored.items():
            slots[key] = self._match_slot(f"{name}/{key}", key, node, parameter, existing.get(key), same_dtype)
        return slots

    def _match_slot(
        self, name: str, key: str, node: Node, parameter: Any, old: Any, same_dtype: bool
    ) -> Callable[[], Any]:
        """A slot keeps its stored dtype, unless its parameter is not known to have kept its own."""
        dtype = tensors.torch_dtype(node.dtype) if type(node) is Array else None
        if dtype is None or node.kind in ("scalar", "bytes"):
            return self._context.plan_build(name, node, None)
        keeps_dtype = same_dtype or not node.shape or getattr(old, "dtype", None) == dtype
        if dtype.is_floating_point and parameter.is_floating_point() and not keeps_dtype:
            dtype = parameter.dtype
        if torch.is_tensor(old) and not old.is_meta and (tuple(old.shape), old.dtype) == (node.shape, dtype):
            target = tensors.TENSOR.target(old, copy=False)._replace(finish=lambda: old)
        elif node.shape == tuple(parameter.shape) and key != "step":
            target = tensors.new_like(parameter, dtype)
        else:
            node.check()
            target = tensors.new_array(node) or old
        self._context.plan_read(name, node, target)
        assert target.finish is not None
        return target.finish

    def apply(self) -> Any:
        if self._settings is None:
            return self._optimizer
        if self._is_regrouped:
            self._optimizer.param_groups.clear()
            for group in self._groups:
                self._optimizer.add_param_group({"params": [self._parameters[at] for at in group["params"]]})
        keys = [key for group in self._groups for key in group["params"]]
        slots = {position: _values(planned) for position, planned in self._slots.items()}
        groups = [{**group, **_values(planned)} for group, planned in zip(self._groups, self._settings, strict=True)]
        self._optimizer.load_state_dict({"state": {keys[i]: slots[i] for i in slots}, "param_groups": groups})
        for position, values in slots.items():
            _undo_casts(self._optimizer.state[self._parameters[position]], values)
        return self._optimizer


def _undo_casts(loaded: dict[Any, Any], given: dict[Any, Any]) -> None:
    """`load_state_dict` casts every slot to its parameter's dtype, master weights and counters too."""
    for key, value in given.items():
        if torch.is_tensor(value) and key != "step" and getattr(loaded.get(key), "dtype", value.dtype) != value.dtype:
            loaded[key] = value.to(loaded[key].device)


def _values(planned: _Planned) -> dict[Any, Any]:
    return {key: value() for key, value in planned.items()}


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def _as_list(node: Node) -> list[Any] | None:
    if type(node) is Array:
        return list(node.numpy().reshape(-1).tolist())
    return list(node) if isinstance(node, list | tuple) else None
