"""Checkpoints that are saved in the middle of a batch, as on an exception, or of an accumulation."""

import copy
from typing import Any

from statekeep.integrations.lightning import private

LIMITS = {
    "gradients": (
        "It was saved inside a gradient accumulation, and Lightning stores no pending gradients. Save between "
        "optimizer steps: with every_n_train_steps, or a val_check_interval that accumulate_grad_batches divides."
    ),
    "loader": (
        "It was saved in the middle of a batch, which the loader has counted, so that batch is dropped. With "
        "ModelCheckpoint(save_on_exception=True) the loader's last position is kept."
    ),
    "model": (
        "It was saved in the middle of a batch that had already changed the model, as BatchNorm's forward pass does. "
        "Resume from a checkpoint that was saved between batches, as those of every_n_train_steps are."
    ),
}


class UnfinishedBatch:
    """Makes a checkpoint from the middle of a batch into one from just before it."""

    def __init__(self) -> None:
        self._loaders: list[Any] | None = None
        self._changes: int | None = None
        self._batches: Any = None

    @property
    def is_under_way(self) -> bool:
        """Lightning's counts say, since a callback that comes before ours may save at the end of a batch."""
        return self._batches is not None and self._batches.ready > self._batches.processed

    def note_between_batches(self, trainer: Any) -> None:
        """Call it between batches. A loader's state may be costly, so it is taken only where it may be needed."""
        self._changes = None
        on_exception = any(getattr(callback, "save_on_exception", False) for callback in trainer.checkpoint_callbacks)
        if on_exception or private.saves_on_requeue(trainer):
            self._loaders = copy.deepcopy(private.loader_states(trainer))

    def note_batch_start(self, trainer: Any) -> None:
        self._changes, self._batches = _changes(trainer), private.batch_progress(trainer)

    def take_back(self, trainer: Any, checkpoint: dict[str, Any]) -> list[str]:
        """Returns the keys of the `LIMITS` that still apply."""
        if private.is_starting_epoch(trainer):
            private.clear_batch_counts(checkpoint)
            return []
        limits = []
        batches, is_in_batch = private.batch_progress(trainer), private.is_in_batch(trainer)
        is_epoch_done = batches.processed >= trainer.num_training_batches
        failed_to_fetch = trainer.interrupted and self._loaders and self._changes is None and not is_epoch_done
        if is_in_batch and self._changes not in (None, _changes(trainer)):
            limits.append("model")
        elif is_in_batch or failed_to_fetch:
            private.take_back_batch(checkpoint, self._loaders)
            if self._loaders is None and private.loader_states(trainer):
                limits.append("loader")
        has_stepped = is_epoch_done or (trainer.is_last_batch and not is_in_batch)
        if batches.processed % trainer.accumulate_grad_batches and not has_stepped:
            limits.append("gradients")
        return limits


def _changes(trainer: Any) -> int:
    """A number that grows when the optimizer steps, or a parameter or a buffer is written to."""
    module = trainer.lightning_module
    return int(trainer.global_step) + sum(map(private.writes_to, (*module.parameters(), *module.buffers())))
