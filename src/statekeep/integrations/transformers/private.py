"""Everything of Transformers' that statekeep uses and Transformers does not document.

tests/ecosystem/test_trainer_attaching.py fails when a release takes one away.
"""

import inspect
from typing import Any

from transformers import PreTrainedModel, Trainer, TrainerCallback, core_model_loading, modeling_utils

METHODS = {
    "_evaluate": ["trial", "ignore_keys_for_eval", "skip_scheduler"],
    "_finalize_training": [],
    "_get_output_dir": ["trial"],
    "_init_training_state": ["max_steps", "num_update_steps_per_epoch", "num_train_epochs", "resume_from_checkpoint"],
    "_load_best_model": [],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_rng_state": ["checkpoint"],
    "_maybe_log_save_evaluate": [],
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_run_epoch": ["model", "epoch", "train_dataloader"],
    "_save_checkpoint": ["model", "trial"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_save_rng_state": ["output_dir"],
    "_save_scaler": ["output_dir"],
    "get_resumed_dataloader": ["dataloader", "num_batches"],
    "set_initial_training_values": ["args", "dataloader"],
}
"""The Trainer's methods that are overridden or called, each with the parameters that it must begin with."""

_FUNCTIONS = {"remove_tied_weights_from_state_dict": modeling_utils, "revert_weight_conversion": core_model_loading}

_UPLOAD_SWITCHES = {
    "WandbCallback": lambda callback: callback._log_model == "checkpoint",
    "MLflowCallback": lambda callback: callback._log_artifacts,
    "TrackioCallback": lambda _: False,
}


def missing_hooks() -> list[str]:
    def begins_with(method: Any, parameters: list[str]) -> bool:
        return callable(method) and list(inspect.signature(method).parameters)[1 : 1 + len(parameters)] == parameters

    methods = [name for name, parameters in METHODS.items() if not begins_with(getattr(Trainer, name, 0), parameters)]
    return methods + [name for name, module in _FUNCTIONS.items() if not hasattr(module, name)]


def is_stock(trainer: Trainer, *methods: str) -> bool:
    return all(getattr(getattr(trainer, name), "__func__", None) is getattr(Trainer, name) for name in methods)


def output_folder(trainer: Trainer, trial: Any) -> str:
    return trainer._get_output_dir(trial)


def has_ordinary_weights(trainer: Trainer) -> bool:
    """Whether the model is a Transformers one, whose file holds its own tensors and nothing else."""
    model = trainer.model
    is_special = getattr(model, "hf_quantizer", None) is not None or getattr(model, "_hf_peft_config_loaded", False)
    return isinstance(model, PreTrainedModel) and not is_special and is_stock(trainer, "save_model", "_save")


def weights_as_published(trainer: Trainer) -> dict[str, Any] | None:
    """What the Trainer would put in `model.safetensors`. None if only the model knows how to write that."""
    model: Any = trainer.model
    if not has_ordinary_weights(trainer):
        is_plain = not any(hasattr(module, "save_pretrained") for module in (model, getattr(model, "_orig_mod", None)))
        return dict(model.state_dict()) if is_plain and is_stock(trainer, "save_model", "_save") else None
    if type(model).save_pretrained is not PreTrainedModel.save_pretrained:
        return None
    unsaved = model._keys_to_ignore_on_save or ()
    weights = {name: value for name, value in model.state_dict().items() if name not in unsaved}
    weights = modeling_utils.remove_tied_weights_from_state_dict(weights, model)
    return dict(core_model_loading.revert_weight_conversion(model, weights))


def save_model(trainer: Trainer, folder: str) -> None:
    trainer.save_model(folder, _internal_call=True)


def save_optimizer_and_scheduler(trainer: Trainer, folder: str) -> None:
    trainer._save_optimizer_and_scheduler(folder)


def saves_optimizer_as_stock(trainer: Trainer) -> bool:
    return is_stock(trainer, "_save_optimizer_and_scheduler")


def save_scaler(trainer: Trainer, folder: str) -> None:
    trainer._save_scaler(folder)


def save_generators(trainer: Trainer, folder: str) -> None:
    trainer._save_rng_state(folder)


def load_generators(trainer: Trainer, folder: str) -> None:
    Trainer._load_rng_state(trainer, folder)


def save_checkpoint(trainer: Trainer, trial: Any) -> None:
    trainer._save_checkpoint(trainer.model_wrapped, trial)


def push(trainer: Trainer, checkpoint: str) -> None:
    trainer._push_from_checkpoint(checkpoint)


def unlogged_loss(trainer: Trainer) -> tuple[float, int]:
    """The sum of the losses since the last log line, and that line's step."""
    return trainer._tr_loss.item(), trainer._globalstep_last_logged


def set_unlogged_loss(trainer: Trainer, loss: float, last_logged: int) -> None:
    trainer._tr_loss.fill_(loss)
    trainer._globalstep_last_logged = last_logged
    trainer._total_loss_scalar = -loss  # The mean at the end is over this launch's steps alone.


def may_read_checkpoints(callback: TrainerCallback) -> bool:
    """Whether it does anything on a save. Some of Transformers' own do only if they are told to upload."""
    if (method := getattr(callback.on_save, "__func__", None)) is TrainerCallback.on_save:
        return False
    is_built_in = method is not None and method.__module__.startswith("transformers.")
    switch = _UPLOAD_SWITCHES.get(type(callback).__name__) if is_built_in else None
    try:
        return switch is None or bool(switch(callback))  # type: ignore[no-untyped-call]
    except AttributeError:  # It is set up on rank 0 alone.
        return False
