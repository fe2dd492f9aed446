"""Tell whether optimizers hold gradients that no step has used, and save the gradients that no step has used.

`.grad is None` does not tell, since a loop may clear gradients before its next backward pass rather than
after its step. So each step notes the gradients that it used, by identity and version.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from statekeep.adapters.gradients import DdpRecord, Gradients, Maximum
from statekeep.adapters.torch import private
from statekeep.adapters.torch.ddp import records as ddp
from statekeep.adapters.torch.ddp.finding import Wrappers
from statekeep.adapters.torch.fsdp1.private import with_unreduced_gradients
from statekeep.adapters.torch.optimizer import parameters_of
from statekeep.adapters.torch.pipelines import SteadyBuffers
from statekeep.adapters.torch.tensors import local
from statekeep.adapters.training import with_what_they_hold
from statekeep.adapters.versions import PYTORCH


def _change_count(grad: torch.Tensor) -> int:
    """FSDP2 adds to a DTensor's local shard, whose changes are counted apart."""
    return private.change_count(grad) + private.change_count(local(grad))


_Noted: TypeAlias = dict[int, tuple[Any, int]]
"""By `id`, a weak reference to each gradient, and how often it had been changed."""


def _noted(grads: Iterable[torch.Tensor | None]) -> _Noted:
    return {id(grad): (weakref.ref(grad), _change_count(grad)) for grad in grads if grad is not None}


def _is_as_noted(grad: torch.Tensor | None, noted: _Noted) -> bool:
    found = noted.get(id(grad))
    return grad is not None and found is not None and found[0]() is grad and found[1] == _change_count(grad)


class _Steps:
    """Hears of every optimizer's steps, so that one which enters the state later has been watched too."""

    def __init__(self) -> None:
        self.stepped: dict[int, torch.optim.Optimizer] = {}
        """By `id`, the optimizers that have stepped in this item."""
        self.has_compiled_step = False
        self._used: weakref.WeakKeyDictionary[Any, _Noted] = weakref.WeakKeyDictionary()
        self.hook = register_optimizer_step_post_hook(self._after_step)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():  # Whatever is read here, the compiler would guard on, and compile again for.
            self.has_compiled_step = True
        else:
            self.note_step(optimizer)

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.stepped[id(optimizer)] = optimizer
        self._used[optimizer] = _noted(parameter.grad for parameter in parameters_of(optimizer))

    def is_pending(self, grad: torch.Tensor | None) -> bool:
        if grad is None or any(_is_as_noted(grad, used) for used in self._used.values()):
            return False
        return bool((private.sparse_values(grad) if grad.is_sparse else local(grad)).any())


class TorchGradients(Gradients):
    def __init__(self, find_objects: Callable[[], Sequence[Any]]) -> None:
        with PYTORCH.needed_for("A Run in a program that has imported PyTorch"):
            self._scaler_class = torch.amp.GradScaler
        self._find_objects = find_objects
        self.look_again()
        self._steps, self._wrappers, self._pipelines = _Steps(), Wrappers(), SteadyBuffers()
        self._note_gradients_at_start()
        self.begin_item()

    def _note_gradients_at_start(self) -> None:
        """A CUDA graph's backward pass and step fire no hook and count no change, so its gradients stay as these."""
        grads = [each.grad for optimizer in self._optimizers for each in parameters_of(optimizer)]
        self._at_start = _noted(grads)

    def look_again(self) -> None:
        objects = self._find_objects()
        # A wrapper, such as a Noam schedule, may report an optimizer's state as its own.
        reached = with_what_they_hold(objects)
        self._optimizers = [item for item in reached if isinstance(item, torch.optim.Optimizer)]
        self._scalers = [item for item in reached if isinstance(item, self._scaler_class)]
        listed = {id(found): found for item in objects for found in (item, getattr(item, "optimizer", None))}
        self._listed = [item for item in listed.values() if isinstance(item, torch.optim.Optimizer)]
        """Stored steps have a list of gradients for each of these."""
        self._models = [item for item in objects if isinstance(item, torch.nn.Module)]
        self._loose = [item for item in objects if isinstance(item, torch.Tensor) and item.is_leaf]
        self._sharded = [module for model in self._models for module in model.modules() if private.is_fsdp2(module)]
        self._flat = [module for model in self._models for module in model.modules() if private.is_fsdp(module)]

    def close(self) -> None:
        self._steps.hook.remove()
        self._wrappers.close()
        self._pipelines.close()

    def begin_item(self) -> None:
        self._scaler_records = [private.scaler_record(scaler) for scaler in self._scalers]
        self._steps.stepped.clear()
        self._steps.has_compiled_step = False

    def end_item(self) -> None:
        """A step that a scaler skipped fires no hook, and uses up the gradients all the same."""
        for record in self._scaler_records:
            for optimizer in self._not_stepped():
                if private.scaler_stepped(record, optimizer):
                    self._steps.note_step(optimizer)

    def _not_stepped(self) -> list[torch.optim.Optimizer]:
        """A compiled step does not say whose it is or what it used. Its gradients count as pending, and are saved."""
        steps = self._steps
        return [] if steps.has_compiled_step else [each for each in self._optimizers if id(each) not in steps.stepped]

    def are_accumulating(self) -> bool:
        """Parameters that were just stepped do not count: in a GAN, they may always have pending gradients.

        That goes by the parameters and not by the optimizer, since a wrapper's steps are those of the one inside it.
        """
        stepped = {id(parameter) for each in self._steps.stepped.values() for parameter in parameters_of(each)}
        waiting = (each for optimizer in self._not_stepped() for each in parameters_of(optimizer))
        return self.are_unreachable() or any(
            self._steps.is_pending(parameter.grad)
            for parameter in waiting
            if id(parameter) not in stepped and not _is_as_noted(parameter.grad, self._at_start)
        )

    def await_an_update(self) -> bool:
        return bool(self._optimizers) and not (self._steps.stepped or self._steps.has_compiled_step)

    def are_unreachable(self) -> bool:
        of_fsdp2 = (True for module in self._sharded for _ in private.unreduced_gradients(module))
        return bool(self._unreduced()) or any(of_fsdp2)

    def _unreduced(self) -> set[int]:
        """By `id`. Under `no_sync`, FSDP1 leaves a whole gradient on a sharded parameter."""
        return {id(each) for module in self._flat for each in with_unreduced_gradients(module)}

    def _parameter_lists(self) -> list[list[torch.Tensor]]:
        """Each optimizer's, and last those of no optimizer in the state, which the program may update by hand."""
        lists = [parameters_of(optimizer) for optimizer in self._listed]
        owned = {id(parameter) for parameters in lists for parameter in parameters}
        every = [parameter for model in self._models for parameter in model.parameters()] + self._loose
        every += [parameter for optimizer in self._optimizers for parameter in parameters_of(optimizer)]
        return [*lists, list({id(parameter): parameter for parameter in every if id(parameter) not in owned}.values())]

    def state(self) -> list[dict[str, Any]]:
        """The pending gradients, and which others are zeros rather than None: optimizers treat the two differently."""
        states, unreduced = [], self._unreduced()
        for parameters in self._parameter_lists():
            grads = {i: p.grad for i, p in enumerate(parameters) if p.grad is not None and id(p) not in unreduced}
            pending = {i: local(grad).to_dense() for i, grad in grads.items() if self._steps.is_pending(grad)}
            sparse = [i for i, grad in grads.items() if grad.is_sparse]
            states.append({"present": list(grads), "sparse": sparse, "pending": pending})
        return states

    def load(self, states: list[dict[str, Any]], *, with_values: bool) -> None:
        self.look_again()
        for parameters, state in zip(self._parameter_lists(), states, strict=False):
            present, sparse = set(state["present"]), set(state["sparse"])
            for index, parameter in enumerate(parameters):
                values = state["pending"].get(index) if with_values else None
                if index in sparse:
                    parameter.grad = None if values is None else values.to(parameter.device).to_sparse(1)
                elif index in present:
                    _fill_gradient(parameter, values)
                else:
                    parameter.grad = None
        self._note_gradients_at_start()

    def _ddp_wrappers(self, ranks: int) -> list[Any]:
        return self._wrappers.around(self._parameter_lists(), self._models, ranks) if ranks > 1 else []

    def ddp_records(self, ranks: int) -> list[DdpRecord]:
        return [ddp.record(wrapper) for wrapper in self._ddp_wrappers(ranks)]

    def put_back_ddp(self, records: Sequence[DdpRecord], ranks: int, maximum: Maximum) -> None:
        self.look_again()
        wrappers = self._ddp_wrappers(ranks) if records else []
        ddp.put_back(wrappers, records, maximum)
        for wrapper in wrappers:
            ddp.mark_as_used(wrapper, self._steps.is_pending)


@torch.no_grad()
def _fill_gradient(parameter: torch.Tensor, values: torch.Tensor | None) -> None:
    """In place if it has one, which may be a view of a buffer, or lie at an address that a CUDA graph has captured."""
    if parameter.grad is None or parameter.grad.is_sparse:
        parameter.grad = torch.empty_like(parameter)
    if values is None:
        local(parameter.grad).zero_()
    else:
        local(parameter.grad).copy_(values)
