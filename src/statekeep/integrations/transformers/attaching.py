"""`attach`, and what it refuses."""

import functools
import inspect
from typing import Any, TypeVar

import transformers
from transformers import Trainer

from statekeep.adapters.versions import TRANSFORMERS
from statekeep.errors import CheckpointError
from statekeep.integrations.transformers import private
from statekeep.integrations.transformers.hooks import ON_THE_WAY, Hooks

T = TypeVar("T", bound=Trainer)

_SERVED = ("NO", "MULTI_CPU", "MULTI_GPU")


def attach(trainer: T) -> T:
    """Make a Hugging Face `Trainer` checkpoint through statekeep.

    Its `checkpoint-N` folders are then written in the background, whole or not at all, and with checksums. SIGTERM
    saves. `trainer.train(resume_from_checkpoint=True)` goes on exactly from the newest whole one, or starts afresh if
    there is no checkpoint.

    Args:
        trainer: A `Trainer`, or an instance of a subclass, on one process or under DDP.

    Returns:
        The same trainer.

    Raises:
        CheckpointError: The trainer uses something that statekeep cannot serve, such as DeepSpeed or FSDP, or this
            version of Transformers lacks a method that statekeep needs.
        TypeError: `trainer` is no `Trainer`.

    Example:
        ```python
        trainer = attach(Trainer(model, TrainingArguments("out"), train_dataset=dataset))
        trainer.train(resume_from_checkpoint=True)
        ```
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach takes a Trainer of Transformers, not a {type(trainer).__name__}.")
    if isinstance(trainer, Hooks):
        return trainer
    if missing := private.missing_hooks():
        TRANSFORMERS.require("attach")
        raise CheckpointError(
            f"attach needs what Transformers {transformers.__version__} no longer has: {', '.join(missing)}. Upgrade "
            f"statekeep, or install an earlier transformers, from {TRANSFORMERS.oldest} on."
        )
    if reason := _unserved_setting(trainer) or _replaced_method(trainer):
        raise CheckpointError(
            f"statekeep cannot checkpoint this trainer: {reason}. Leave attach out to train as before."
        )
    cls: type = type(trainer)
    trainer.__class__ = _with_hooks(cls)
    return trainer


def _unserved_setting(trainer: Trainer) -> str | None:
    args, kind = trainer.args, trainer.accelerator.distributed_type
    if trainer.is_deepspeed_enabled or args.deepspeed:
        return "it uses DeepSpeed, which keeps the optimizer's state itself"
    if trainer.is_fsdp_enabled or args.fsdp or trainer.is_distributed_loading_by_transformers:
        return "its model is sharded over the processes, and only DDP is served"
    if kind.name not in _SERVED:
        return f"it runs under {kind.name}, and only one process or DDP is served"
    if args.save_on_each_node and args.world_size > 1:
        return "it has save_on_each_node=True, and statekeep needs one folder that all processes share"
    return None


def _replaced_method(trainer: Trainer) -> str | None:
    for name in ON_THE_WAY:
        if name in vars(trainer):
            return f"its {name} has been replaced on the object"
        for cls in type(trainer).__mro__:
            if cls is not Trainer and name in vars(cls) and not _calls_super(vars(cls)[name]):
                return f"{cls.__name__}.{name} does not call super().{name}"
    return None


def _calls_super(method: Any) -> bool:
    return "super" in getattr(getattr(inspect.unwrap(method), "__code__", None), "co_names", ())


@functools.cache
def _with_hooks(cls: type) -> type:
    """It keeps the name, which model cards and loggers record."""
    bases = (Hooks,) if cls is Trainer else (cls, Hooks)
    return type(cls.__name__, bases, {"__module__": cls.__module__, "__doc__": cls.__doc__})
