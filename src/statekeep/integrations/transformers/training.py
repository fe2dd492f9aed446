"""One call of `Trainer.train`: where it has come to, and what happens between two of its steps."""

import contextlib
import os
import pathlib
import signal
from collections.abc import Iterator
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState

from statekeep.distributed.group import Group
from statekeep.distributed.transports.torch import default_group
from statekeep.errors import log
from statekeep.integrations.transformers import private
from statekeep.integrations.transformers.folders import OutputFolder, check_whole
from statekeep.integrations.transformers.inexact import warn_of_own_generators
from statekeep.integrations.transformers.model_settings import ModelSettings
from statekeep.integrations.transformers.own_state import OwnState
from statekeep.integrations.transformers.place import Batches, Place
from statekeep.integrations.transformers.resuming import Resume, Start, layout_of, own_state_of_rank, stateful_callbacks
from statekeep.integrations.transformers.saving import TrainerCheckpointer
from statekeep.objects.capture import walk
from statekeep.run.observer import Moment, RunView
from statekeep.run.probe import observer_for_this_process
from statekeep.run.record import Progress
from statekeep.run.settings import Settings
from statekeep.run.signals import lost_ranks
from statekeep.run.signals.catching import StopSignals
from statekeep.run.state.fingerprints import fingerprints_of
from statekeep.snapshot.selection import NameFilter
from statekeep.storage.local.path import LocalPath

_SIGNALS = (signal.SIGTERM,)


class Training(TrainerCallback):
    """Every rank must make the same calls."""

    def __init__(self, trainer: Trainer, trial: Any) -> None:
        self._trainer, self._trial = trainer, trial
        self._group = Group.of(default_group() if trainer.args.world_size > 1 else None, trainer.args.ddp_timeout)
        self._observer, self._signals = observer_for_this_process(), StopSignals(_SIGNALS)
        self._folder: OutputFolder | None = None
        self.resume: Resume | None = None
        self.has_begun = False
        """Whether it has come to its first epoch."""
        self._epoch = self._first_step_of_epoch = self._last_step = 0
        self._moment, self._has_saved_here = Moment.LOOP_START, False
        self._is_extra_save = False
        """Whether the save under way is one that the Trainer's own schedule lacks."""
        self._may_have_been_changed = False

    # Starting and ending.

    @contextlib.contextmanager
    def under_way(self, resume: str | bool | None) -> Iterator[str | None]:
        """Locks the folder. Yields the checkpoint to resume from, which is whole."""
        resume = self._redirect_if_drilled(resume)
        with contextlib.ExitStack() as resources:
            resources.enter_context(self._signals.catching())
            resources.enter_context(lost_ranks.watching(self._group, self._signals))
            self._group.on_leader("lock the output folder", lambda: self._lock(resources))
            self.checkpointer = TrainerCheckpointer(self._trainer, self._group, self._folder)
            resources.callback(self.checkpointer.close)
            resources.callback(setattr, self._signals, "ranks_may_leave", True)
            resources.callback(self._trainer.pop_callback, self)
            checkpoint = self._group.on_leader("choose a checkpoint", lambda: self._choose(resume), str | None)
            self.resume = Resume(self._trainer, checkpoint, self._group.rank) if checkpoint else None
            try:
                yield checkpoint
            except BaseException as error:
                self._note_leaving(error)
                raise
            self._note_leaving(None)
        if self._signals.received:
            raise SystemExit(128 + self._signals.received)

    def _redirect_if_drilled(self, resume: str | bool | None) -> str | bool | None:
        """A drill has a scratch folder stand for the real one, and lets nothing be uploaded."""
        trainer, args = self._trainer, self._trainer.args
        real = LocalPath(str(args.output_dir))
        settings = Settings(folder=real, signals=_SIGNALS, resume="latest" if resume else False)
        if (scratch := self._observer.adjust(settings).folder) is real:
            return resume
        args.output_dir, args.push_to_hub = str(scratch), False
        for callback in trainer.callback_handler.callbacks:
            callback.on_save = lambda *_, **__: None
        if resume in (None, True, False) or any(name.startswith("checkpoint-") for name in scratch.names()):
            return True
        is_of_this_run = LocalPath(str(resume)).parent.canonical() == real.canonical()
        return True if is_of_this_run else resume

    def _lock(self, resources: contextlib.ExitStack) -> None:
        self._folder = OutputFolder(private.output_folder(self._trainer, self._trial))
        resources.callback(self._folder.close)

    def _choose(self, resume: str | bool | None) -> str | None:
        assert self._folder is not None
        if not resume:
            return None
        if resume is not True:
            check_whole(pathlib.Path(resume))
            return os.fspath(resume)
        if (checkpoint := self._folder.newest_whole()) is None:
            log.warning("statekeep: %s has no checkpoint, so training starts afresh", self._trainer.args.output_dir)
        else:
            log.warning("statekeep: resuming from %s", checkpoint)
        return checkpoint

    def _note_leaving(self, error: BaseException | None) -> None:
        if self.has_begun:
            self._observer.note_leaving(self._progress(), error)

    def take_loader(self, loader: Any) -> None:
        args = self._trainer.args
        seed = args.seed if args.data_seed is None else args.data_seed
        self.batches = Batches(loader, seed, (self._group.rank, self._group.size))

    def find_start(self, by_step_count: Start, epochs: int) -> Start:
        self._start, self.has_begun = by_step_count, False
        if self.resume is not None:
            self.resume.find_best()
            self._start = self.resume.find_start(self.batches, by_step_count, epochs)
        self._trainer.pop_callback(self)
        self._own_state = OwnState(self._trainer)
        self._trainer.add_callback(self)  # Last, to put back what the others change as they start.
        return self._start

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        assert self._trainer.model is not None
        self._last_step = step = self._trainer.state.global_step
        self._own_state.note_start()
        self._model_settings = ModelSettings(self._trainer.model)
        if self.resume is not None:
            self.resume.put_back_rank()
            self.resume.put_back(self._own_state, self._model_settings)
        if self._folder is not None:
            self._folder.note_first_step(step)
            warn_of_own_generators(self._trainer)
        self.checkpointer.note_model()
        view = RunView(self._group, step if self.resume else None, self._fingerprints, self.checkpointer.wait_together)
        self._observer.note_entered(view)

    def _fingerprints(self) -> dict[str, int]:
        trainer = self._trainer
        assert trainer.optimizer is not None
        state = {"model": trainer.model, "optimizer": trainer.optimizer.state_dict(), "scheduler": trainer.lr_scheduler}
        return fingerprints_of(walk(state, NameFilter()).tree)

    # The loop.

    def begin_epoch(self, epoch: int) -> None:
        trainer, updates = self._trainer, 0 if self.has_begun else self._start.updates
        if updates and self.resume is not None:  # The callbacks have been told of this epoch's start for a second time.
            self.resume.put_back(self._own_state, self._model_settings)
            trainer.control.should_training_stop = self._start.is_last_epoch
        self._epoch, self._first_step_of_epoch, self.has_begun = epoch, trainer.state.global_step - updates, True

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if not self._trainer.control.should_training_stop:
            self._own_state.note_flags()

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Around the Trainer's logging, evaluating and saving, after a step or at an epoch's end."""
        trainer, step = self._trainer, self._trainer.state.global_step
        self._moment = moment = Moment.EPOCH_END if step == self._last_step else Moment.ITEM_END
        self._last_step, self._has_saved_here = step, False
        yield
        self._accept_changes()
        is_wanted = self._observer.before_save_point(self._progress(), moment)
        is_due, received, has_failed = self._group.maximum(
            is_wanted, self._signals.received or 0, self.checkpointer.has_failed()
        )
        if has_failed:
            self.checkpointer.wait_together()
        if (is_due or received) and not self._has_saved_here:
            self._is_extra_save = True
            private.save_checkpoint(trainer, self._trial)
            trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
            self._is_extra_save = False
            self._accept_changes()
        if received:
            self.checkpointer.wait_together()
            self._signals.note_saved()
            raise SystemExit(128 + received)
        self.checkpointer.reserve_memory()
        self._observer.after_save_point(self._progress(), has_saved=self._has_saved_here)

    def _progress(self) -> Progress:
        finished_epochs = self._epoch + (self._moment is Moment.EPOCH_END)
        return Progress(self._trainer.state.global_step, finished_epochs, self._epoch + 1)

    # Saving.

    def save(self, *, is_read_at_once: bool) -> None:
        trainer, state = self._trainer, self._trainer.state
        folder, name = private.output_folder(trainer, self._trial), f"checkpoint-{state.global_step}"
        if self._trial is None:
            trainer.store_flos()
        if state.best_global_step == state.global_step and not self._is_extra_save:
            state.best_model_checkpoint = os.path.join(folder, name)
        _note_callback_states(trainer)
        of_rank = own_state_of_rank(trainer) if self._group.size > 1 and not trainer.args.save_only_model else {}
        self.checkpointer.save(name, lambda: self._place(of_rank))
        self._has_saved_here = True
        may_be_read = any(map(private.may_read_checkpoints, trainer.callback_handler.callbacks))
        if self._group.maximum(is_read_at_once or may_be_read or trainer.args.push_to_hub)[0]:
            self.checkpointer.wait_together()
            self._may_have_been_changed = True
        if trainer.args.push_to_hub:
            private.push(trainer, os.path.join(folder, name))

    def is_own(self, checkpoint: str) -> bool:
        folder = private.output_folder(self._trainer, self._trial)
        return LocalPath(checkpoint).parent.canonical() == LocalPath(str(folder)).canonical()

    def _accept_changes(self) -> None:
        if self._may_have_been_changed and self._folder is not None:
            self._folder.accept_changes()
        self._may_have_been_changed = False

    def _place(self, of_rank: dict[str, Any]) -> Place:
        trainer, control = self._trainer, self._trainer.control
        loss, last_logged = private.unlogged_loss(trainer)
        callbacks = [(type(each).__name__, each.state().get("attributes", {})) for each in stateful_callbacks(trainer)]
        return Place(
            layout=layout_of(trainer, self.batches),
            epoch=self._epoch,
            updates=trainer.state.global_step - self._first_step_of_epoch,
            has_steps_left=self.batches.has_more() and not control.should_epoch_stop,
            epoch_has_ended=self._moment is Moment.EPOCH_END,
            loader=self.batches.position.state_dict(),
            unlogged_loss=loss,
            last_logged=last_logged,
            callbacks=callbacks,
            own_state=self._own_state.store(),
            model_settings=self._model_settings.changed(),
            of_rank=of_rank,
        )


def _note_callback_states(trainer: Trainer) -> None:
    """In `trainer_state.json`, where the stock Trainer looks for them."""
    stateful: list[Any] = [*stateful_callbacks(trainer), trainer.control]
    trainer.state.stateful_callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks
