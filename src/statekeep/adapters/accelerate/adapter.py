"""The adapter that ties Accelerate's parts together."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderAdapter
from accelerate.scheduler import AcceleratedScheduler

from statekeep.adapters.accelerate import accelerator, loaders
from statekeep.adapters.accelerate.gradients import AcceleratedGradients
from statekeep.adapters.accelerate.progress import LoaderProgress, OwnState
from statekeep.adapters.base import Adapter, LiveBranch
from statekeep.adapters.gradients import Gradients
from statekeep.adapters.loaders import Loader
from statekeep.adapters.training import TrainingObject


class AccelerateAdapter(Adapter):
    def __init__(self, as_branch: Callable[[Any], LiveBranch | None]) -> None:
        self._branch_of = as_branch

    def as_branch(self, value: Any) -> LiveBranch | None:
        if isinstance(value, Accelerator):
            return accelerator.as_branch(value)
        if isinstance(value, AcceleratedScheduler):
            branch = self._branch_of(value.scheduler)
        elif isinstance(value, DataLoaderAdapter):  # Only a stateful one's `state_dict` works.
            branch = self._branch_of(OwnState(value) if value.use_stateful_dataloader else LoaderProgress(value))
        else:
            return None
        return branch and dataclasses.replace(branch, owner=value)

    def as_loader(self, value: Any) -> Loader | None:
        return loaders.as_loader(value)

    def as_training_object(self, value: Any) -> TrainingObject | None:
        return accelerator.Models(value) if isinstance(value, Accelerator) else None

    def watch_gradients(self, find_objects: Callable[[], Sequence[Any]]) -> Gradients:
        return AcceleratedGradients(find_objects)
