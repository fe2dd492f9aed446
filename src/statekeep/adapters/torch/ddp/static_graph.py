"""With `static_graph`, DDP learns its layout from its second backward pass, and not from its first.

A run that resumes between the two would have that layout a step late. So it is learnt here, from its first pass.
"""

import functools
import weakref
from typing import Any

import torch

from statekeep.adapters.gradients import Buckets
from statekeep.adapters.torch.ddp import private

WATCHED: "weakref.WeakKeyDictionary[Any, ArrivalOrder]" = weakref.WeakKeyDictionary()


class ArrivalOrder:
    """Its hooks go once it has laid out the buckets."""

    def __init__(self, ddp: Any) -> None:
        self._arrived: dict[int, None] = {}
        parameters: list[Any] = private.parameters(ddp)
        self._count = len(parameters)
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._note, number))
            for number, parameter in enumerate(parameters)
        ]
        hook = torch.compiler.disable(self._before_forward)  # type: ignore[no-untyped-call]
        self._hooks.append(ddp.register_forward_pre_hook(hook))
        WATCHED[ddp] = self

    def _note(self, number: int, _: torch.Tensor) -> None:
        self._arrived.pop(number, None)  # Of several gradients for one parameter, the last counts.
        self._arrived[number] = None

    def buckets(self, ddp: Any) -> Buckets | None:
        """None until the pass has been seen."""
        unused = (number for number in range(self._count) if number not in self._arrived)
        return private.buckets_for(ddp, [*self._arrived, *unused]) if self._arrived else None

    def _before_forward(self, ddp: Any, _: Any) -> None:
        if buckets := self.buckets(ddp):
            for hook in self._hooks:
                hook.remove()
            del WATCHED[ddp]
            private.lay_out(ddp, buckets)
