"""The Trainer's methods that statekeep overrides. They lie under a subclass's own, which reach them by `super()`."""

import functools
from typing import Any

from transformers import Trainer

from statekeep.integrations.transformers.resuming import Start, restore_model
from statekeep.integrations.transformers.training import Training
from statekeep.native import file_sums
from statekeep.storage.local.path import LocalPath

ON_THE_WAY = (
    *("train", "_inner_training_loop", "set_initial_training_values", "_init_training_state", "_run_epoch"),
    *("get_resumed_dataloader", "_maybe_log_save_evaluate", "_save_checkpoint", "_finalize_training"),
)
"""A subclass that replaces one of these, and does not call it, cuts statekeep off."""


class Hooks(Trainer):
    """Outside `train`, each method is the stock one."""

    _training: Training | None = None

    def train(
        self, resume_from_checkpoint: str | bool | None = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        self._training = training = Training(self, trial)
        try:
            with training.under_way(resume_from_checkpoint) as checkpoint:
                return super().train(checkpoint, trial, *args, **kwargs)
        finally:
            self._training = None

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if self._training is not None:
            self._training.take_loader(dataloader)
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self, max_steps: int, num_update_steps_per_epoch: int, num_train_epochs: int, *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        """Returns the epoch to start with, and how many of its batches to pass over."""
        assert self._training is not None
        epoch, batches = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, *args, **kwargs
        )
        accumulation = self.args.gradient_accumulation_steps
        start = self._training.find_start(Start(epoch, batches // accumulation), num_train_epochs)
        return start.epoch, accumulation * (start.updates if start.has_steps_left else num_update_steps_per_epoch)

    def _run_epoch(self, model: Any, epoch: int, train_dataloader: Any, *args: Any, **kwargs: Any) -> None:
        assert self._training is not None
        self._training.begin_epoch(epoch)
        super()._run_epoch(model, epoch, self._training.batches, *args, **kwargs)  # type: ignore[no-untyped-call]

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The batches are at their place already."""
        return dataloader if self._training else super().get_resumed_dataloader(dataloader, num_batches)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The stock Trainer calls this after it has drawn batches, or told the callbacks of a new epoch."""
        if self._training is None:
            super()._load_rng_state(checkpoint)

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """`eval_on_start` is for the first start. An unbroken run has no evaluation where a resumed one starts."""
        training = self._training
        is_repeated = training is not None and training.resume is not None and not training.has_begun
        return {} if is_repeated else super()._evaluate(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        assert self._training is not None
        with self._training.between_steps():
            super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._training is None:
            super()._save_checkpoint(model, trial)
        else:
            self._training.save(is_read_at_once=self._may_read_its_checkpoints())

    def _may_read_its_checkpoints(self) -> bool:
        """A subclass may go on to add files to the folder. TRL's trainers only write a model card first."""
        extenders = (cls for cls in type(self).__mro__ if "_save_checkpoint" in vars(cls) and cls not in Hooks.__mro__)
        return any(not cls.__module__.startswith("trl.") for cls in extenders)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        assert self._training is not None
        self._training.checkpointer.wait_together()
        limit, best = self.args.save_total_limit, self.state.best_model_checkpoint
        if best is not None and not self._training.is_own(best):  # Under a limit of 1, all but the best would go.
            self.args.save_total_limit = None
        try:
            return super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            self.args.save_total_limit = limit

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        load_as_stock = functools.partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        if model is None:
            restore_model(self, resume_from_checkpoint, load_as_stock)
        else:
            load_as_stock()

    def _load_best_model(self) -> None:
        best = str(self.state.best_model_checkpoint)
        if file_sums.has_list(folder := LocalPath(best)):
            file_sums.check(folder, ".safetensors")
        restore_model(self, best, super()._load_best_model)
