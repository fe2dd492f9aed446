"""Who may look for a checkpoint's file while it is being written, and how they are made to wait for it.

Lightning takes a file to be there once the plug-in returns, so a save waits for its write unless all the code that
learns of it is known not to look. That is so only of `ModelCheckpoint`'s periodic saves, and whoever then asks that
callback for a path waits until the file is there.
"""

import sys
from typing import Any

from statekeep.integrations.lightning import packages, private
from statekeep.run.checkpointer import FileCheckpointer

_PERIODIC_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")
_KNOWN_LOGGERS = ("Logger", "TensorBoardLogger", "MLFlowLogger", "WandbLogger")
"""Their `after_save_checkpoint` does nothing, or asks the callback for its paths."""
_GIVE_PATHS = frozenset(
    {"best_model_path", "last_model_path", "kth_best_model_path", "best_k_models", "dirpath"}
    | {"_last_checkpoint_saved", "state_dict", "to_yaml"}
)


def can_all_wait(save: private.CallbackSave) -> bool:
    """Whether all who learn of this save are known to leave the file alone, or to ask the callback for it."""
    trainer = save.trainer
    return (
        save.hook in _PERIODIC_HOOKS
        and packages.is_lightnings(type(save.callback).__module__)  # Any method of a subclass may look.
        and save.callback.save_last != "link"  # A job that is killed must not leave a link to nothing.
        and all(map(_is_known_logger, trainer.loggers))
        and not (trainer.world_size > 1 and _is_ending(trainer))  # The other ranks do not know of the write.
    )


def _is_known_logger(logger: Any) -> bool:
    hook = getattr(logger.after_save_checkpoint, "__func__", None)
    classes = (getattr(package.loggers, name, None) for package in packages.INSTALLED for name in _KNOWN_LOGGERS)
    return any(cls is not None and hook is cls.after_save_checkpoint for cls in classes)


def _is_ending(trainer: Any) -> bool:
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return bool(
        trainer.should_stop or trainer.global_step == trainer.max_steps or (is_last_epoch and trainer.is_last_batch)
    )


class Guard(packages.Callback):
    """From a trainer's first background save until its training ends, has its files' readers wait for them."""

    def __init__(self, trainer: Any, checkpointer: FileCheckpointer) -> None:
        self._checkpointer = checkpointer
        self._classes = [(callback, type(callback)) for callback in trainer.checkpoint_callbacks]

    @classmethod
    def attach(cls, trainer: Any, checkpointer: FileCheckpointer) -> None:
        if not any(isinstance(callback, cls) for callback in trainer.callbacks):
            # A new list, since Lightning is going through the old one.
            trainer.callbacks = [cls(trainer, checkpointer), *trainer.callbacks]
            for callback in trainer.checkpoint_callbacks:
                callback.__class__ = _waiting(type(callback), checkpointer)

    def _detach(self, trainer: Any) -> None:
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
        for callback, cls in self._classes:
            callback.__class__ = cls

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        self._detach(trainer)
        self._checkpointer.wait()

    def on_exception(self, trainer: Any, *_: Any) -> None:
        self._detach(trainer)
        self._checkpointer.wait_without_raising()


def _waiting(cls: Any, checkpointer: FileCheckpointer) -> type:
    """A subclass of a checkpoint callback's class, which differs only in that it waits."""

    class Waiting(cls):  # type: ignore[misc]
        __slots__ = ()

        def __getattribute__(self, name: str) -> Any:
            if name in _GIVE_PATHS and not private.is_in_model_checkpoint(sys._getframe(1)):
                checkpointer.wait_without_raising()
            return super().__getattribute__(name)

        def file_exists(self, filepath: Any, trainer: Any) -> Any:
            """Lightning asks this to give two checkpoints of one name a version each."""
            checkpointer.wait_without_raising()
            return super().file_exists(filepath, trainer)

        def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
            return object.__new__, (cls,), vars(self)

    # The name is the key of the callback's state in a checkpoint.
    Waiting.__name__, Waiting.__qualname__, Waiting.__module__ = cls.__name__, cls.__qualname__, cls.__module__
    return Waiting
