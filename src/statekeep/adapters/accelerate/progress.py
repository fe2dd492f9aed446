"""What changes in an `Accelerator` and in its loaders during training, and is in no `state_dict`."""

import weakref
from typing import Any

import torch
from accelerate.data_loader import DataLoaderAdapter

from statekeep.adapters.accelerate import private
from statekeep.adapters.accelerate.loaders import all_samplers, seedable_samplers
from statekeep.adapters.protocols import PerRankStateful
from statekeep.adapters.torch.batches import has_generator

_COUNT_AT_FIRST_LOAD: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
"""How many loaders an `Accelerator` had prepared by then."""
_RESTORED: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""The stateful loaders that have been given a state of their own."""


class OwnState:
    """A stateful loader's. Its next pass would draw a seed for the iterator that the saved one already had."""

    def __init__(self, prepared: Any) -> None:
        self._loader = prepared

    def state_dict(self) -> Any:
        return self._loader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loader.load_state_dict(state)
        with torch.random.fork_rng(devices=[]):
            private.open_loaded_state(self._loader, state)
        _RESTORED.add(self._loader)


class LoaderProgress(PerRankStateful):
    """What the order of a prepared loader's next pass follows from. A `Resumable` keeps the place within one."""

    def __init__(self, prepared: Any) -> None:
        self._loader = prepared

    def state_dict(self) -> dict[str, Any]:
        return {
            "iteration": getattr(self._loader, "iteration", 0),
            "is_unused": private.has_unused_iterator(self._loader),
            "seeds": [sampler.initial_seed for sampler in seedable_samplers(self._loader)],
            "generators": [generator.get_state() for generator in self._generators()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loader.iteration = state["iteration"]
        if private.has_unused_iterator(self._loader) and not state["is_unused"] and self._loader not in _RESTORED:
            private.mark_iterator_as_used(self._loader)
        for sampler, seed in zip(seedable_samplers(self._loader), state["seeds"], strict=False):
            sampler.initial_seed = seed
        for generator, stored in zip(self._generators(), state["generators"], strict=False):
            generator.set_state(stored)

    def _generators(self) -> list[torch.Generator]:
        """On several ranks, Accelerate gives a sampler one. A seedable sampler's starts anew with each pass."""
        seedable = seedable_samplers(self._loader)
        owners = [self._loader, *(sampler for sampler in all_samplers(self._loader) if sampler not in seedable)]
        return [owner.generator for owner in owners if has_generator(owner)]


class Progress(PerRankStateful):
    """An `Accelerator`'s place in the accumulation, its scaler, and its loaders' epochs."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, Any]:
        accelerator = self._accelerator
        return {
            "step": accelerator.step,
            "sync_gradients": accelerator.sync_gradients,
            "scaler": accelerator.scaler and accelerator.scaler.state_dict(),
            "skipped": [optimizer.step_was_skipped for optimizer in private.members(accelerator)["optimizers"]],
            "loaders": [loader.state_dict() for loader in self._loaders()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        accelerator = self._accelerator
        accelerator.step, accelerator.sync_gradients = state["step"], state["sync_gradients"]
        if accelerator.scaler is not None and state["scaler"]:
            accelerator.scaler.load_state_dict(state["scaler"])
        for optimizer, was_skipped in zip(private.members(accelerator)["optimizers"], state["skipped"], strict=False):
            private.set_step_was_skipped(optimizer, was_skipped)
        loaders = self._loaders()
        if len(loaders) != len(state["loaders"]):  # The program prepares more as it goes, and a resume skips some.
            loaders = loaders[: _COUNT_AT_FIRST_LOAD.setdefault(accelerator, len(loaders))]
        for loader, stored in zip(loaders, state["loaders"], strict=False):
            loader.load_state_dict(stored)

    def _loaders(self) -> list[LoaderProgress]:
        prepared = private.prepared_loaders(self._accelerator)
        return [LoaderProgress(loader) for loader in prepared if isinstance(loader, DataLoaderAdapter)]
