"""Restore an optimizer, new or used, through its own `load_state_dict`, once the file is known to fit."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from statekeep.adapters import shard
from statekeep.adapters.base import WRAPPED_KEY, MatchContext
from statekeep.adapters.shard import Shard
from statekeep.adapters.torch.fsdp1 import finding
from statekeep.adapters.torch.optimizer import flattened, hooks, kinds, live, parts, record, tensor_settings
from statekeep.adapters.torch.optimizer.classes import Classes
from statekeep.adapters.torch.optimizer.fit import Fit, Parameter
from statekeep.adapters.torch.optimizer.layout import Layout
from statekeep.adapters.torch.optimizer.pairing import Misfit
from statekeep.adapters.torch.optimizer.parts import Part, Path
from statekeep.adapters.torch.optimizer.record import Form, Record
from statekeep.adapters.torch.optimizer.slots import Planned, SlotReader
from statekeep.adapters.torch.optimizer.standard import StandardPart
from statekeep.errors import printable
from statekeep.snapshot import dtypes, instances
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.outline import optimizer_groups
from statekeep.snapshot.tree import Branch, branches, key_name, leaves, prefix_of


class OptimizerMatch:
    """`own` is the optimizer's state dict now. The parts of it that have PyTorch's layout are checked as such."""

    def __init__(
        self, optimizer: Any, own: dict[Any, Any], context: MatchContext, name: str | None, *, is_wrapped: bool
    ) -> None:
        self._optimizer, self._context, self._stored, self._name = optimizer, context, context.stored, name
        self._branch = self._stored.branches.get(name)
        # A state that is a list is under a key in our files, and bare in PyTorch's.
        is_bare = is_wrapped and self._branch is not None and WRAPPED_KEY not in self._branch.items
        self._own = own[WRAPPED_KEY] if is_bare else own
        self._is_wrapped = is_wrapped and not is_bare
        self._record = Record(self._branch.attrs if self._branch else {}, name)
        self._classes = Classes(optimizer)
        self._reader = SlotReader(context, self._record, self._classes)
        self._tensors = live.parameters_of(optimizer)
        self._own_parts = parts.find(optimizer, self._own)
        self._is_regrouped = False
        self._parts: dict[Path, StandardPart] = {}
        self._state: Planned | None = None
        """It stays None if the optimizer does not fit."""

    def match(self) -> None:
        context, name = self._context, self._name
        if (absent := self._name_if_left_out()) is not None:
            context.note_missing(absent)
            return
        sizes = [len(group["params"]) for group in self._optimizer.param_groups]
        if self._branch and () in self._own_parts and (items := flattened.nested(self._branch, sizes)):
            context.rearrange(name, items)
        if self._branch is not None and context.may_reshape(name):
            self._take_stored_groups(self._branch)
        try:
            fits = self._fits()
        except Misfit as misfit:
            if not self._match_through_hooks():
                self._note(misfit)
            return
        if any(fit.other_shapes for fit in fits.values()) and self._match_through_hooks():
            return
        for path, fit in fits.items():
            takes_names = self._is_regrouped or (live.has_load_hooks(fit.optimizer) and fit.is_in_order)
            self._parts[path] = StandardPart(fit, context, self._reader, takes_names=takes_names)
        layout = Layout(self._optimizer, self._parts, context, self._reader, may_grow=self._has_the_same_parameters())
        self._state = layout.plan(self._own, name)
        if any(fit.may_be_out_of_order for fit in fits.values()):
            context.note_warning(
                f"has {printable(name or 'its state')} by its parameters' names, which the target does not have, so "
                "they were taken in their order. To have them follow the names, restore the model in the same call."
            )
        if self._record.class_name not in (None, own_class := kinds.class_of(self._optimizer)):
            context.note_warning(
                f"holds {printable(name or 'its state')} for {printable(self._record.class_name)}, and the target's "
                f"optimizer is {own_class}. It fits and was restored, with the file's hyperparameters."
            )

    def _name_if_left_out(self) -> str | None:
        if self._name is not None:
            return self._name if self._branch is None and self._stored.is_excluded(self._name) else None
        first = key_name(next(iter(live.items_of(self._own)), ""))
        return first if not self._stored.leaves and self._stored.is_excluded(first) else None

    def _note(self, misfit: Misfit) -> None:
        if misfit.reason is None:
            self._context.note_missing(misfit.name)
        else:
            self._context.note_mismatch(misfit.name, misfit.reason)
            self._context.mark_used(self._name)

    def _take_stored_groups(self, branch: Branch) -> None:
        """Plan to give the optimizer the file's groups, if the target has all their parameters."""
        names = optimizer_groups(branch) or []
        parameters = [shard.unmarked(self._context.array_named(name)) for group in names for name in group]
        if () in self._own_parts and parameters and all(parameter is not None for parameter in parameters):
            positions, old = itertools.count(), self._own_parts[()].state
            own_keys = (key for group in old["param_groups"] for key in group["params"])
            by_id = {id(each): old["state"].get(key) for each, key in zip(self._tensors, own_keys, strict=True)}
            settings = {key: old["param_groups"][0][key] for key in kinds.settings_of(self._optimizer)}
            state = {
                "state": {at: by_id[id(each)] for at, each in enumerate(parameters) if by_id.get(id(each))},
                "param_groups": [{**settings, "params": [next(positions) for _ in group]} for group in names],
            }
            self._own_parts[()], self._tensors, self._is_regrouped = Part(self._optimizer, state), parameters, True

    def _new_groups(self) -> list[list[torch.Tensor]]:
        return [[self._tensors[at] for at in group["params"]] for group in self._own_parts[()].state["param_groups"]]

    def _fits(self) -> dict[Path, Fit]:
        fits = {path: self._fit(part, path) for path, part in self._own_parts.items()}
        if self._branch is None:
            raise Misfit(self._name or "", None)
        for fit in fits.values():
            fit.check_objects(self._classes, self._record.objects)
        if self._is_reordered(fits) and (shared := next(self._shared_arrays(fits), None)):
            raise Misfit(shared, "goes by the parameters' positions, which are others in the file than in the target")
        for key in live.items_of(self._own):
            name = prefix_of(self._name) + key_name(key)
            is_standard = () in fits and key in parts.KEYS
            if not is_standard and name not in self._stored and not self._stored.is_excluded(name):
                raise Misfit(name, "missing from the file, which is of another optimizer")
        return fits

    def _fit(self, part: Part, path: Path) -> Fit:
        name = prefix_of(self._name) + "/".join(map(key_name, path)) if path else self._name
        if part.optimizer is not self._optimizer:  # The record is of the whole.
            parameters = list(map(self._parameter, live.parameters_of(part.optimizer)))
            return Fit(part.optimizer, part.state, parameters, self._stored, name, Record({}))
        in_part = self._context.keeps_what_fits
        return Fit(self._optimizer, part.state, self._parameters, self._stored, name, self._record, in_part=in_part)

    @functools.cached_property
    def _parameters(self) -> list[Parameter]:
        return list(map(self._parameter, self._tensors))

    def _parameter(self, tensor: torch.Tensor) -> Parameter:
        name = self._context.name_of(tensor)
        mark = self._mark_of(tensor, name)
        if _is_a_part(mark) and self._is_stored_as_it_is:
            return Parameter(tensor, None, live.shape_of(tensor))
        parameter = self._whole_parameter(tensor, name, mark.shape if mark else live.shape_of(tensor))
        return parameter._replace(mark=mark, is_others=self._is_others(tensor, mark))

    def _mark_of(self, tensor: torch.Tensor, name: str | None) -> Shard[Any] | None:
        found = self._context.array_named(name)
        return found if isinstance(found, Shard) else self._own_marks.get(id(tensor))

    @functools.cached_property
    def _own_marks(self) -> dict[int, Shard[Any]]:
        return {id(mark.value): mark for mark in finding.marks_of(self._tensors) if mark}

    def _is_others(self, tensor: torch.Tensor, mark: Shard[Any] | None) -> bool:
        return mark is not None and shard.is_all_elsewhere(mark)

    @functools.cached_property
    def _is_stored_as_it_is(self) -> bool:
        are_parts = [_is_a_part(self._mark_of(each, self._context.name_of(each))) for each in self._tensors]
        return record.is_of_local_parts(self._branch, self._tensors, are_parts)

    def _whole_parameter(self, tensor: torch.Tensor, name: str | None, shape: tuple[int, ...] | None) -> Parameter:
        context = self._context
        saved = self._stored.leaves.get(name) if name else None
        if name is not None and context.may_reshape(name):
            return Parameter(tensor, name, None)
        if name is None or type(saved) is not Array:
            return Parameter(tensor, name, shape)
        # A lazy module, or one with a load hook, takes the file's shape.
        shape = saved.shape if context.is_restored(name) else shape
        return Parameter(tensor, name, shape, Form(dtypes.name_of(saved.dtype), saved.shape))

    def _is_reordered(self, fits: dict[Path, Fit]) -> bool:
        if whole := [fit for fit in fits.values() if fit.optimizer is self._optimizer]:
            return not all(fit.is_in_order for fit in whole)
        own, stored = [each.name for each in self._parameters], self._record.names(len(self._tensors))
        return own != stored and set(own) == set(stored)

    def _shared_arrays(self, fits: dict[Path, Fit]) -> Iterator[str]:
        """The stored arrays that cannot follow a parameter's name."""
        whole = (fit for fit in fits.values() if fit.optimizer is self._optimizer)
        of_parameters = {fit.name_of_slots(each) for fit in whole for each in fit.in_file}
        for key, node in leaves(self._branch).items():
            name = prefix_of(self._name) + key
            is_slot = any(name[:at] in of_parameters for at, char in enumerate(name + "/") if char == "/")
            if type(node) is Array and node.nbytes > node.dtype.itemsize and not is_slot:
                yield name

    def _match_through_hooks(self) -> bool:
        if self._branch is None or () not in self._own_parts or not live.has_load_hooks(self._optimizer):
            return False
        if any(instances.class_of(branch) for _, branch in branches(self._branch.items.get("state"))):
            return False  # The hooks would be handed dicts in the objects' places.
        if fits := hooks.make_it_fit(self._optimizer, self._parameters, self._context.read_now(self._branch)):
            self._state = self._context.plan_build(self._name, self._branch, None)
        return fits

    def _has_the_same_parameters(self) -> bool:
        """If so, an array of another shape than the optimizer's is one that grows."""
        pairs = zip(self._record.forms(len(self._tensors)), self._parameters, strict=True)
        return all((form := recorded or own.form) and form.shape == own.shape for recorded, own in pairs)

    def apply(self) -> Any:
        if self._state is None:
            return self._optimizer
        earlier_groups = [dict(group) for group in self._optimizer.param_groups]
        if self._is_regrouped:
            self._optimizer.param_groups.clear()
            for parameters in self._new_groups():
                self._optimizer.add_param_group({"params": parameters})
        state = self._state()
        self._optimizer.load_state_dict(state[WRAPPED_KEY] if self._is_wrapped else state)
        for part in self._parts.values():
            part.undo_casts()
        groups, name_of = self._optimizer.param_groups, self._context.name_of
        tensor_settings.put_back(earlier_groups, groups, lambda tensor: name_of(tensor) is not None)
        return self._optimizer


def _is_a_part(mark: Shard[Any] | None) -> bool:
    return mark is not None and mark.shape != mark.value.shape
