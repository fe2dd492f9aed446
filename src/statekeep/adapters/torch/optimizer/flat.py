"""An optimizer of FSDP1's flat parameters, seen as one of the parameters that were joined."""

from typing import Any

import torch

from statekeep.adapters.shard import Shard, is_all_elsewhere
from statekeep.adapters.torch.fsdp1 import finding, private, ranges
from statekeep.adapters.torch.fsdp1.private import Range
from statekeep.adapters.torch.optimizer import live, record
from statekeep.adapters.torch.optimizer.spread import Spread
from statekeep.errors import warn
from statekeep.snapshot.tree import Branch
from statekeep.snapshot.values import SCALARS


def of(optimizer: torch.optim.Optimizer) -> Spread | None:
    """None if it has no flat parameter, or a state that cannot be cut where the parameters were joined."""
    flats = list(filter(private.is_flat, live.parameters_of(optimizer))) if private.is_in_use() else []
    if not flats or live.has_own_loader(optimizer) or live.members_of(optimizer):
        return None
    if type(optimizer).state_dict is not torch.optim.Optimizer.state_dict or not all(map(private.is_in_c_order, flats)):
        return None
    slots = ((slot, flat) for flat in flats for slot in optimizer.state.get(flat, {}).values())
    return _Flat(optimizer, flats) if all(_is_number(slot) or _is_along(slot, flat) for slot, flat in slots) else None


def _is_number(slot: Any) -> bool:
    return type(slot) in SCALARS or (torch.is_tensor(slot) and not slot.shape)


def _is_along(slot: Any, flat: torch.Tensor) -> bool:
    return type(slot) is torch.Tensor and slot.shape == private.local_shard(flat).shape


class _Flat(Spread):
    def __init__(self, optimizer: torch.optim.Optimizer, flats: list[torch.Tensor]) -> None:
        found = {flat: ranges.shards_of(flat) for flat in flats}
        self._marks = {shard.value: shard for pairs in found.values() for _, shard in pairs}
        self._held = {
            flat: {shard.value: held.in_shard for held, shard in pairs if not is_all_elsewhere(shard)}
            for flat, pairs in found.items()
        }
        """For each flat parameter, where this rank's parts lie in its shard."""
        groups, places = [], _places(finding.models_of(flats), found)
        for group in optimizer.param_groups:
            parts = ([shard.value for _, shard in found[each]] if each in found else [each] for each in group["params"])
            parameters = [part for each in parts for part in each]
            if all(each in places for each in parameters):
                parameters.sort(key=places.__getitem__)
            groups.append({**group, "params": parameters})
            groups[-1].pop("param_names", None)
        state = {key: slots for key, slots in optimizer.state.items() if key not in found}
        for flat, held in self._held.items():
            if slots := optimizer.state.get(flat):
                state |= {part: {key: _cut(slot, at) for key, slot in slots.items()} for part, at in held.items()}
        super().__init__(optimizer, groups, state)

    @property
    def is_whole(self) -> bool:
        return all(map(private.is_whole, self._held))

    def mark_of(self, parameter: torch.Tensor) -> Shard[Any] | None:
        return self._marks.get(parameter)

    def is_stored_as_it_is(self, stored: Branch | None) -> bool:
        parameters = live.parameters_of(self._stepping)
        return record.is_of_local_parts(stored, parameters, [each in self._held for each in parameters])

    def give_back(self) -> None:
        super().give_back()
        self._give_settings(self._stepping.param_groups)
        loaded, state = self.plain.state, self._stepping.state
        new = {key: slots for key, slots in loaded.items() if key not in self._marks}
        for flat, held in self._held.items():
            parts = [(at, loaded.get(part, {})) for part, at in held.items()]
            old = state.get(flat, {})
            keys = dict.fromkeys(key for _, slots in parts for key in slots)
            if joined := {key: _joined(flat, key, parts, old.get(key)) for key in keys} if parts else old:
                new[flat] = joined
        state.clear()
        state.update(new)


def _places(
    models: list[torch.nn.Module], found: dict[torch.Tensor, list[tuple[Range, Shard[Any]]]]
) -> dict[torch.Tensor, int]:
    """The order of the unwrapped models' parameters, by which slots are paired where there are no names."""
    modules = {module: at for at, module in enumerate(each for model in models for each in model.modules())}
    own = {each: at for module, at in modules.items() for each in module.parameters(recurse=False)}
    joined = ((shard.value, held.places[0][0]) for pairs in found.values() for held, shard in pairs)
    return own | {parameter: modules[module] for parameter, module in joined if module in modules}


def _cut(slot: Any, at: slice) -> Any:
    """Each parameter gets a counter of its own, or they would be saved as tied, and counted up once for each."""
    if not torch.is_tensor(slot):
        return slot
    return slot[at] if slot.shape else slot.clone()


def _joined(flat: torch.Tensor, key: str, parts: list[tuple[slice, dict[str, Any]]], old: Any) -> Any:
    found = [slots[key] for _, slots in parts if key in slots]
    is_number = _is_number(first := found[0])
    if len(found) < len(parts) or (is_number and any(each != first for each in found)):
        warn(
            f"FSDP keeps one {key} for parameters that differ in it in the checkpoint, so some of them resume "
            "inexactly. Wrap the model with use_orig_params=True to keep them apart."
        )
    if is_number:
        return first
    fits = _is_along(old, flat) and old.dtype == first.dtype
    joined = old if fits else torch.zeros_like(private.local_shard(flat), dtype=first.dtype)
    for at, slots in parts:
        joined[at] = slots.get(key, 0)
    return joined
