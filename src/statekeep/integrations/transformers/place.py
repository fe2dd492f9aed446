"""Where training stood at a save, and the batches from there on."""

import dataclasses
import io
import pathlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from statekeep.adapters import table as adapters
from statekeep.adapters.generators import SEED_COUNT
from statekeep.api.load import load
from statekeep.api.save import save
from statekeep.integrations.transformers.own_state import Stored
from statekeep.run.data import resumable
from statekeep.run.data.resumable import Resumable
from statekeep.run.data.stream import warn_of_another_order


@dataclasses.dataclass
class Place:
    """What one rank needs for an exact resume, and the Trainer's own files lack."""

    layout: dict[str, int | None]
    """What decides how many batches make a step, and how many steps an epoch."""
    epoch: int
    updates: int
    """How many of that epoch's steps are done."""
    has_steps_left: bool
    """Whether the epoch has any."""
    epoch_has_ended: bool
    """Whether the Trainer has done what it does at an epoch's end."""
    loader: dict[str, Any]
    unlogged_loss: float
    last_logged: int
    callbacks: list[tuple[str, dict[str, Any]]]
    """Those that are `ExportableState`: each one's class and attributes."""
    own_state: dict[str, Stored]
    model_settings: dict[str, bool | float]
    of_rank: dict[str, Any] = dataclasses.field(default_factory=dict)
    """How its model and optimizer differ from rank 0's, and how its DDP wrapper stands."""

    @staticmethod
    def file_name(rank: int) -> str:
        return f"statekeep_place_{rank}.safetensors"

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        save(vars(self), file)
        return file.getvalue()

    @classmethod
    def read(cls, checkpoint: str, rank: int) -> "Place | None":
        file = pathlib.Path(checkpoint, cls.file_name(rank))
        return cls(**load(file)) if file.is_file() else None


class Batches:
    """What the Trainer reads in place of its loader. It can start at any batch."""

    def __init__(self, loader: Any, seed: int, ranks: tuple[int, int]) -> None:
        self._loader, adapted = loader, adapters.as_loader(loader)
        self.length = adapted.length()
        self.position: Resumable[Any] = resumable.wrapping(adapted, [seed] * SEED_COUNT, ranks)
        self._epoch = 0
        self._is_to_be_checked = False

    def restore(self, state: dict[str, Any]) -> None:
        self.position.load_state_dict(state)
        self._is_to_be_checked = True

    def go_to(self, epoch: int, batch: int) -> None:
        self.position.epoch, self.position.position = epoch, batch

    def has_more(self) -> bool:
        """In this epoch. Of a stream, that is known only once it has ended."""
        return self.position.epoch == self._epoch and self.position.position != self.length

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if self.position.epoch < epoch:
            self.position.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        if self.position.epoch > self._epoch:  # A stream had ended in the step that was saved.
            return iter(())
        if not self.position.position:
            self._draw_as_the_loader_would()
        elif self._is_to_be_checked:
            self._check_last_batch()
        self._is_to_be_checked = False
        return resumable.rest_of_pass(self.position)

    def _check_last_batch(self) -> None:
        generators = adapters.generator_states()
        is_the_same = resumable.catch_up(self.position)
        adapters.set_generator_states(generators)
        if not is_the_same:
            warn_of_another_order(
                "The last batch before the save, loaded again, is another. The data or the seed has probably changed, "
                "or the dataset or the collator draws from a generator of its own."
            )

    def _draw_as_the_loader_would(self) -> None:
        """A `DataLoader` draws a seed for new workers. So dropout gets the numbers that it gets in a stock Trainer."""
        loader = self._loader
        is_loader = isinstance(loader, DataLoader)
        if is_loader and loader.generator is None and not (loader.persistent_workers and self._epoch):
            torch.empty((), dtype=torch.int64).random_()
