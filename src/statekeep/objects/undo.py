"""Put the target back as it was if a model's own loading code raises an error.

Such models are loaded before any other object is, so only they and the arrays that were read in place have changed.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import cast

from statekeep.adapters.base import Backup
from statekeep.objects.updates import Update
from statekeep.snapshot import transfer
from statekeep.snapshot.arrays import Array, LivePiece
from statekeep.snapshot.boxes import Box

MOST_TO_BACK_UP = 1 << 30


class Undo:
    def __init__(self) -> None:
        self.in_place: dict[str, Sequence[LivePiece]] = {}
        """The target's own memory that is to be read into, by name."""
        self._models: list[tuple[Update, Backup, str]] = []
        self._steps: list[Callable[[], None]] | None = None
        """None unless there is a backup."""

    def guard(self, update: Update, backup: Backup, prefix: str) -> Update:
        """Returns the update to use in this one's place. `prefix` starts the names of the model's entries."""
        once = update._replace(apply=functools.cache(update.apply))
        self._models.append((once, backup, prefix))
        return once

    def back_up(self) -> None:
        """Call this before any array is read."""
        if not self._models or not all(backup.is_possible for _, backup, _ in self._models):
            return
        prefixes = tuple(prefix for _, _, prefix in self._models)
        outside = (pieces for name, pieces in self.in_place.items() if not name.startswith(prefixes))
        pieces = [piece for found in outside for piece in found if _nbytes(piece)]
        if sum(map(_nbytes, pieces)) + sum(backup.nbytes for _, backup, _ in self._models) <= MOST_TO_BACK_UP:
            self._steps = [*(backup.take() for _, backup, _ in self._models), *map(_back_up, pieces)]

    def load_models(self) -> None:
        """Their error is raised as it is, since the program may expect it."""
        try:
            for update, _, _ in self._models:
                update.apply()
        except Exception as error:
            for put_back in self._steps or ():
                put_back()
            if sys.version_info >= (3, 11):
                outcome = "may be partly filled" if self._steps is None else "was put back as it was"
                error.add_note(
                    f"This came from a model's load_state_dict, which statekeep called. The target {outcome}."
                )
            raise
        finally:
            self._steps = None


def _nbytes(piece: LivePiece) -> int:
    return Box.whole(piece.shape).size * piece.dtype.itemsize


def _back_up(piece: LivePiece) -> Callable[[], None]:
    (array,) = Array(piece.dtype, piece.shape, (piece,)).pieces_as_arrays()
    earlier, target = Array.of(array.numpy()), cast("LivePiece", array.pieces[0])
    return lambda: transfer.fill([(earlier, target)])
