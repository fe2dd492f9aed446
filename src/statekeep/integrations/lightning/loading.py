"""`load_from_checkpoint`."""

import functools
import os
import sys
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningDataModule, LightningModule

from statekeep.integrations.lightning import private
from statekeep.run.checkpointer import FileCheckpointer

_M = TypeVar("_M", bound=LightningModule | LightningDataModule)

# A file must not be able to choose just any class for `__init__` to call.
_ALLOWED_CLASSES = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)


def load_from_checkpoint(
    cls: type[_M],
    path: str | os.PathLike[str],
    *,
    map_location: Any = None,
    strict: bool | None = None,
    **hyperparameters: Any,
) -> _M:
    """What `cls.load_from_checkpoint(path)` does. That method bypasses plug-ins, so it cannot read our files.

    A class among the stored hyperparameters comes back if it is a module, an optimizer or a scheduler that the program
    has imported. Any other comes as its dotted name, so pass that one as a keyword.

    Args:
        cls: A `LightningModule` or a `LightningDataModule`.
        path: A path or a URL, in any format.
        map_location: The device to move the module to.
        strict: Whether the weights' names must match. By default the module's `strict_loading` decides.
        **hyperparameters: Arguments for `cls`, in place of the stored ones.

    Returns:
        A new instance of `cls`, with the checkpoint's state.

    Raises:
        CheckpointError: The checkpoint is damaged, or cannot be read.
        FileNotFoundError: There is no checkpoint at `path`.

    Example:
        ```python
        import lightning
        from statekeep.integrations.lightning import load_from_checkpoint


        class Net(lightning.LightningModule):
            pass


        sk.save({"state_dict": {}, "pytorch-lightning_version": lightning.__version__}, "last.ckpt", format="statekeep")
        net = load_from_checkpoint(Net, "last.ckpt")
        ```
    """
    stored = FileCheckpointer(background=False, compression=False).load(path, find_class=_find_class)
    checkpoint = private.migrate(stored, str(path))
    checkpoint.setdefault(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}).update(hyperparameters)
    made = private.instantiate(cls, checkpoint, strict, hyperparameters)
    return made if map_location is None else made.to(map_location)  # type: ignore[no-any-return]


def _find_class(dotted_name: str) -> type | None:
    """Looks only in modules that are imported already, and runs no code."""
    parts = dotted_name.split(".")
    for cut in range(1, len(parts)):
        module: Any = sys.modules.get(".".join(parts[:cut]))
        found = functools.reduce(lambda owner, name: getattr(owner, "__dict__", {}).get(name), parts[cut:], module)
        if isinstance(found, type) and issubclass(found, _ALLOWED_CLASSES):
            return found
    return None
