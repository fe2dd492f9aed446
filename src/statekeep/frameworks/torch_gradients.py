"""Tell whether optimizers hold gradients that no step has used, and save those that they do hold.

`.grad is None` does not tell, since a loop may clear gradients before its next backward pass rather than
after its step. So each step notes the gradients that it used, by identity and version.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from statekeep.frameworks.torch_tensors import local


class _Watched:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.stepped = False
        self._used: dict[int, tuple[Any, int]] = {}
        self.hook = optimizer.register_step_post_hook(self.note_step)

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def note_step(self, *_: object) -> None:
        self.stepped = True
        grads = (parameter.grad for parameter in self.parameters())
        self._used = {id(grad): (weakref.ref(grad), grad._version) for grad in grads if grad is not None}

    def is_pending(self, grad: torch.Tensor | None) -> bool:
        if grad is None:
            return False
        used = self._used.get(id(grad))
        if used is not None and used[0]() is grad and used[1] == grad._version:
            return False
        return bool((grad._values() if grad.is_sparse else local(grad)).any())


class Gradients:
    def __init__(self, objects: Iterable[Any]) -> None:
        objects = list(objects)
        # A wrapper, such as a Noam schedule, may report an optimizer's state as its own.
        found = {id(o): o for item in objects for o in (item, getattr(item, "optimizer", None))}
        self._watched = [_Watched(o) for o in found.values() if isinstance(o, torch.optim.Optimizer)]
        self._scalers = [item for item in objects if isinstance(item, torch.amp.GradScaler)]
        modules = (child for item in objects if isinstance(item, torch.nn.Module) for child in item.modules())
        self._sharded = [module for module in modules if hasattr(type(module), "_get_fsdp_state")]
        self.begin_item()

    def close(self) -> None:
        for watched in self._watched:
            watched.hook.remove()

    def begin_item(self) -> None:
        # A scaler notes here each optimizer that it was asked to step, and `update` starts a new record.
        self._records: list[Any] = [getattr(scaler, "_per_optimizer_states", {}) for scaler in self._scalers]
        for watched in self._watched:
            watched.stepped = False

    def end_item(self) -> None:
        """A step that a scaler skipped fires no hook, and uses up the gradients all the same."""
        for record in self._records:
            for watched in self._watched:
                entry = record.get(id(watched.optimizer))
                if not watched.stepped and entry and entry["stage"].name == "STEPPED":
                    watched.note_step()

    def accumulating(self) -> bool:
        """Whether to wait. An optimizer that has just stepped is not: as in a GAN, it may never be clean."""
        return self.hidden() or any(
            watched.is_pending(parameter.grad)
            for watched in self._watched
            if not watched.stepped
            for parameter in watched.parameters()
        )

    def hidden(self) -> bool:
        """Whether FSDP holds gradients that it has not reduced yet, which cannot be saved."""
        for module in self._sharded:
            state = module._get_fsdp_state()  # type: ignore[operator]
            for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
                for parameter in group.fsdp_params if group else ():
                    unsharded = getattr(parameter, "_unsharded_param", None)
                    if parameter.unsharded_accumulated_grad is not None or getattr(unsharded, "grad", None) is not None:
                        return True
        return False

    def state(self) -> list[dict[str, Any]]:
        """The pending gradients, and which others are zeros rather than None: optimizers treat those apart."""
        states = []
        for watched in self._watched:
            grads = {i: p.grad for i, p in enumerate(watched.parameters()) if p.grad is not None}
            pending = {i: local(grad).to_dense() for i, grad in grads.items() if watched.is_pending(grad)}
            sparse = [i for i, grad in grads.items() if grad.is_sparse]
            states.append({"present": list(grads), "sparse": sparse, "pending": pending})
        return states

    def load(self, states: list[dict[str, Any]], *, pending: bool) -> None:
        for watched, state in zip(self._watched, states, strict=False):
            present, sparse = set(state["present"]), set(state["sparse"])
            for index, parameter in enumerate(watched.parameters()):
                values = state["pending"].get(index) if pending else None
                if index in sparse:
                    parameter.grad = None if values is None else values.to(parameter.device).to_sparse(1)
                elif index in present and parameter.requires_grad:
                    parameter.grad = torch.zeros_like(parameter)
                    if values is not None:
                        local(parameter.grad).copy_(values)
                else:
                    parameter.grad = None
