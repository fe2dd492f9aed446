"""The loaders that `run.batches` has been given, and where the next pass over one starts."""

import enum
from collections.abc import Iterable
from typing import Any, TypeVar

from statekeep.distributed.group import Group
from statekeep.run import loader as loaders
from statekeep.run.loader import Resumable
from statekeep.run.record import LoopAddress, Progress, RankRecord

T = TypeVar("T")

_WRAPPERS_KEPT = 4


class Start(enum.Enum):
    NEW_PASS = enum.auto()
    REST_OF_PASS = enum.auto()
    AFTER_PASS = enum.auto()
    """The step was saved in this loop, after its pass had ended."""


class Passes:
    def __init__(self, group: Group, saved: RankRecord | None) -> None:
        self._group = group
        self._wrappers: dict[int, Resumable[Any]] = {}
        self._current: Resumable[Any] | None = None
        self._saved_state = saved.loader if saved else None
        """The resumed step's loader state, until a loop takes over."""
        self.seeds = saved.seeds if saved else None
        self.address = saved.loader_address if saved else None
        """Of the loop that last used a loader."""

    def loader_state(self) -> dict[str, Any] | None:
        return self._current.state_dict() if self._current else self._saved_state

    def begin_loop(
        self, source: Iterable[T], progress: Progress, *, spans_passes: bool, saved_at: LoopAddress | None
    ) -> tuple[Resumable[T], Start]:
        """`spans_passes` is true of a loop with `until`. `saved_at` is given only to the loop that ends a replay."""
        loader, here, saved = self._wrap(source), progress.address, self._saved_state
        was_saved_in_a_pass = saved_at is not None and self.address == saved_at
        if saved is None:
            goes_on = spans_passes and loader is self._current and loader.position > 0
            start = Start.REST_OF_PASS if goes_on else Start.NEW_PASS
        elif was_saved_in_a_pass and (here == saved_at or spans_passes):
            loader.load_state_dict(saved)
            start = Start.AFTER_PASS if saved["epoch"] == progress.passes else Start.REST_OF_PASS
        else:
            if self.address is not None and here.is_same_line_as(self.address):
                loader.load_state_dict({**saved, "position": 0})  # A dataset may keep state between epochs.
            start = Start.NEW_PASS
        self._current, self._saved_state, self.address = loader, None, here
        return loader, start

    def _wrap(self, source: Iterable[T]) -> Resumable[T]:
        """The same wrapper for the same loader, so that persistent workers persist."""
        if isinstance(source, Resumable):
            return source
        wrapper = self._wrappers.pop(id(source), None) or Resumable(
            source, self.seeds, (self._group.rank, self._group.size)
        )
        self.seeds = loaders.seeds_of(wrapper) or self.seeds
        self._wrappers = {**dict(list(self._wrappers.items())[1 - _WRAPPERS_KEPT :]), id(source): wrapper}
        return wrapper
