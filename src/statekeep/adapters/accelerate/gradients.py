"""Pending gradients under Accelerate, whose count of an accumulation's items belongs with them.

That count lives in the `Accelerator`. So a step holds it even if the program leaves the `Accelerator` out of the state.
"""

import gc
from collections.abc import Callable, Sequence
from typing import Any

from accelerate import Accelerator

from statekeep.adapters.accelerate import private
from statekeep.adapters.accelerate.accelerator import among
from statekeep.adapters.accelerate.delivery import DRIVEN
from statekeep.adapters.accelerate.loaders import all_samplers
from statekeep.adapters.accelerate.progress import Progress
from statekeep.adapters.torch.gradients import TorchGradients
from statekeep.errors import warn

_KEY = "accelerators"


class AcceleratedGradients(TorchGradients):
    def __init__(self, find_objects: Callable[[], Sequence[Any]]) -> None:
        self._find_state_objects = find_objects
        self._all_accelerators = _all_accelerators()
        self._left_out: list[Any] = []
        """Those that have prepared something in the state, and are not in it themselves."""
        self._in_state: Sequence[Any] = []
        self._warned_of: set[str] = set()
        super().__init__(self._find_objects_and_members)

    def _find_objects_and_members(self) -> list[Any]:
        self._in_state = objects = self._find_state_objects()
        included = [each for each in objects if isinstance(each, Accelerator)]
        is_in_state = among(objects)
        self._left_out = [
            accelerator
            for accelerator in self._all_accelerators
            if accelerator not in included and any(map(is_in_state, _members(accelerator)))
        ]
        members = (member for accelerator in included for member in _members(accelerator))
        scalers = (accelerator.scaler for accelerator in (*included, *self._left_out) if accelerator.scaler)
        return [*objects, *(member for member in members if not is_in_state(member)), *scalers]

    def state(self) -> list[dict[str, Any]]:
        self._warn_of_what_no_step_holds()
        progress = [Progress(accelerator).state_dict() for accelerator in self._left_out]
        return [*super().state(), *([{_KEY: progress}] if progress else [])]

    def load(self, states: list[dict[str, Any]], *, with_values: bool) -> None:
        super().load([state for state in states if _KEY not in state], with_values=with_values)
        stored: list[dict[str, Any]] = next((state[_KEY] for state in states if _KEY in state), [])
        for accelerator, progress in zip(self._left_out, stored, strict=False):
            Progress(accelerator).load_state_dict(progress)

    def _warn_of_what_no_step_holds(self) -> None:
        registered = [each for accelerator in self._left_out for each in private.members(accelerator)["registered"]]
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


def _all_accelerators() -> list[Any]:
    """Nothing that an `Accelerator` prepares refers to it, and Accelerate keeps no list."""
    if not private.has_made_an_accelerator():
        return []
    return [each for each in gc.get_objects() if issubclass(type(each), Accelerator) and private.is_set_up(each)]


def _members(accelerator: Any) -> list[Any]:
    return [member for members in private.members(accelerator).values() for member in members]


def _loses_its_place(loader: Any) -> bool:
    """The state of a stateful one has its position, but not the order that a sampler has drawn."""
    shuffles = any(hasattr(sampler, "generator") for sampler in all_samplers(loader))
    return loader not in DRIVEN and (shuffles or not loader.use_stateful_dataloader)
