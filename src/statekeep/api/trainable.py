"""`trainable`: the part of a model that training changes."""

import dataclasses
import functools
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from statekeep.adapters import table as adapters
from statekeep.adapters.base import Attrs, Items, LiveBranch, MatchContext
from statekeep.adapters.registered import PerRank
from statekeep.adapters.training import TrainingObject
from statekeep.adapters.views import View
from statekeep.api.fingerprinting import Base, fingerprints
from statekeep.objects import apply
from statekeep.objects.capture import capture
from statekeep.objects.match import match
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import prefix_of

if TYPE_CHECKING:
    from statekeep.adapters.torch.frozen import Weight
    from statekeep.adapters.torch.modules import ModelState

FROZEN = "__frozen__"
"""The entry that holds, as JSON text, the fingerprint of each weight that is left out."""


def trainable(model: Any) -> "Trainable":
    """Stand for a PyTorch model in a state, and leave its frozen weights out of every checkpoint.

    The checkpoint has the parameters that require gradients or have changed since this call, the buffers, and a
    fingerprint of the rest. Restoring it into a model with other frozen weights raises `MismatchError`, and changes
    nothing. Call this once the base's weights are loaded: it reads them, and a save does not read them again.

    Args:
        model: A `torch.nn.Module`, with or without wrappers such as DDP and `torch.compile`.

    Returns:
        An object with `state_dict` and `load_state_dict`, for `save`, `restore` or a `Run`'s state.

    Raises:
        TypeError: `model` is no PyTorch module.

    Example:
        ```python
        model.requires_grad_(False).head.requires_grad_(True)
        sk.save({"model": sk.trainable(model)}, "head.safetensors")
        sk.restore({"model": sk.trainable(model)}, "head.safetensors")
        ```
    """
    if not isinstance(model, getattr(sys.modules.get("torch.nn"), "Module", ())):
        raise TypeError(f"trainable takes a torch.nn.Module, not a {type(model).__name__}.")
    Base.of(model).note(_take_apart(model)[1])
    return Trainable(model)


def _take_apart(model: Any) -> tuple["ModelState", dict[str, "Weight"]]:
    from statekeep.adapters.torch import frozen, modules

    state = modules.ModelState(model)
    return state, frozen.weights_of(model, state)


def _branch_without(state: "ModelState", weights: Iterable["Weight"]) -> LiveBranch:
    left_out = {entry for weight in weights for entry in weight.entries}
    return state.branch(only=lambda name: name not in left_out)


class Trainable(View):
    """What `trainable` returns."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __repr__(self) -> str:
        return f"trainable({type(self._model).__name__})"

    def state_dict(self) -> dict[str, Any]:
        items = {
            name: item.value if isinstance(item, PerRank) else item for name, item in self.as_branch().items.items()
        }
        return {name: item.detach() if hasattr(item, "detach") else item for name, item in items.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        snapshot = dataclasses.replace(capture(dict(state_dict), NameFilter()), source="The state dict")
        matched = match(self, snapshot, NameFilter())
        apply.check(matched, strict=True)
        apply.read_arrays(matched)
        apply.update_objects(matched)

    def as_training_object(self) -> TrainingObject | None:
        return adapters.as_training_object(self._model)

    def as_branch(self) -> LiveBranch:
        state, weights = _take_apart(self._model)
        unchanged = Base.of(self._model).unchanged(weights)
        live = _branch_without(state, (weights[name] for name in unchanged))
        return dataclasses.replace(
            live,
            items={**live.items, FROZEN: msgspec.json.encode(unchanged).decode()},
            has_fixed_keys=False,  # A layer that is unfrozen adds entries, and the program need not make them.
            for_restore=functools.partial(self._for_restore, state, weights, unchanged),
        )

    def _for_restore(
        self,
        state: "ModelState",
        weights: Mapping[str, "Weight"],
        unchanged: Mapping[str, str],
        context: MatchContext,
        name: str | None,
    ) -> LiveBranch:
        """The file decides which weights are read, since a layer may have been unfrozen or frozen since."""
        prefix, stored, base = prefix_of(name), context.stored, Base.of(self._model)
        absent = {key: weight for key, weight in weights.items() if prefix + key not in stored}
        expected = _fingerprints_in(stored.leaves.get(prefix + FROZEN), list(absent), weights)
        # Every byte is read again here, where a wrong answer would cost most.
        found = fingerprints({key: absent[key] for key in expected or () if key in absent and absent[key].has_values})
        others = [key for key, fingerprint in (expected or {}).items() if found.get(key) != fingerprint]

        left_out = {key for key in absent if key in (unchanged if expected is None else expected)}
        live = _branch_without(state, (weights[key] for key in left_out))
        live = live.for_restore(context, name) if live.for_restore else live
        items = dict(live.items)
        if others:
            reason = f"another base model: {len(others)} of {len(expected or ())} frozen weights differ ({others[0]})"
            context.note_mismatch(prefix + FROZEN, reason)
        elif expected is not None or left_out:
            items[FROZEN] = ""

        def load(new: Items, attrs: Attrs) -> None:
            assert live.load is not None
            live.load({key: item for key, item in new.items() if key != FROZEN}, attrs)
            read = [key for key in weights if key not in absent and (expected is not None or not base.has_seen(key))]
            base.note_restored({key: absent[key] for key in found if key not in others}, found, read)

        return dataclasses.replace(live, items=items, load=load)


def _fingerprints_in(entry: object, absent: list[str], known: Collection[str]) -> dict[str, str] | None:
    """None if the entry has none. `rename` does not reach these names, so unknown ones are paired by their order."""
    try:
        found = msgspec.json.decode(entry, type=dict[str, str]) if isinstance(entry, str) else None
    except msgspec.DecodeError:
        return None
    if found and len(found) == len(absent) and any(key not in known for key in found):
        return dict(zip(absent, found.values(), strict=True))
    return found
