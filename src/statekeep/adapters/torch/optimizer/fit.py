"""Whether a stored state dict of PyTorch's layout fits an optimizer. Nothing is noted or planned here."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from statekeep.adapters.shard import Shard
from statekeep.adapters.torch.optimizer import kinds, live, pairing
from statekeep.adapters.torch.optimizer.classes import Classes
from statekeep.adapters.torch.optimizer.objects import holds_an_object
from statekeep.adapters.torch.optimizer.pairing import Misfit, StoredParameter
from statekeep.adapters.torch.optimizer.record import Form, Record
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.index import NameIndex
from statekeep.snapshot.tree import Branch, Node, key_name, prefix_of

_ONLY_ITS_STATE = "the file has only its state; register its class before saving and restoring"


class Parameter(NamedTuple):
    tensor: torch.Tensor
    name: str | None
    shape: tuple[int, ...] | None
    """The one that it will have after the restore. None if any is right."""
    form: Form | None = None
    """That of the file's array of this name."""
    mark: Shard[Any] | None = None
    """If the tensor is a part of a larger one, which `shape` is that of."""
    is_others: bool = False
    """Whether only other ranks keep slots for it."""


class Fit:
    """Making one raises `Misfit`, unless at most the slots of some parameters have other shapes.

    `own` is the optimizer's state dict now. With `in_part`, it may have other parameters than the file.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        own: dict[str, Any],
        parameters: Sequence[Parameter],
        stored: NameIndex,
        name: str | None,
        record: Record,
        *,
        in_part: bool = False,
    ) -> None:
        self.optimizer, self._stored, self._record = optimizer, stored, record
        self.own, self.parameters = own, parameters
        self.groups_name, self.slots_name = f"{prefix_of(name)}param_groups", f"{prefix_of(name)}state"
        self.keys = [key for group in own["param_groups"] for key in group["params"]]
        """What each parameter's slots are under in the optimizer's own state dict."""
        keys = pairing.stored_keys(stored, self.groups_name, own["param_groups"])
        names = [parameter.name for parameter in parameters]
        self.in_file = pairing.named_by_their_keys(stored, pairing.stored_parameters(keys, record), names)
        self.pairs, self.groups = self._pair(len(keys), in_part=in_part)
        self.filled_on_load = [
            set() if number is None else self._check_settings(group, f"{self.groups_name}/{number}")
            for group, number in zip(own["param_groups"], self.groups, strict=True)
        ]
        """For each group, the settings that the file is too old to have."""
        self.other_shapes = self._check_slots()
        """By a parameter's position, the name of its slot that does not fit, and why."""

    def _pair(
        self, stored_groups: int, *, in_part: bool
    ) -> tuple[Sequence[StoredParameter | None], Sequence[int | None]]:
        groups, names = self.own["param_groups"], [parameter.name for parameter in self.parameters]
        if in_part and any(each.name for each in self.in_file):
            shared = pairing.find_by_name(self._stored, self.in_file, names)
            return shared, pairing.first_shared_groups(groups, shared)
        pairs = pairing.pair_parameters(self._stored, self.groups_name, self.in_file, names, len(groups))
        return pairs, pairing.pair_groups(self.groups_name, groups, pairs, stored_groups)

    @property
    def is_in_order(self) -> bool:
        return list(self.pairs) == self.in_file

    @property
    def may_be_out_of_order(self) -> bool:
        """Whether the file has names that could not be followed, for parameters that their shapes do not tell apart."""
        has_alike = len({parameter.shape for parameter in self.parameters}) < len(self.parameters)
        return has_alike and all(type(each.key) is str and not each.name for each in self.in_file)

    def name_of_slots(self, pair: StoredParameter) -> str:
        return f"{self.slots_name}/{key_name(pair.key)}"

    def items(self, name: str) -> dict[Any, Node]:
        return self._stored.branches.get(name, Branch("dict", {})).items

    def _check_settings(self, group: dict[str, Any], name: str) -> set[str]:
        in_file, record = self.items(name), self._record
        is_other_class = record.class_name not in (None, kinds.class_of(self.optimizer))
        absent = self._absent(name, (key for key in kinds.settings_of(self.optimizer) if key in group))
        rest = {key: value for key, value in group.items() if key not in absent}
        filled = absent & live.settings_filled_on_load(self.optimizer, rest) if absent else set()
        lacking = (absent if is_other_class else absent - filled) - kinds.SWITCHES
        # Any other key may be one that a scheduler, a step or the program added.
        theirs = kinds.pytorchs_settings_among(in_file) if record.class_name is None else record.settings
        foreign = theirs.intersection(in_file) - group.keys() - kinds.SWITCHES
        if lacking or (foreign and (is_other_class or record.class_name is None)):
            raise Misfit(self.groups_name, self._contrast("settings", foreign, lacking))
        return filled

    def _check_slots(self) -> dict[int, tuple[str, str]]:
        required, other_shapes = kinds.required_slots(self.optimizer), {}
        for position, (parameter, key, pair) in enumerate(zip(self.parameters, self.keys, self.pairs, strict=True)):
            if pair is None or not (in_file := self.items(name := self.name_of_slots(pair))):
                continue
            own = slots if isinstance(slots := self.own["state"].get(key), dict) else {}
            # Slots come and go with the settings, so those of a used optimizer tell only if each side lacks some.
            foreign = in_file.keys() - own.keys() - (required or set())
            needed = required if required is not None and self._is_whole_state else own if foreign else ()
            if lacking := self._absent(name, needed):
                raise Misfit(self.slots_name, self._contrast("slots", foreign, lacking))
            if found := _other_shape(name, in_file, own, parameter, pair, is_pytorchs=required is not None):
                other_shapes[position] = found
        return other_shapes

    def check_objects(self, classes: Classes, stateful: Iterable[str]) -> None:
        """One that can be neither made nor filled would come back as a dict, and the next step would fail.

        `stateful` has the names, within a parameter's slots, of those that had a state of their own.
        """
        for key, pair in zip(self.keys, self.pairs, strict=True):
            if pair is None:
                continue
            name, own = self.name_of_slots(pair), live.items_of(self.own["state"].get(key))
            with_a_state = {inner.partition("/")[0] for inner in stateful if self._is_a_state(f"{name}/{inner}")}
            for slot, node in self.items(name).items():
                reason = _ONLY_ITS_STATE if key_name(slot) in with_a_state else classes.obstacle(node)
                if reason and not holds_an_object(own.get(slot)):
                    raise Misfit(f"{name}/{key_name(slot)}", f"an object that a restore cannot make: {reason}")

    def _is_a_state(self, name: str) -> bool:
        return name in self._stored.branches and self._stored.branches[name].kind != "object"

    @property
    def _is_whole_state(self) -> bool:
        """A wrapper such as SAM may report slots of its own in place of those of the optimizer that it wraps."""
        return len(live.states_of(self.optimizer)) == 1

    def _absent(self, name: str, keys: Iterable[Any]) -> set[Any]:
        in_file = self.items(name)
        return {key for key in keys if key not in in_file and not self._stored.is_excluded(f"{name}/{key_name(key)}")}

    def _contrast(self, what: str, foreign: set[Any], lacking: set[Any]) -> str:
        sides = [
            (foreign, f"the file's {self._record.class_name or 'optimizer'}"),
            (lacking, f"the target's {kinds.class_of(self.optimizer)}"),
        ]
        only = (f"only {side} has {', '.join(sorted(map(key_name, keys)))}" for keys, side in sides if keys)
        return f"other {what}: {'; '.join(only)}"


def _other_shape(
    name: str,
    in_file: dict[Any, Node],
    own: dict[Any, Any],
    parameter: Parameter,
    pair: StoredParameter,
    *,
    is_pytorchs: bool,
) -> tuple[str, str] | None:
    """An optimizer that is not PyTorch's may give a slot any shape, so there the parameter's own is compared."""
    if (wanted := parameter.shape) is None:
        return None
    saved = pair.form or parameter.form
    for key, node in in_file.items():
        has_its_shape = saved is None and torch.is_tensor(own.get(key)) and tuple(own[key].shape) == wanted
        must_fit = has_its_shape or (is_pytorchs and key in kinds.PARAMETER_SHAPED)
        if must_fit and type(node) is Array and node.shape not in ((), wanted) and (wanted or node.shape != (1,)):
            return f"{name}/{key_name(key)}", f"shape {node.shape} in the file, {wanted} in the target"
    if saved is not None and saved.shape != wanted:
        return name, f"of a parameter with shape {saved.shape} in the file, {wanted} in the target"
    return None
