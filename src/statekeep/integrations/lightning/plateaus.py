"""The updates of `ReduceLROnPlateau` that Lightning leaves out of a resumed run.

It updates the scheduler after the checkpoint of an epoch's end, and not at all in the epoch that it resumes in.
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
    def __init__(self) -> None:
        self._is_in_epoch = False
        self._ending_epoch: int | None = None

    def note_batch(self) -> None:
        self._is_in_epoch = True

    def end_epoch(self, trainer: Any) -> None:
        if self._is_in_epoch and (configs := _configs(trainer)):
            self._ending_epoch = trainer.current_epoch if private.has_had_last_batch(trainer) else None
            if all(config.monitor in trainer.callback_metrics for config in configs):
                private.end_restart(trainer)
        self._is_in_epoch = False

    def state(self, trainer: Any) -> dict[str, Any] | None:
        if not (configs := _configs(trainer)):
            return None
        metrics = trainer.callback_metrics
        return {
            "metrics": {config.monitor: metrics[config.monitor] for config in configs if config.monitor in metrics},
            "is_in_epoch": self._is_in_epoch,
            "ending_epoch": self._ending_epoch if self._ending_epoch == trainer.current_epoch else None,
        }

    def resume(self, trainer: Any, state: dict[str, Any]) -> None:
        metrics, epoch = state["metrics"], state["ending_epoch"]
        self._is_in_epoch = state["is_in_epoch"]
        for config in _configs(trainer):
            if config.monitor in metrics:
                trainer.callback_metrics.setdefault(config.monitor, metrics[config.monitor])
                if epoch is not None and config.interval == "epoch" and (epoch + 1) % config.frequency == 0:
                    trainer.lightning_module.lr_scheduler_step(config.scheduler, metrics[config.monitor])

    def limits(self, trainer: Any) -> list[str]:
        """The keys of the `LIMITS` that apply to a checkpoint that is saved now."""
        configs = _configs(trainer) if self._is_in_epoch else []
        is_inexact = any(
            config.interval == "step" or private.is_training_average(trainer, config.monitor) or _skips_metric(trainer)
            for config in configs
        )
        return ["plateau"] if is_inexact else []


def _configs(trainer: Any) -> list[Any]:
    is_automatic = trainer.lightning_module.automatic_optimization
    return [config for config in trainer.lr_scheduler_configs if config.reduce_on_plateau and is_automatic]


def _skips_metric(trainer: Any) -> bool:
    """A resume from the end of a batch skips the validation that follows it, and after the last, the epoch's end."""
    batches, interval = private.batch_progress(trainer), trainer.val_check_batch
    left = trainer.num_training_batches - batches.processed
    is_last_validation = isinstance(interval, int) and batches.processed % interval == 0 and left < interval
    return bool(batches.processed > batches.completed and (trainer.is_last_batch or is_last_validation))
