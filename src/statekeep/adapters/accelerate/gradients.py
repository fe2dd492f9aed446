"""Pending gradients under Accelerate, whose count of an accumulation's items belongs with them.

That count lives in the `Accelerator`. So a step holds it even if the program leaves the `Accelerator` out of the state.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer

from statekeep.adapters.accelerate import private
from statekeep.adapters.accelerate.accelerator import among
from statekeep.adapters.accelerate.delivery import DRIVEN
from statekeep.adapters.accelerate.finding import all_accelerators
from statekeep.adapters.accelerate.loaders import all_samplers
from statekeep.adapters.accelerate.progress import Progress
from statekeep.adapters.torch.gradients import TorchGradients
from statekeep.errors import warn

_KEY = "accelerator"


class AcceleratedGradients(TorchGradients):
    def __init__(self, find_objects: Callable[[], Sequence[Any]]) -> None:
        self._find_state_objects = find_objects
        self._all_accelerators = weakref.WeakSet(all_accelerators())
        self._left_out: list[Any] = []
        """Those that have prepared something in the state, and are not in it themselves."""
        self._in_state: Sequence[Any] = []
        self._warned_of: set[str] = set()
        super().__init__(self._find_objects_and_members)

    def _find_objects_and_members(self) -> list[Any]:
        self._in_state = objects = self._find_state_objects()
        included = [each for each in objects if isinstance(each, Accelerator)]
        if not included and not self._all_accelerators:
            return [*objects]
        is_in_state = among(objects)
        others = () if included else self._all_accelerators
        self._left_out = [each for each in others if any(map(is_in_state, _members(each)))]
        if len(self._left_out) > 1:  # An earlier one that has prepared the same model has another optimizer.
            with_optimizer = [each for each in self._left_out if any(map(is_in_state, _members(each, "optimizers")))]
            self._left_out = with_optimizer or self._left_out
        members = (member for accelerator in included for member in _members(accelerator))
        scalers = (accelerator.scaler for accelerator in (*included, *self._left_out) if accelerator.scaler)
        return [*objects, *(member for member in members if not is_in_state(member)), *scalers]

    def state(self) -> list[dict[str, Any]]:
        self._warn_of_what_no_step_holds()
        progress = [{_KEY: Progress(self._left_out[0]).state_dict()}] if len(self._left_out) == 1 else []
        return [*super().state(), *progress]

    def load(self, states: list[dict[str, Any]], *, with_values: bool) -> None:
        super().load([state for state in states if _KEY not in state], with_values=with_values)
        if states and _KEY in states[-1]:
            for accelerator in self._left_out:
                Progress(accelerator).load_state_dict(states[-1][_KEY])

    def _warn_of_what_no_step_holds(self) -> None:
        if len(self._left_out) > 1:
            self._warn_once(
                "Several Accelerators have prepared what the state holds, so the run cannot tell whose accumulation "
                "and scaler to save. Put those that train in the state."
            )
        is_known = self._left_out or any(isinstance(each, Accelerator) for each in self._in_state)
        if not is_known and any(map(_needs_its_accelerator, self._in_state)):
            self._warn_once(
                "The run cannot find the Accelerator that prepared this optimizer, so it saves neither the place in "
                "the accumulation nor the scaler. Put the Accelerator in the state."
            )
        registered = [each for accelerator in self._left_out for each in _members(accelerator, "registered")]
        if registered and not all(map(among(self._in_state), registered)):
            self._warn_once(
                "An object that was given to register_for_checkpointing is not saved, since neither it nor the "
                "Accelerator is in the state. Put the Accelerator there."
            )
        if any(
            _loses_its_place(loader) for loader in private.active_loaders() if id(loader) in map(id, self._in_state)
        ):
            self._warn_once(
                "A prepared loader in the state is in mid-epoch, and cannot go on from there by itself. Iterate over "
                "run.batches(loader), or over statekeep.resumable(loader) and put that in the state."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned_of:
            self._warned_of.add(message)
            warn(message)


def _members(accelerator: Any, kind: str | None = None) -> list[Any]:
    members = private.members(accelerator)
    return members[kind] if kind else [member for of_a_kind in members.values() for member in of_a_kind]


def _needs_its_accelerator(value: Any) -> bool:
    return isinstance(value, AcceleratedOptimizer) and (value.gradient_state.num_steps > 1 or value.scaler is not None)


def _loses_its_place(loader: Any) -> bool:
    """The state of a stateful one has its position, but not the order that a sampler has drawn."""
    shuffles = any(hasattr(sampler, "generator") for sampler in all_samplers(loader))
    return loader not in DRIVEN and (shuffles or not loader.use_stateful_dataloader)
