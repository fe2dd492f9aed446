"""Make the state dict of PyTorch's layout that an optimizer is handed: its settings, and each parameter's slots."""

import enum
from typing import Any

from statekeep.adapters.base import MatchContext
from statekeep.adapters.torch.optimizer import casts, kinds, live, slots
from statekeep.adapters.torch.optimizer.fit import Fit, Parameter
from statekeep.adapters.torch.optimizer.objects import holds_an_object
from statekeep.adapters.torch.optimizer.pairing import StoredParameter
from statekeep.adapters.torch.optimizer.slot_tensors import Owner
from statekeep.adapters.torch.optimizer.slots import Planned, SlotReader
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node, key_name


class StandardPart:
    """Making one plans the reads. With `takes_names`, the file's `param_names` are handed over too."""

    def __init__(self, fit: Fit, context: MatchContext, reader: SlotReader, *, takes_names: bool) -> None:
        self._optimizer, self._fit, self._context, self._reader = fit.optimizer, fit, context, reader
        self._has_own_loader = live.has_own_loader(live.layers_of(fit.optimizer)[-1])
        self._own_keys = ("params",) if takes_names else ("params", "param_names")
        self._groups = [self._plan_group(number) for number in range(len(fit.groups))]
        self._slots: dict[Any, dict[Any, Planned]] = {}
        self._other_state: dict[Any, Planned] = {}
        for position in range(len(fit.parameters)):
            self._plan_slots(position)
        self._plan_other_state()
        self._given: dict[Any, dict[Any, Any]] = {}

    def _plan_group(self, number: int) -> dict[Any, Planned]:
        """A group's learning rate and the like."""
        fit, context = self._fit, self._context
        group = fit.own["param_groups"][number]
        planned = {key: slots.constant(value) for key, value in group.items()}
        if fit.groups[number] is None:
            context.note_missing(f"{fit.groups_name}/{number}")
            return planned
        name = f"{fit.groups_name}/{fit.groups[number]}"
        for key in self._left_behind(group, name) | fit.filled_on_load[number]:
            del planned[key]
        for key, node in fit.items(name).items():
            try:
                value = self._plan_setting(f"{name}/{key_name(key)}", node, group.get(key))
            except ValueError as error:
                context.note_mismatch(f"{name}/{key_name(key)}", str(error))
                continue
            if key not in self._own_keys:
                planned[key] = value
        return planned

    def _plan_setting(self, name: str, node: Node, old: Any) -> Planned:
        if type(node) is Branch:
            is_to_fill = node.kind == "object" and holds_an_object(old) and not isinstance(old, enum.Enum)
            if is_to_fill or self._reader.makes_objects(node):
                return self._reader.plan(name, node, old)
        is_tensor = type(node) is Array and node.kind == "torch"  # As a rate that an optimizer adapts becomes.
        return self._context.plan_build(name, node, None if is_tensor else old)

    def _left_behind(self, group: dict[Any, Any], name: str) -> set[Any]:
        """The keys that steps may have added since the file was saved, such as a group's own counter."""
        added = group.keys() - self._fit.items(name).keys() - {"params", "param_names"} - kinds.SCHEDULERS_SETTINGS
        added.difference_update(kinds.settings_of(self._optimizer))
        if not self._fit.own["state"]:  # It has not stepped, unless it counts and keeps nothing else.
            added = {key for key in added if type(group[key]) is int}
        return {key for key in added if not self._context.stored.is_excluded(f"{name}/{key_name(key)}")}

    def _plan_slots(self, position: int) -> None:
        fit, context = self._fit, self._context
        parameter, key, pair = fit.parameters[position], fit.keys[position], fit.pairs[position]
        if pair is None:
            context.note_missing(f"{fit.slots_name} of {parameter.name or position}")
            return
        name, old = fit.name_of_slots(pair), fit.own["state"].get(key)
        if (is_misfit := position in fit.other_shapes) or parameter.is_others:
            if is_misfit and (parameter.name is None or not context.stored.is_excluded(parameter.name)):
                context.note_mismatch(*fit.other_shapes[position])
            context.mark_used(name)
            if old:
                self._other_state[key] = slots.constant(old)
            return
        casts_slots = not self._has_own_loader and not _keeps_its_dtype(parameter, pair)
        owner = Owner(parameter.tensor, casts_slots, mark=parameter.mark)
        if name in context.stored.leaves and not isinstance(old, dict):  # Some keep a bare tensor for a parameter.
            self._other_state[key] = self._reader.plan(name, context.stored[name], old, owner)
        elif planned := self._reader.plan_items(name, old, owner):
            self._slots[key] = planned

    def _plan_other_state(self) -> None:
        """What `state` holds under keys that are no parameter's."""
        fit, stored = self._fit, self._context.stored
        if fit.slots_name in stored.leaves:  # It is empty.
            self._context.mark_used(fit.slots_name)
        own, of_parameters = fit.own["state"], {key_name(each.key) for each in fit.in_file}
        for key in own.keys() - set(fit.keys):
            if stored.is_excluded(f"{fit.slots_name}/{key_name(key)}"):
                self._other_state[key] = slots.constant(own[key])
        for key, node in fit.items(fit.slots_name).items():
            if key_name(key) not in of_parameters and key not in fit.keys:
                self._other_state[key] = self._reader.plan(f"{fit.slots_name}/{key_name(key)}", node, own.get(key))

    def make(self) -> dict[str, Any]:
        self._given = {key: slots.values_of(planned) for key, planned in self._slots.items()}
        state = {**{key: dict(given) for key, given in self._given.items()}, **slots.values_of(self._other_state)}
        state = {key: state[key] for key in (*self._keys_in_stored_order(), *state) if key in state}
        return {"state": state, "param_groups": [slots.values_of(group) for group in self._groups]}

    def _keys_in_stored_order(self) -> list[Any]:
        """An optimizer may add up over its state, and a sum rounds by its order."""
        fit = self._fit
        own = {key_name(pair.key): key for key, pair in zip(fit.keys, fit.pairs, strict=True) if pair}
        return [own.get(key_name(key), key) for key in fit.items(fit.slots_name)]

    def undo_casts(self) -> None:
        """Call this once the optimizer has loaded what `make` gave."""
        fit = self._fit
        states = live.states_of(self._optimizer)
        for parameter, key, pair in zip(fit.parameters, fit.keys, fit.pairs, strict=True):
            if pair is not None and key in self._given:
                floats_too = not self._has_own_loader or _keeps_its_dtype(parameter, pair)
                for state in states:
                    loaded = state.get(parameter.tensor)
                    casts.undone(loaded, self._given[key], parameter.tensor, floats_too=floats_too)


def _keeps_its_dtype(parameter: Parameter, pair: StoredParameter) -> bool:
    """If so, its slots keep theirs. If that is not known, they take the parameter's, as in PyTorch."""
    if parameter.shape is None:
        return True
    saved = pair.form or parameter.form
    return saved is not None and f"torch.{saved.dtype}" == str(parameter.tensor.dtype)
