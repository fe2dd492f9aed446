"""statekeep for Lightning: `Trainer(plugins=[CheckpointIO()], callbacks=[Generators()])`."""

import functools
import os
import sys
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.core.saving import _load_state
from lightning.pytorch.plugins.io import CheckpointIO as _LightningIO
from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint

from statekeep.api import reading, staging, writing
from statekeep.distributed.group import Group, default_group
from statekeep.frameworks import generators
from statekeep.frameworks.building import Builder
from statekeep.state.tree import Snapshot
from statekeep.state.values import Tagged
from statekeep.storage import as_path, locate

__all__ = ["CheckpointIO", "Generators", "load_from_checkpoint"]

_M = TypeVar("_M", bound=LightningModule | LightningDataModule)
_Path = str | os.PathLike[str]


class CheckpointIO(_LightningIO):
    """Writes Lightning's checkpoints in the statekeep format, and reads those and its older PyTorch ones."""

    def __init__(self, *, background: bool = True, compression: bool = False) -> None:
        self._background, self._compression = background, compression
        self._write: Future[None] | None = None
        self._idle = False
        self._last_step: object = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_write": None}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: _Path, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("statekeep takes no storage_options. Use the store's environment variables.")
        self.wait()
        # After `teardown` the program expects the file when the call returns, until training moves again.
        self._idle &= self._last_step in (None, checkpoint.get("global_step"))
        self._last_step = checkpoint.get("global_step")
        background = self._background and not self._idle
        self._write = writing.save(
            checkpoint, path, format="statekeep", compression=self._compression, background=background
        )

    def load_checkpoint(
        self, path: _Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """`weights_only` makes no difference: statekeep never runs a file's code."""
        self.wait()
        return _load(path, map_location, Builder)

    def remove_checkpoint(self, path: _Path) -> None:
        """The old file goes only once the one that displaces it is durable."""
        place, earlier = as_path(locate(path), "Removing a checkpoint"), self._write
        if earlier is None:
            place.remove()
            return

        def remove() -> None:
            earlier.result()
            place.remove()

        with staging.stager.lock:
            self._write = staging.stager.submit(remove)

    def wait(self) -> None:
        """Wait until the last checkpoint is durable, and raise its error."""
        write, self._write = self._write, None
        if write is not None:
            write.result()

    def teardown(self) -> None:
        self._idle, self._last_step = True, None
        self.wait()


def _load(path: _Path, map_location: Any, builder: type[Builder]) -> dict[str, Any]:
    if not (map_location is None or isinstance(map_location, str | int | torch.device)):
        raise TypeError("map_location must be a device.")

    def build(stored: Snapshot) -> dict[str, Any]:
        stored.check()
        return reading.built(stored.tree, builder(stored.source, device=map_location))  # type: ignore[no-any-return]

    staging.stager.wait()
    return reading.read_with(locate(path), Group(), build)


class _WithLayerClasses(Builder):
    """A hyperparameter such as `torch.nn.GELU` comes back as the class, if the program has imported it.

    Only modules, optimizers and schedulers do: the file must not choose any class at all for `__init__` to call.
    """

    def _plain(self, value: Any) -> Any:
        if type(value) is Tagged and value.tag == "class":
            parts = str(value.value).split(".")
            for cut in range(1, len(parts)):
                start: Any = sys.modules.get(".".join(parts[:cut]))
                found = functools.reduce(lambda at, name: getattr(at, "__dict__", {}).get(name), parts[cut:], start)
                allowed = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
                if isinstance(found, type) and issubclass(found, allowed):
                    return found
        return super()._plain(value)


def load_from_checkpoint(
    cls: type[_M],
    path: _Path,
    *,
    map_location: Any = None,
    strict: bool | None = None,
    **hyperparameters: Any,
) -> _M:
    """What `cls.load_from_checkpoint(path)` does; Lightning's own bypasses plug-ins."""
    checkpoint = _pl_migrate_checkpoint(_load(path, None, _WithLayerClasses), checkpoint_path=str(path))
    checkpoint.setdefault(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}).update(hyperparameters)
    made: Any = _load_state(cls, checkpoint, strict=strict, **hyperparameters)  # type: ignore[arg-type]
    return made if map_location is None else made.to(map_location)  # type: ignore[no-any-return]


class Generators(Callback):
    """Saves the global random generators with each checkpoint.

    A resumed Lightning run may skip or repeat a validation, so what happens between two training batches is
    kept out of the generators' stream.
    """

    def __init__(self) -> None:
        self._held: dict[str, Any] | None = None

    def _release(self) -> None:
        if self._held is not None:
            generators.set_global_states(self._held)
        self._held = None

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._held = generators.global_states()

    def on_train_epoch_start(self, *_: Any, **__: Any) -> None:
        self._release()

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._release()

    def teardown(self, *_: Any, **__: Any) -> None:
        self._held = None

    def state_dict(self) -> dict[str, Any]:
        states = [self._held or generators.global_states()]
        group: Any = default_group()
        if group is not None:  # Every rank is asked, and only rank 0's answer is written.
            states *= group.size()
            torch.distributed.all_gather_object(states, states[0])
        return {"ranks": states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        group: Any = default_group()
        rank = 0 if group is None else group.rank()
        self._held = state_dict["ranks"][rank] if rank < len(state_dict["ranks"]) else None
