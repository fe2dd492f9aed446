"""The updates of `ReduceLROnPlateau` that Lightning leaves out of a resumed run, or makes twice.

It updates the scheduler after the checkpoint of a batch's or an epoch's end, and not at all at the end of the epoch
that it resumes in. A resume from just after a validation repeats the update of that batch.
"""

from typing import Any

from statekeep.integrations.lightning import private

LIMITS = {
    "plateau": (
        "It was saved before the metric for a ReduceLROnPlateau was complete, and Lightning does not make up for that. "
        "Save at the end of an epoch, with ModelCheckpoint(save_on_train_epoch_end=True) and no every_n_train_steps."
    )
}


class Plateaus:
    """Notes in each checkpoint which schedulers are owed an update, and makes those updates on a resume."""

    def __init__(self) -> None:
        self._is_in_epoch = False
        self._has_validated = True  # Since this batch began.
        self._ending_epoch: int | None = None
        self._updates_before_batch: list[Any] = []
        self._paused: list[Any] = []

    def start_batch(self, trainer: Any) -> None:
        self._unpause()
        self._is_in_epoch, self._has_validated = True, False
        self._updates_before_batch = [_updates(config) for config in _configs(trainer)]

    def end_validation(self) -> None:
        self._has_validated = True

    def end_epoch(self, trainer: Any) -> None:
        self._unpause()
        if self._is_in_epoch and (configs := _configs(trainer)):
            self._ending_epoch = trainer.current_epoch if private.has_had_last_batch(trainer) else None
            if all(config.monitor in trainer.callback_metrics for config in configs if config.interval == "epoch"):
                private.end_restart(trainer)
        self._is_in_epoch = False

    def state(self, trainer: Any) -> dict[str, Any] | None:
        if not (configs := _configs(trainer)):
            return None
        metrics = trainer.callback_metrics
        return {
            "metrics": {config.monitor: metrics[config.monitor] for config in configs if config.monitor in metrics},
            "is_in_epoch": self._is_in_epoch,
            "owed": [index for index, config in enumerate(configs) if self._is_owed(trainer, index, config)],
        }

    def _is_owed(self, trainer: Any, index: int, config: Any) -> bool:
        if config.interval == "epoch":
            is_due: bool = (trainer.current_epoch + 1) % config.frequency == 0
            return is_due and self._ending_epoch == trainer.current_epoch
        if not self._is_in_epoch or not self._updates_before_batch or private.is_in_batch(trainer):
            return False
        is_due = private.has_stepped(trainer) and private.batch_progress(trainer).processed % config.frequency == 0
        return bool(is_due and _updates(config) == self._updates_before_batch[index])

    def resume(self, trainer: Any, state: dict[str, Any]) -> None:
        metrics, self._is_in_epoch = state["metrics"], state["is_in_epoch"]
        for index, config in enumerate(_configs(trainer)):
            if config.monitor in metrics:
                trainer.callback_metrics.setdefault(config.monitor, metrics[config.monitor])
                if index in state["owed"]:
                    trainer.lightning_module.lr_scheduler_step(config.scheduler, metrics[config.monitor])
            if config.interval == "step":
                config.interval = "paused"  # Until training goes on, an update would be the saved batch's again.
                self._paused.append(config)

    def _unpause(self) -> None:
        while self._paused:
            self._paused.pop().interval = "step"

    def limits(self, trainer: Any) -> list[str]:
        """The keys of the `LIMITS` that apply to a checkpoint that is saved now."""
        configs = _configs(trainer) if self._is_in_epoch else []
        return ["plateau"] if any(self._loses_metric(trainer, config) for config in configs) else []

    def _loses_metric(self, trainer: Any, config: Any) -> bool:
        batches = private.batch_progress(trainer)
        kind = private.kind_of_metric(trainer, config.monitor, config.interval)
        if kind == "training average":  # No checkpoint has the part gathered so far.
            return bool(batches.processed)
        if config.interval == "epoch" and trainer.is_last_batch and batches.processed > batches.completed:
            return True  # A resume from the end of the last batch skips the epoch's end.
        # A resume skips a validation that has not begun, and finishes one that has without its earlier batches.
        is_skipped = not self._has_validated and private.is_validation_owed(trainer)
        return is_skipped and kind == "other" and (config.interval == "step" or _is_last_validation(trainer))


def _configs(trainer: Any) -> list[Any]:
    is_automatic = trainer.lightning_module.automatic_optimization
    return [config for config in trainer.lr_scheduler_configs if config.reduce_on_plateau and is_automatic]


def _updates(config: Any) -> Any:
    """`ReduceLROnPlateau` counts them as epochs, whatever its interval."""
    return getattr(config.scheduler, "last_epoch", None)


def _is_last_validation(trainer: Any) -> bool:
    """Of this epoch. Where validations go by the clock, any may be."""
    left, interval = trainer.num_training_batches - private.batch_progress(trainer).processed, trainer.val_check_batch
    return bool(trainer.is_last_batch or interval is None or left < interval)
