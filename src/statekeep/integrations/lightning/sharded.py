"""What the Trainer's `ModelParallelStrategy` and Fabric's have in common."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import torch

from statekeep.distributed.group import Group
from statekeep.integrations.lightning import plugin, private
from statekeep.integrations.lightning.plugin import CheckpointIO
from statekeep.integrations.lightning.replacing import replacing


def holds_shards(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(holds_shards, value.values()))
    return any(map(holds_shards, value)) if isinstance(value, list | tuple) else _is_dtensor(value)


def _is_dtensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "full_tensor")


def gathered(value: Any, *, is_kept: bool) -> Any:
    """With whole tensors on the CPU in place of shards. Every rank must call this, and only one need keep them."""
    if _is_dtensor(value):
        whole = value.detach().full_tensor()
        return whole.cpu() if is_kept else None
    if not holds_shards(value):
        return value
    if isinstance(value, dict):
        made = copy.copy(value)  # A state dict has attributes.
        made.update({key: gathered(item, is_kept=is_kept) for key, item in value.items()})
        return made
    items = [gathered(item, is_kept=is_kept) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def save(io: CheckpointIO, strategy: Any, state: dict[Any, Any], models: Mapping[Any, Any], path: Any) -> None:
    """As in Lightning's own files, what is neither a model nor sharded is rank 0's."""
    path = strategy.broadcast(os.fspath(path))
    if private.saves_shards(strategy):
        own = {
            key: item for key, item in state.items() if strategy.is_global_zero or key in models or holds_shards(item)
        }
        plugin.save_shards(io, own, models, path)
    elif strategy.is_global_zero and private.is_lightnings_folder(path):
        with replacing(path, Group()) as beside:
            io.save_checkpoint(state, beside)
            io.wait()
    elif strategy.is_global_zero:
        io.save_checkpoint(state, path)
