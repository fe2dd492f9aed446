"""The places at which a drill looks into a run."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from statekeep.distributed.group import Group
from statekeep.run.record import Progress
from statekeep.run.settings import Settings
from statekeep.storage.base import Path


class Moment(enum.Enum):
    """What the program has just done, when it reaches a save point."""

    LOOP_START = enum.auto()
    ITEM_END = enum.auto()
    PASS_END = enum.auto()
    """Of an outermost `run.batches`, which then leaves a checkpoint."""
    EPOCH_END = enum.auto()
    HAND_SAVE = enum.auto()
    """It has called `run.save` outside the run's loops."""


class RunView(NamedTuple):
    group: Group
    resumed_step: int | None
    fingerprints: Callable[[], dict[str, int]]
    """A hash of each of this rank's entries, by name. Every rank must call it."""
    wait: Callable[[], None]
    """Until the last save is durable."""


class Observer:
    """This base serves a run outside a drill. Every rank gets the same calls."""

    def adjust(self, settings: Settings) -> Settings:
        """Called when the run is constructed."""
        return settings

    def folder_to_read(self, folder: Path) -> Path:
        """Where `checkpoints`, `best` and `follow` look. `folder` is the one in the adjusted settings."""
        return folder

    def note_entered(self, run: RunView) -> None:
        """The run has resumed, if it had a step."""

    def before_save_point(self, progress: Progress, moment: Moment) -> bool:
        """True asks for a save, which waits for pending gradients as one that `every` asks for does."""
        return False

    def after_save_point(self, progress: Progress, *, has_saved: bool) -> None:
        """Not called if the run exits at this save point."""

    def note_leaving(self, progress: Progress, error: BaseException | None) -> None:
        """The `with` block has ended, and the folder is unlocked."""
