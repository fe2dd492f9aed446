"""The Trainer's `FSDPStrategy` gives a whole checkpoint to the plug-in to write, and then reads it as PyTorch's."""

import os
from collections.abc import Callable
from typing import Any

from statekeep.api.convert import convert
from statekeep.distributed.group import Group
from statekeep.distributed.transports.torch import default_group
from statekeep.integrations.lightning import plugin, rebuilding
from statekeep.integrations.lightning.model_parallel import MODEL, OPTIMIZERS
from statekeep.integrations.lightning.plugin import CheckpointIO


def load_checkpoint(
    io: CheckpointIO, stock: Callable[..., Any], strategy: Any, checkpoint_path: Any, *args: Any, **kwargs: Any
) -> Any:
    """It is handed a copy in that format. The copy lies beside the checkpoint, where every rank is known to look."""
    checkpointer, group = plugin.checkpointer_of(io), Group.of(default_group())
    path = strategy.broadcast(os.fspath(checkpoint_path))
    if (keys := checkpointer.stored_keys(path)) is None:
        return stock(path, *args, **kwargs)

    def make_copy() -> str:
        patterns = [f"{key}/*" for key in (MODEL, OPTIMIZERS) if key in keys]
        convert(path, made := f"{path}.{os.urandom(4).hex()}.pt", include=patterns)
        return made

    copy = group.on_leader("copy the checkpoint for FSDPStrategy", make_copy, str)
    try:
        with group.together("read the checkpoint"):
            stock(copy, *args, **kwargs)
    finally:
        if group.rank == 0:
            os.unlink(copy)
    return rebuilding.from_stored(checkpointer.load(path, keys=set(keys) - {MODEL, OPTIMIZERS}))
