"""Everything of Lightning's that statekeep uses and Lightning does not document.

A test fails when a release takes one away: in tests/integrations/lightning/, test_private.py for the calls,
test_readers.py for the stack, test_awkward_resumes.py and test_save_points.py for the loops;
tests/distributed/test_lightning_ranks.py for the strategies, and
tests/ecosystem/test_lightning_configs.py for `LightningCLI`.
"""

import abc
import os
import sys
import tempfile
from collections.abc import Iterator
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch

from statekeep.integrations.lightning.packages import INSTALLED, framework_of, is_lightnings, package_of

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


def is_in_batch(trainer: Any) -> bool:
    """From when the loader gives a batch until it has been trained on. It is `ready` only once it is on the device."""
    batches, fetcher = batch_progress(trainer), trainer.fit_loop._data_fetcher
    read_ahead = getattr(fetcher, "batches", None)  # A step that takes `dataloader_iter` fetches for itself.
    is_on_its_way = read_ahead is not None and fetcher.fetched - len(read_ahead) == batches.ready + 1
    return bool(batches.ready > batches.processed or is_on_its_way)


def is_starting_epoch(trainer: Any) -> bool:
    """Meanwhile the counts of batches are still those of the epoch before."""
    epochs = trainer.fit_loop.epoch_progress.total
    return bool(epochs.ready > epochs.started)


def is_ending_epoch(trainer: Any) -> bool:
    epochs = trainer.fit_loop.epoch_progress.total
    return bool(epochs.processed > epochs.completed)


def has_stepped(trainer: Any) -> bool:
    """Whether the latest batch ends an accumulation."""
    return not trainer.fit_loop.epoch_loop._should_accumulate()


def is_validation_owed(trainer: Any) -> bool:
    """Whether a validation follows the batch that has just been trained on, and its end is not being announced."""
    loop = trainer.fit_loop
    if is_in_batch(trainer) or trainer.lightning_module._current_fx_name == "on_validation_end":
        return False
    return bool(trainer.validating or loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def saves_on_requeue(trainer: Any) -> bool:
    """Slurm's signal is answered with a save at once, wherever training is."""
    return bool(getattr(trainer._accelerator_connector.cluster_environment, "auto_requeue", False))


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


def clear_batch_counts(checkpoint: dict[str, Any]) -> None:
    """Or a resume from the start of an epoch would take the last epoch's batches for this one's, and skip it."""
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    progress["is_last_batch"], progress["current"] = False, dict.fromkeys(progress["current"], 0)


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


def kind_of_metric(trainer: Any, name: str, interval: str) -> Literal["training step", "training average", "other"]:
    """One that is logged both ways has the step's value after a step, and the average after an epoch."""
    for meta in (metric.meta for metric in trainer.fit_loop.epoch_loop._results.values()):
        if meta.fx != "on_train_epoch_end":
            if name == meta.name and meta.on_step and interval == "step":
                return "training step"
            if meta.on_epoch and name in (meta.name, meta.forked_name(on_step=False)):
                return "training average"
            if name == meta.forked_name(on_step=True):
                return "training step"
    return "other"


def writes_to(tensor: torch.Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(tensor) or tensor.is_inference() else tensor._version


def stored_loader_states(checkpoint: dict[str, Any]) -> list[Any]:
    """The checkpoint's own list, if it has one."""
    loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    return loop.get("combined_loader", [])  # type: ignore[no-any-return]


def plugin_of(strategy: Any) -> Any:
    """Its public property makes a default one, or raises."""
    return getattr(strategy, "_checkpoint_io", None)


def set_plugin(strategy: Any, plugin: Any) -> None:
    strategy._checkpoint_io = plugin


def saves_shards(strategy: Any) -> bool:
    return bool(strategy._save_distributed_checkpoint)


def state_dicts_of(strategy: Any, state: dict[Any, Any], filters: dict[str, Any]) -> dict[Any, Any]:
    """What Fabric makes of a state before it saves it."""
    return strategy._convert_stateful_objects_in_state(state, filter=filters)  # type: ignore[no-any-return]


def is_lightnings_folder(path: str) -> bool:
    """Whether a strategy's own code wrote this sharded checkpoint. The second name is DeepSpeed's."""
    return any(os.path.isfile(os.path.join(path, name)) for name in ("meta.pt", "zero_to_fp32.py"))


# Lightning tells a plug-in nothing of who is calling it, nor even of its trainer, so the stack is asked. If it is not
# as these functions expect, they find nothing, and every save is made in the foreground.

_PASSES_SAVE_ON = ("strategies.", "trainer.trainer", "trainer.call", "callbacks.model_checkpoint")


class CallbackSave(NamedTuple):
    trainer: Any
    callback: Any
    hook: str


def model_checkpoint_save(caller: FrameType) -> CallbackSave | None:
    """The save under way, if a `ModelCheckpoint`'s hook makes it and each caller since only passes it on."""
    callback = None
    for frame in _outwards(caller):
        is_ours = frame.f_globals.get("__package__") == __package__
        if not (is_ours or _place_in_lightning(frame).startswith(_PASSES_SAVE_ON)):
            return None
        if frame.f_code.co_name == "_save_checkpoint" and is_in_model_checkpoint(frame):
            callback = frame.f_locals["self"]
        elif frame.f_code.co_name == "_call_callback_hooks" and callback is not None:
            return CallbackSave(frame.f_locals["trainer"], callback, frame.f_locals["hook_name"])
    return None


def is_in_model_checkpoint(frame: FrameType) -> bool:
    return _place_in_lightning(frame) == "callbacks.model_checkpoint"


def trainer_tearing_down() -> Any:
    """Or None."""
    return _caller_of("trainer.trainer", "_teardown")


def is_under_cli_that_reads_checkpoints() -> bool:
    """Whether a `LightningCLI` runs the trainer, and would give a `--ckpt_path` to `torch.load`."""
    parse = getattr(_caller_of("cli", "_run_subcommand"), "_parse_ckpt_path", None)
    return parse is not None and is_lightnings(parse.__module__)


def _caller_of(place: str, method: str) -> Any:
    """The object whose method of this name, in this module of Lightning's, is under way. Or None."""
    for frame in _outwards(sys._getframe()):
        if frame.f_code.co_name == method and _place_in_lightning(frame) == place:
            return frame.f_locals["self"]
    return None


def _place_in_lightning(frame: FrameType) -> str:
    """The name of a frame's module within either package, or "" for other code."""
    module = str(frame.f_globals.get("__name__"))
    prefixes = (f"{package.__name__}." for package in INSTALLED)
    return next((module.removeprefix(prefix) for prefix in prefixes if module.startswith(prefix)), "")


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
