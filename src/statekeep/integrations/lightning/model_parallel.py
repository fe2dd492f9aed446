"""The methods of the Trainer's `ModelParallelStrategy` under the plug-in. `stock` is each one's own."""

import os
from collections.abc import Callable
from typing import Any

from statekeep.integrations.lightning import plugin, private, rebuilding, sharded
from statekeep.integrations.lightning.plugin import CheckpointIO

MODEL, OPTIMIZERS = "state_dict", "optimizer_states"


def optimizer_state(io: CheckpointIO, stock: Callable[..., Any], strategy: Any, optimizer: Any) -> Any:
    """As other strategies have it, so that any can resume. The stock one also steps an optimizer with no state."""
    is_whole = not private.saves_shards(strategy)
    if is_whole and private.is_under_cli_that_reads_checkpoints():  # The file will be PyTorch's, for the stock loader.
        return stock(optimizer)
    state = optimizer.state_dict()
    return sharded.gathered(state, is_kept=strategy.is_global_zero) if is_whole else state


def save_checkpoint(
    io: CheckpointIO,
    stock: Callable[..., Any],
    strategy: Any,
    checkpoint: dict[str, Any],
    filepath: Any,
    storage_options: Any = None,
) -> None:
    plugin.refuse_storage_options(storage_options)
    sharded.save(io, strategy, checkpoint, {MODEL: strategy.model} if MODEL in checkpoint else {}, filepath)


def load_checkpoint(
    io: CheckpointIO, stock: Callable[..., Any], strategy: Any, checkpoint_path: Any, *args: Any, **kwargs: Any
) -> Any:
    """Like the stock one, it fills the model and the optimizers, and returns the rest."""
    checkpointer, module = plugin.checkpointer_of(io), strategy.lightning_module
    path = strategy.broadcast(os.fspath(checkpoint_path))
    if (keys := checkpointer.stored_keys(path)) is None:
        return stock(path, *args, **kwargs)
    checkpointer.restore_shards(strategy.model, path, MODEL, strict=module.strict_loading)
    if OPTIMIZERS in keys and module.trainer.state.fn == "fit":
        for number, optimizer in enumerate(strategy.optimizers):
            checkpointer.restore_shards(optimizer, path, f"{OPTIMIZERS}/{number}")
    return rebuilding.from_stored(checkpointer.load(path, keys=set(keys) - {MODEL, OPTIMIZERS}))


def teardown(io: CheckpointIO, stock: Callable[..., Any], strategy: Any) -> None:
    stock()
    io.teardown()
