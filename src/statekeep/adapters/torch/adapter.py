"""The adapter that ties PyTorch's parts together, and its plain values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from statekeep.adapters.base import Adapter, ArrayType, Attrs, LiveBranch, ReadTarget, generator_branch
from statekeep.adapters.gradients import Gradients
from statekeep.adapters.loaders import Loader
from statekeep.adapters.torch import (
    composites,
    generators,
    gradients,
    loader,
    modules,
    optimizer,
    placeholders,
    schedulers,
    tensors,
    training,
)
from statekeep.adapters.torch.sharded_tensors import SHARDED_TENSOR, is_sharded_tensor
from statekeep.adapters.training import TrainingObject
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.composites import DESCRIPTION
from statekeep.snapshot.values import Tagged


class TorchAdapter(Adapter):
    global_generator = generators.GlobalTorchGenerator()

    def array_type(self, value: Any) -> ArrayType | None:
        if not isinstance(value, torch.Tensor):
            return None
        tensors.check_version()
        return SHARDED_TENSOR if is_sharded_tensor(value) else composites.TENSOR

    def as_plain(self, value: Any) -> Tagged | None:
        if isinstance(value, torch.Size):
            return Tagged("torch.Size", tuple(value))
        if isinstance(value, torch.dtype | torch.device):
            return Tagged(f"torch.{type(value).__name__}", str(value))
        return None

    def as_branch(self, value: Any) -> LiveBranch | None:
        if isinstance(value, torch.nn.Module):
            return modules.as_branch(value)
        placeholders.refuse_optimizer(value)
        if isinstance(value, torch.optim.Optimizer):
            return optimizer.as_branch(value)
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            return schedulers.as_branch(value)
        if isinstance(value, torch.Generator):
            return generator_branch({"state": value.get_state()}, lambda state: value.set_state(state["state"]))
        return None

    def new_array(self, array: Array, device: Any) -> ReadTarget | None:
        return tensors.new_array(array, device)

    def from_tagged(self, value: Tagged) -> Any:
        try:
            if value.tag == "torch.dtype":
                return tensors.dtype_named(value.value.removeprefix("torch."))
            return torch.Size(value.value) if value.tag == "torch.Size" else torch.device(value.value)
        except (RuntimeError, TypeError, AttributeError):  # A device that this build does not know, say.
            return None

    def from_branch(self, state: Any, attrs: Attrs) -> Callable[[], Any] | None:
        return (lambda: composites.from_branch(state, attrs)) if DESCRIPTION in attrs else None

    def as_loader(self, value: Any) -> Loader | None:
        return loader.as_loader(value)

    def as_training_object(self, value: Any) -> TrainingObject | None:
        if isinstance(value, torch.nn.Module):
            return training.Model(value)
        return optimizer.Groups(value) if isinstance(value, torch.optim.Optimizer) else None

    def watch_gradients(self, find_objects: Callable[[], Sequence[Any]]) -> Gradients:
        return gradients.TorchGradients(find_objects)

    def keep_signal_handlers(self, signals: Sequence[int]) -> None:
        loader.keep_signal_handlers(signals)

    def is_loader_worker(self) -> bool:
        return torch.utils.data.get_worker_info() is not None
