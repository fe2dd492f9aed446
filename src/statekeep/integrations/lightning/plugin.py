"""`CheckpointIO`."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from statekeep.errors import UnsupportedValueError, log
from statekeep.integrations.lightning import hyperparameters, packages, private, readers, rebuilding
from statekeep.integrations.lightning.folders import FolderCheckpointer
from statekeep.integrations.torch_files import survives_torch_format
from statekeep.native.manifest import FORMAT_NAME

_STOCK_CLI = (
    "statekeep: Lightning's own LightningCLI gives --ckpt_path to torch.load, which cannot read these checkpoints. "
    "Import LightningCLI from statekeep.integrations.lightning.cli, or from .pl_cli for pytorch_lightning."
)


class CheckpointIO(packages.CheckpointIO):
    """Writes Lightning's checkpoints in the statekeep format, and reads both those and its older PyTorch ones.

    `ModelCheckpoint` and `ckpt_path=` work as before. Lightning calls the methods; only `wait` is for you. Under
    `ModelParallelStrategy`, each rank writes and reads its own shards.

    Args:
        background: Write `ModelCheckpoint`'s periodic checkpoints from a copy, while training goes on. Any other save
            is durable when it returns.
        compression: Compress the checkpoints, losslessly.

    Example:
        ```python
        import lightning
        from statekeep.integrations.lightning import CheckpointIO

        trainer = lightning.Trainer(plugins=[CheckpointIO()])
        ```
    """

    def __init__(self, *, background: bool = True, compression: bool = False) -> None:
        self._checkpointer = FolderCheckpointer(background=background, compression=compression)
        self._background, self._compression = background, compression
        self._has_told_of_cli = False

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        """Save a checkpoint. It is durable when this returns, unless whoever may read it can be made to wait.

        Args:
            checkpoint: What Lightning wants saved.
            path: A path or a URL.
            storage_options: Must be None. A bucket's settings come from its environment variables.

        Raises:
            TypeError: `storage_options` was given.
            UnsupportedValueError: The checkpoint holds something that statekeep cannot save.
            OSError: This write, or the last one, failed.
        """
        refuse_storage_options(storage_options)
        stored = hyperparameters.to_stored(checkpoint)
        with _advice_for_lightning(path):
            self._checkpointer.save(stored, path, wait=not self._make_readers_wait(), format=self._format_for(stored))

    def _make_readers_wait(self) -> bool:
        """False if that cannot be done for the save under way, which must then be durable when it returns."""
        save = private.model_checkpoint_save(sys._getframe()) if self._background else None
        if save is None or not readers.can_all_wait(save):
            return False
        readers.Guard.attach(save.trainer, self._checkpointer)
        return True

    def _format_for(self, checkpoint: dict[str, Any]) -> str:
        """Lightning's own `LightningCLI` gives `--ckpt_path` to `torch.load`, and has no hook for that."""
        if private.is_under_cli_that_reads_checkpoints():
            if not self._compression and survives_torch_format(checkpoint):
                return "torch"
            if not self._has_told_of_cli:
                self._has_told_of_cli = True
                log.warning(_STOCK_CLI)
        return FORMAT_NAME

    def load_checkpoint(
        self, path: str | os.PathLike[str], map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Load a checkpoint of any format, once any write under way has ended.

        Args:
            path: A path or a URL.
            map_location: The device to put the tensors on. By default they are on the CPU.
            weights_only: It makes no difference, since statekeep never runs a file's code.

        Raises:
            TypeError: `map_location` is not a device.
            CheckpointError: The checkpoint is damaged, or cannot be read.
        """
        if not (map_location is None or isinstance(map_location, str | int | torch.device)):
            raise TypeError("map_location must be a device.")
        checkpoint: dict[str, Any] = rebuilding.from_stored(self._checkpointer.load(path, device=map_location))
        return checkpoint

    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Remove a checkpoint, but only once the one that displaces it is durable.

        Args:
            path: A path or a URL.
        """
        self._checkpointer.remove(path)

    def wait(self) -> None:
        """Wait until the last checkpoint is durable.

        Raises:
            OSError: The write failed.
        """
        self._checkpointer.wait()

    def teardown(self) -> None:
        """Wait for the last checkpoint. Lightning calls this when training ends."""
        trainer = private.trainer_tearing_down()
        try:
            self.wait()
        finally:
            # Only rank 0 writes, and any rank may go on to read.
            if self._background and trainer is not None and trainer.state.fn == "fit" and not trainer.interrupted:
                trainer.strategy.barrier()


@contextlib.contextmanager
def _advice_for_lightning(path: object) -> Iterator[None]:
    try:
        yield
    except UnsupportedValueError as error:  # The plug-in has no `exclude`.
        advice = str(error).replace("leave it out with exclude", "remove it in on_save_checkpoint")
        raise UnsupportedValueError(f"{path}: {advice}") from None


# What the strategies need of the plug-in, and users do not.


def refuse_storage_options(storage_options: object) -> None:
    if storage_options is not None:
        raise TypeError("statekeep takes no storage_options. Use the store's environment variables.")


def checkpointer_of(io: CheckpointIO) -> FolderCheckpointer:
    return io._checkpointer  # noqa: SLF001


def save_shards(io: CheckpointIO, checkpoint: dict[str, Any], models: Mapping[Any, Any], path: str) -> None:
    """Every rank must call this."""
    wait = not io._make_readers_wait()  # noqa: SLF001
    with _advice_for_lightning(path):
        checkpointer_of(io).save_shards(hyperparameters.to_stored(checkpoint), models, path, wait=wait)
