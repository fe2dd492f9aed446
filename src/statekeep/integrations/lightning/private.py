"""Everything of Lightning's that statekeep uses and Lightning does not document.

A test fails when a release takes one away: in tests/integrations/lightning/, test_private.py for the calls,
test_readers.py for the stack and test_awkward_resumes.py for the loops, and
tests/ecosystem/test_lightning_configs.py for `LightningCLI`.
"""

import abc
import os
import sys
import tempfile
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from statekeep.integrations.lightning.packages import framework_of, is_lightnings, package_of

_PURPOSE = "load_from_checkpoint"

INSTANTIATOR_KEY, CLASS_KEY = "_instantiator", "_class_path"
"""`LightningCLI` adds these to the hyperparameters: the function that is to make the module, and its class."""
INSTANTIATORS = ("lightning.pytorch.cli.instantiate_module", "pytorch_lightning.cli.instantiate_module")
PAST_HYPERPARAMETER_KEYS = ("hparams", "module_arguments")


def migrate(cls: type, checkpoint: dict[str, Any], path: str) -> dict[str, Any]:
    """Bring a checkpoint from an earlier Lightning up to date."""
    package = package_of(cls)
    with framework_of(package).needed_for(_PURPOSE):
        function = package.utilities.migration.utils._pl_migrate_checkpoint
    return function(checkpoint, checkpoint_path=path)  # type: ignore[no-any-return]


def instantiate(cls: Any, checkpoint: dict[str, Any], strict: bool | None, hyperparameters: dict[str, Any]) -> Any:
    """Make a module or a data module from a checkpoint's hyperparameters, and load its state."""
    package = package_of(cls)
    framework = framework_of(package)
    with framework.needed_for(_PURPOSE):
        function = package.core.saving._load_state
    try:
        return function(cls, checkpoint, strict=strict, **hyperparameters)
    except AssertionError:  # Early versions take no None for `strict`.
        framework.require(_PURPOSE)
        raise


class ReadsHyperparameters(abc.ABC):
    """A base for a `LightningCLI`, which from Lightning 2.6 on gives `--ckpt_path` to `torch.load` for these."""

    config: Any

    @abc.abstractmethod
    def _stored_hyperparameters(self, path: str) -> dict[str, Any] | None:
        """None for a file that Lightning can read by itself."""

    def _parse_ckpt_path(self) -> None:
        parse = super()._parse_ckpt_path  # type: ignore[misc]
        command = self.config.get("subcommand")
        path = command and self.config[command].get("ckpt_path")
        if not path or not os.path.isfile(path) or (stored := self._stored_hyperparameters(os.fspath(path))) is None:
            parse()
            return
        with tempfile.TemporaryDirectory() as folder:
            self.config[command]["ckpt_path"] = stand_in = os.path.join(folder, "hyperparameters.ckpt")
            torch.save({"hyper_parameters": stored}, stand_in)
            parse()
        self.config[command]["ckpt_path"] = path


def batch_progress(trainer: Any) -> Any:
    """How many of this epoch's batches are `ready` (fetched), `processed` (trained on) and `completed` (hooks run)."""
    return trainer.fit_loop.epoch_loop.batch_progress.current


def has_had_last_batch(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._num_ready_batches_reached())


def loader_states(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop.on_save_checkpoint().get("combined_loader", []))


def take_back_batch(checkpoint: dict[str, Any], loaders: list[Any] | None) -> None:
    """Have the checkpoint count no batch that was not processed, and give it these states of the loaders."""
    loop = checkpoint["loops"]["fit_loop"]
    progress = loop["epoch_loop.batch_progress"]
    progress["is_last_batch"] = False
    for counts in (progress["total"], progress["current"]):
        counts["ready"] = counts["started"] = counts["processed"]
    if loaders:
        loop["state_dict"]["combined_loader"] = loaders


def end_restart(trainer: Any) -> None:
    """Lightning updates no plateau scheduler at the end of an epoch while this is set."""
    trainer.fit_loop._restarting = False


def leave_ended_epoch(trainer: Any) -> None:
    """With `max_steps`, a resume from an epoch's end would enter that epoch again, and so count one too many."""
    loop = trainer.fit_loop
    if getattr(loop, "restarted_on_epoch_end", False):  # Lightning 2.4 lacks it.
        loop.epoch_progress.increment_completed()
        loop.on_iteration_done()
        loop.epoch_loop.restarting = False
        loop.epoch_loop.on_iteration_done()


def is_training_average(trainer: Any, name: str) -> bool:
    """Whether a metric is gathered over an epoch's training batches. No checkpoint has the part gathered so far."""
    logged = (metric.meta for metric in trainer.fit_loop.epoch_loop._results.values())
    return any(
        meta.on_epoch and meta.fx != "on_train_epoch_end" and name in (meta.name, meta.forked_name(on_step=False))
        for meta in logged
    )


def writes_to(tensor: torch.Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(tensor) or tensor.is_inference() else tensor._version


# Lightning tells a plug-in nothing of who is calling it, so the stack is asked. If it is not as these functions
# expect, they find nothing, and every save is made in the foreground.


class CallbackSave(NamedTuple):
    trainer: Any
    callback: Any
    hook: str


def model_checkpoint_save(plugin: object) -> CallbackSave | None:
    """The save under way, if a `ModelCheckpoint` makes it and only Lightning's code runs between its hook and here."""
    callback = None
    for frame in _callers(plugin):
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if not is_lightnings(module) or module.endswith(".signal_connector"):
            return None
        if function == "_save_checkpoint" and is_in_model_checkpoint(frame):
            callback = frame.f_locals["self"]
        elif function == "_call_callback_hooks" and callback is not None:
            return CallbackSave(frame.f_locals["trainer"], callback, frame.f_locals["hook_name"])
    return None


def is_in_model_checkpoint(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return is_lightnings(module) and module.endswith(".callbacks.model_checkpoint")


def trainer_tearing_down(plugin: object) -> Any:
    """Or None."""
    for frame in _callers(plugin):
        if frame.f_code.co_name == "_teardown" and frame.f_globals.get("__name__", "").endswith(".trainer.trainer"):
            return frame.f_locals["self"]
    return None


def is_under_cli_that_reads_checkpoints(plugin: object) -> bool:
    """Whether a `LightningCLI` runs the trainer, and would give a `--ckpt_path` to `torch.load`."""
    for frame in _callers(plugin):
        if frame.f_code.co_name == "_run_subcommand" and is_lightnings(frame.f_globals.get("__name__")):
            parse = getattr(frame.f_locals["self"], "_parse_ckpt_path", None)
            return parse is not None and is_lightnings(parse.__module__)
    return False


def _callers(plugin: object) -> Iterator[FrameType]:
    """From the innermost that is neither statekeep's nor a method of the plug-in."""
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_globals.get("__package__") == __package__ or frame.f_locals.get("self") is plugin):
        frame = frame.f_back
    while frame:
        yield frame
        frame = frame.f_back
