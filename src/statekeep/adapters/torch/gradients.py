"""Tell whether optimizers hold gradients that no step has used, and save those that they do hold.

`.grad is None` does not tell, since a loop may clear gradients before its next backward pass rather than
after its step. So each step notes the gradients that it used, by identity and version.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from statekeep.adapters.gradients import Gradients
from statekeep.adapters.torch import private
from statekeep.adapters.torch.optimizer import parameters_of
from statekeep.adapters.torch.tensors import local
from statekeep.adapters.versions import PYTORCH


def _change_count(grad: torch.Tensor) -> int:
    """FSDP2 adds to a DTensor's local shard, whose changes are counted apart."""
    return private.change_count(grad) + private.change_count(local(grad))


class _Watched:
    """An optimizer, and the gradients that its last step used."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.stepped = False
        self._used: dict[int, tuple[Any, int]] = {}
        self.hook = optimizer.register_step_post_hook(self.note_step)

    def parameters(self) -> list[torch.Tensor]:
        return parameters_of(self.optimizer)

    def note_step(self, *_: object) -> None:
        self.stepped = True
        grads = (parameter.grad for parameter in self.parameters())
        self._used = {id(grad): (weakref.ref(grad), _change_count(grad)) for grad in grads if grad is not None}

    def is_pending(self, grad: torch.Tensor | None) -> bool:
        if grad is None:
            return False
        used = self._used.get(id(grad))
        if used is not None and used[0]() is grad and used[1] == _change_count(grad):
            return False
        return bool((private.sparse_values(grad) if grad.is_sparse else local(grad)).any())


class TorchGradients(Gradients):
    def __init__(self, objects: Sequence[Any]) -> None:
        with PYTORCH.needed_for("A Run in a program that has imported PyTorch"):
            scaler_class = torch.amp.GradScaler
        # A wrapper, such as a Noam schedule, may report an optimizer's state as its own.
        candidates = {id(found): found for item in objects for found in (item, getattr(item, "optimizer", None))}
        self._watched = [_Watched(item) for item in candidates.values() if isinstance(item, torch.optim.Optimizer)]
        self._scalers = [item for item in objects if isinstance(item, scaler_class)]
        self._scaler_records: list[Any] = []
        modules = (child for item in objects if isinstance(item, torch.nn.Module) for child in item.modules())
        self._sharded = [module for module in modules if private.is_fsdp2(module)]
        self.begin_item()

    def close(self) -> None:
        for watched in self._watched:
            watched.hook.remove()

    def begin_item(self) -> None:
        self._scaler_records = [private.scaler_record(scaler) for scaler in self._scalers]
        for watched in self._watched:
            watched.stepped = False

    def end_item(self) -> None:
        """A step that a scaler skipped fires no hook, and uses up the gradients all the same."""
        for record in self._scaler_records:
            for watched in self._watched:
                if not watched.stepped and private.scaler_stepped(record, watched.optimizer):
                    watched.note_step()

    def are_accumulating(self) -> bool:
        """An optimizer that has just stepped does not count: in a GAN, it may always have pending gradients."""
        return self.are_unreachable() or any(
            watched.is_pending(parameter.grad)
            for watched in self._watched
            if not watched.stepped
            for parameter in watched.parameters()
        )

    def are_unreachable(self) -> bool:
        return any(True for module in self._sharded for _ in private.unreduced_gradients(module))

    def state(self) -> list[dict[str, Any]]:
        """The pending gradients, and which others are zeros rather than None: optimizers treat the two differently."""
        states = []
        for watched in self._watched:
            grads = {i: p.grad for i, p in enumerate(watched.parameters()) if p.grad is not None}
            pending = {i: local(grad).to_dense() for i, grad in grads.items() if watched.is_pending(grad)}
            sparse = [i for i, grad in grads.items() if grad.is_sparse]
            states.append({"present": list(grads), "sparse": sparse, "pending": pending})
        return states

    def load(self, states: list[dict[str, Any]], *, with_values: bool) -> None:
        for watched, state in zip(self._watched, states, strict=False):
            present, sparse = set(state["present"]), set(state["sparse"])
            for index, parameter in enumerate(watched.parameters()):
                values = state["pending"].get(index) if with_values else None
                if index in sparse:
                    parameter.grad = None if values is None else values.to(parameter.device).to_sparse(1)
                elif index in present and parameter.requires_grad:
                    parameter.grad = torch.zeros_like(parameter)
                    if values is not None:
                        local(parameter.grad).copy_(values)
                else:
                    parameter.grad = None
