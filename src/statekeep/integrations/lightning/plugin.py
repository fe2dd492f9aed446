"""`CheckpointIO`."""

import os
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO as LightningCheckpointIO

from statekeep.run.checkpointer import FileCheckpointer


class CheckpointIO(LightningCheckpointIO):
    """Writes Lightning's checkpoints in the statekeep format, and reads both those and its older PyTorch ones.

    `ModelCheckpoint` and `ckpt_path=` work as before. Lightning calls the methods; only `wait` is for you.

    Args:
        background: Write each checkpoint from a copy, while training goes on.
        compression: Compress the checkpoints, losslessly.

    Example:
        ```python
        import lightning
        from statekeep.integrations.lightning import CheckpointIO

        trainer = lightning.Trainer(plugins=[CheckpointIO()])
        ```
    """

    def __init__(self, *, background: bool = True, compression: bool = False) -> None:
        self._checkpointer = FileCheckpointer(background=background, compression=compression)
        self._training_has_ended = False
        self._last_step: object = None

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        """Save a checkpoint. After `teardown`, and until training moves again, it is durable when this returns.

        Args:
            checkpoint: What Lightning wants saved.
            path: A path or a URL.
            storage_options: Must be None. A bucket's settings come from its environment variables.

        Raises:
            TypeError: `storage_options` was given.
            UnsupportedValueError: The checkpoint holds something that statekeep cannot save.
            OSError: This write, or the last one, failed.
        """
        if storage_options is not None:
            raise TypeError("statekeep takes no storage_options. Use the store's environment variables.")
        self._training_has_ended &= self._last_step in (None, checkpoint.get("global_step"))
        self._last_step = checkpoint.get("global_step")
        self._checkpointer.save(checkpoint, path, wait=self._training_has_ended)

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
        return self._checkpointer.load(path, device=map_location)  # type: ignore[no-any-return]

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
        self._training_has_ended, self._last_step = True, None
        self.wait()
