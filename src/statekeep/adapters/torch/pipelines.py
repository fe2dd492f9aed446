"""A pipeline stage learns its shapes from a forward pass on made-up inputs, once in each process.

A resumed run would make that pass again, and BatchNorm would count it. So in a run, it leaves no trace in the buffers.
"""

import functools
import sys
import weakref
from typing import Any

from statekeep.adapters.torch import private


class SteadyBuffers:
    """It acts from when it is made until it is closed."""

    def __init__(self) -> None:
        _open.add(self)
        if (pipelining := sys.modules.get("torch.distributed.pipelining")) is not None:
            _wrap(pipelining.PipelineStage)

    def close(self) -> None:
        _open.discard(self)


_open: weakref.WeakSet[SteadyBuffers] = weakref.WeakSet()


@functools.cache
def _wrap(cls: type) -> None:
    if (stock := getattr(cls, private.INFERS_SHAPES, None)) is None:
        return

    @functools.wraps(stock)
    def infer_shapes(stage: Any, *args: Any, **kwargs: Any) -> Any:
        before = {name: buffer.clone() for name, buffer in stage.submod.named_buffers()} if _open else {}
        result = stock(stage, *args, **kwargs)
        for name, buffer in stage.submod.named_buffers():
            if name in before and before[name].shape == buffer.shape:
                buffer.data.copy_(before[name])  # A backward pass on the same inputs must not notice.
        return result

    setattr(cls, private.INFERS_SHAPES, infer_shapes)
