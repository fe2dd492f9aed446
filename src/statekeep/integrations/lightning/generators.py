"""`Generators`."""

from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection

from statekeep.adapters import table as adapters
from statekeep.adapters.torch.ddp.records import wrappers_in
from statekeep.distributed.transports.torch import default_group
from statekeep.errors import warn
from statekeep.integrations import ranks
from statekeep.integrations.lightning import packages, plateaus, private, unfinished

_KEY = "statekeep_resume"
_LIMITS = unfinished.LIMITS | plateaus.LIMITS


class Generators(packages.Callback):
    """A callback that saves the global random generators with each checkpoint, so that a resume is exact.

    A resumed Lightning run may skip or repeat a validation. So the numbers that are drawn between two training
    batches are kept out of the stream that training sees.

    It also has a resume repeat a batch that failed, and makes the updates of `ReduceLROnPlateau` that Lightning would
    skip. It warns of a resume from a checkpoint that cannot give an exact one.

    On several ranks it saves each rank's generators and loader, whatever of its model and optimizers differs from rank
    0's, and DDP's gradient buckets. With Fabric, put it in the state of `fabric.save` and `fabric.load`.

    Example:
        ```python
        import lightning
        from statekeep.integrations.lightning import CheckpointIO, Generators

        trainer = lightning.Trainer(plugins=[CheckpointIO()], callbacks=[Generators()])
        ```
    """

    def __init__(self) -> None:
        self._has_trainer = False
        self._reset()

    def _reset(self) -> None:
        self._after_last_batch: dict[str, Any] | None = None
        self._before_this_batch: dict[str, Any] | None = None
        self._batch, self._plateaus = unfinished.UnfinishedBatch(), plateaus.Plateaus()
        self._resumed: dict[str, Any] = {}

    def _put_back(self) -> None:
        if self._after_last_batch is not None:
            adapters.set_generator_states(self._after_last_batch)
        self._after_last_batch = None

    def on_train_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        private.leave_ended_epoch(trainer)
        self._batch.note_between_batches(trainer)
        resumed, self._resumed = self._resumed, {}
        ranks.check_count(resumed.get("ranks", ()), trainer.ckpt_path)
        if (own := ranks.of_this_rank(resumed.get("ranks", ()))) is not None:
            ranks.put_back(own, _replica(trainer))
        if resumed.get("plateaus"):
            self._plateaus.resume(trainer, resumed["plateaus"])
        for key, text in _LIMITS.items():
            if key in resumed.get("limits", ()):
                warn(f"The resume from {trainer.ckpt_path} is not exact. {text}")

    def on_train_epoch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._put_back()
        self._batch.note_between_batches(trainer)

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._before_this_batch = self._after_last_batch or adapters.generator_states()
        self._put_back()
        self._batch.note_batch_start(trainer)
        self._plateaus.start_batch(trainer)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._after_last_batch = adapters.generator_states()
        self._batch.note_between_batches(trainer)

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        self._plateaus.end_validation()

    def on_train_epoch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._batch.note_between_batches(trainer)
        self._plateaus.end_epoch(trainer)

    def setup(self, *_: Any, **__: Any) -> None:
        self._reset()  # An exception skips `teardown`.

    def teardown(self, *_: Any, **__: Any) -> None:
        self._reset()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if private.is_ending_epoch(trainer):  # A callback that comes before ours may be saving.
            self._plateaus.end_epoch(trainer)
        limits = self._batch.take_back(trainer, checkpoint) + self._plateaus.limits(trainer)
        state, of_ranks = self._plateaus.state(trainer), _of_each_rank(trainer, checkpoint)
        if state or limits or of_ranks:
            checkpoint[_KEY] = {"limits": limits, "plateaus": state, "ranks": of_ranks}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if (framework := packages.framework_of(packages.package_of(type(pl_module)))).is_too_old:
            warn(framework.advice("An exact resume in mid-epoch"))
        self._resumed, self._has_trainer = checkpoint.get(_KEY, {}), True
        if "loaders" in (own := ranks.of_this_rank(self._resumed.get("ranks", ())) or {}):
            private.stored_loader_states(checkpoint)[:] = own["loaders"]

    def state_dict(self) -> dict[str, Any]:
        earlier = self._after_last_batch or (self._before_this_batch if self._batch.is_under_way else None)
        own = earlier or adapters.generator_states()
        # Every rank is asked, and only rank 0's answer is written.
        states = [own] if ranks.count() == 1 else ranks.of_all(own)
        return {"ranks": apply_to_collection(states, np.ndarray, _as_tensor)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        group = default_group()
        rank = 0 if group is None else group.rank()
        states = apply_to_collection(state_dict["ranks"], torch.Tensor, lambda tensor: tensor.cpu().numpy())
        self._after_last_batch = states[rank] if rank < len(states) else None
        if not self._has_trainer:  # Fabric calls no hook.
            self._put_back()


def _as_tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """`torch.load` takes no arrays, and Lightning's lazy loader no `uint32`."""
    return torch.from_numpy(array.astype(np.int64) if array.dtype == np.uint32 else array)


def _replica(trainer: Any) -> ranks.Replica:
    models, optimizers = {"state_dict": trainer.lightning_module}, dict(enumerate(trainer.optimizers))
    return ranks.Replica(models, optimizers, wrappers_in(trainer.strategy.model))


def _of_each_rank(trainer: Any, checkpoint: dict[str, Any]) -> list[ranks.Own]:
    if ranks.count() == 1 or trainer.world_size == 1:
        return []
    own = ranks.own_state(_replica(trainer))
    if trainer.global_rank and (loaders := private.stored_loader_states(checkpoint)):
        own["loaders"] = loaders
    return ranks.gathered(own)
