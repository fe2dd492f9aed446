"""Take a Trainer back to where a checkpoint was saved."""

import os
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import EarlyStoppingCallback, Trainer, TrainerState
from transformers.trainer_callback import ExportableState

from statekeep.adapters.torch.ddp.records import wrappers_in
from statekeep.api.load import restore
from statekeep.api.trainable import trainable
from statekeep.errors import MismatchError, printable, warn
from statekeep.formats.huggingface import TRAINER_STATE
from statekeep.integrations import ranks
from statekeep.integrations.transformers import private
from statekeep.integrations.transformers.folders import TRAINED_PART
from statekeep.integrations.transformers.inexact import has_adalora, warn_of_missing_files, warn_of_trl_state
from statekeep.integrations.transformers.model_settings import ModelSettings
from statekeep.integrations.transformers.own_state import OwnState
from statekeep.integrations.transformers.place import Batches, Place
from statekeep.native import file_sums


class Start(NamedTuple):
    epoch: int
    updates: int
    """How many of that epoch's steps are done."""
    has_steps_left: bool = True
    """If not, what is left of the epoch is what the Trainer does at its end."""
    is_last_epoch: bool = False


def stateful_callbacks(trainer: Trainer) -> list[Any]:
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, ExportableState)]


def layout_of(trainer: Trainer, batches: Batches) -> dict[str, int | None]:
    args = trainer.args
    return {
        "number of processes": args.world_size,
        "batch size": trainer.state.train_batch_size if args.auto_find_batch_size else args.train_batch_size,
        "gradient accumulation": args.gradient_accumulation_steps,
        "number of batches in an epoch": batches.length,
    }


def own_state_of_rank(trainer: Trainer) -> ranks.Own:
    """Every rank must call this."""
    return ranks.own_state(_replica(trainer))


def _replica(trainer: Any) -> ranks.Replica:
    return ranks.Replica({"model": trainer.model}, {"optimizer": trainer.optimizer}, wrappers_in(trainer.model_wrapped))


class Resume:
    """Making one reads this rank's place. A checkpoint of the stock Trainer has none."""

    def __init__(self, trainer: Trainer, checkpoint: str, rank: int) -> None:
        self._trainer, self.checkpoint = trainer, checkpoint
        self._place = Place.read(checkpoint, rank) or Place.read(checkpoint, 0)
        warn_of_missing_files(trainer, checkpoint)

    def find_best(self) -> None:
        """The checkpoint names the best one by a path, and its folder may have been moved or copied since."""
        best = TrainerState.load_from_json(os.path.join(self.checkpoint, TRAINER_STATE)).best_model_checkpoint
        beside = pathlib.Path(self.checkpoint).parent / pathlib.Path(best).name if best else None
        if beside is not None and beside.is_dir():
            self._trainer.state.best_model_checkpoint = str(beside)

    def find_start(self, batches: Batches, by_step_count: Start, epochs: int) -> Start:
        """This also moves `batches` there. `by_step_count` is where the stock Trainer would start."""
        trainer, place = self._trainer, self._place
        self._put_back_callbacks()
        if place is None:
            warn_of_trl_state(trainer)
        is_over = trainer.state.global_step >= trainer.state.max_steps or _has_stopped_early(trainer)
        if place is None or trainer.args.ignore_data_skip or not self._fits(place, batches):
            epoch, updates = by_step_count[:2]
            batches.go_to(epoch, updates * trainer.args.gradient_accumulation_steps)
            return Start(max(epoch, epochs), 0) if is_over else by_step_count
        try:
            batches.restore(place.loader)
        except MismatchError as error:
            raise MismatchError(f"{error} With ignore_data_skip=True, the Trainer starts the epoch again.") from None
        if place.has_steps_left and not is_over:
            return Start(place.epoch, place.updates)
        if place.epoch_has_ended:
            return Start(max(place.epoch + 1, epochs * is_over), 0)
        return Start(place.epoch, place.updates, has_steps_left=False, is_last_epoch=is_over)

    def _fits(self, place: Place, batches: Batches) -> bool:
        for what, now in layout_of(self._trainer, batches).items():
            if (then := place.layout.get(what)) != now:
                warn(
                    f"The {what} was {printable(then)} when {self.checkpoint} was saved, and is now {now}. Training "
                    "goes on from the same step, but some samples may be repeated and others left out."
                )
                return False
        return True

    def put_back_rank(self) -> None:
        """Every rank must call this, once."""
        if (place := self._place) is not None:
            ranks.check_count([place.of_rank] * (place.layout.get("number of processes") or 1), self.checkpoint)
        if ranks.count() > 1 and (size := self._trainer.args.world_size) > 1:
            own = place.of_rank if place is not None and place.layout.get("number of processes") == size else {}
            ranks.put_back(own, _replica(self._trainer))

    def put_back(self, own_state: OwnState, model_settings: ModelSettings) -> None:
        """What the Trainer and its callbacks may have changed since they started again."""
        trainer = self._trainer
        private.load_generators(trainer, self.checkpoint)
        self._put_back_callbacks()
        trainer.control.should_save = False
        if self._place is not None:
            private.set_unlogged_loss(trainer, self._place.unlogged_loss, self._place.last_logged)
            own_state.put_back(self._place.own_state)
            model_settings.put_back(self._place.model_settings)

    def _put_back_callbacks(self) -> None:
        """Only what they have counted. Their arguments are the program's to change."""
        stored = list(self._place.callbacks) if self._place else []
        for callback in stateful_callbacks(self._trainer):
            names = [name for name, _ in stored]
            if (name := type(callback).__name__) in names:
                for attribute, value in stored.pop(names.index(name))[1].items():
                    setattr(callback, attribute, value)


def restore_model(trainer: Trainer, checkpoint: str, load_as_stock: Callable[[], None]) -> None:
    """The stock Trainer passes over weights that the file has under other names, as it has those of experts."""
    if private.has_ordinary_weights(trainer):
        restore(trainer.model, pathlib.Path(checkpoint), root="model")
        return
    has_trained_part = os.path.isfile(trained_part := os.path.join(checkpoint, TRAINED_PART))
    if not (has_trained_part and has_adalora(trainer)):  # Its adapter's file is cut down to the ranks in use.
        load_as_stock()
    if has_trained_part:
        try:
            restore(trainable(trainer.model), trained_part)
        except MismatchError as error:
            raise MismatchError(
                f"{checkpoint} was saved from another model than this. Load the same base, and seed any new layer. To "
                f"go on with the adapter alone, delete {TRAINED_PART} and {file_sums.LIST} there.\n{error}"
            ) from None


def _has_stopped_early(trainer: Trainer) -> bool:
    """Any other callback that stops training may mean only to pause it, as one for a time limit does."""
    return any(
        isinstance(callback, EarlyStoppingCallback)
        and callback.early_stopping_patience_counter >= max(1, callback.early_stopping_patience)
        for callback in trainer.callback_handler.callbacks
    )
