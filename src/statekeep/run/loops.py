"""A run's counters and loops, and finding the way back to where a step was saved.

A resumed program runs again from its top. Each loop has an address: (epochs finished, whether it is inside an
epoch, its number there). Loops before the saved address get an empty pass, and the one at it goes on.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from statekeep.errors import warn
from statekeep.frameworks import generators
from statekeep.run.loader import Resumable
from statekeep.run.saver import Resumed, Saver
from statekeep.run.schedule import Schedule

T = TypeVar("T")

_LOADERS_KEPT = 4


@dataclasses.dataclass
class Counters:
    step: int = 0
    epoch: int = 0
    passes: int = 0
    """Passes begun over any loader: the next one's number."""
    address: tuple[int, int, int] = (0, 0, 0)


class Loops:
    def __init__(
        self, saver: Saver, schedule: Schedule, resumed: Resumed | None, save_point: Callable[[bool], None]
    ) -> None:
        self._saver, self._schedule, self._save_point = saver, schedule, save_point
        self.counters = Counters(**resumed.counters) if resumed else Counters()
        self._goal, self.counters.address = self.counters.address, (0, 0, 0)
        self._resumed = resumed
        """None once the program is back where the step was saved."""
        self._baseline: dict[str, int] | None = None
        # In an epoch loop of the program's own, code that is replayed may come before the run's first loop.
        self._at_entry = (
            saver.fingerprints() if resumed and resumed.own["loader"] and not self._goal[1] and self._goal[2] else None
        )
        self._skipped = False
        self._loaders: dict[int, Resumable[Any]] = {}
        self._loader: Resumable[Any] | None = None
        self._loader_state = resumed.own["loader"] if resumed else None
        self._loader_address = tuple(resumed.own["loader_address"]) if resumed else ()
        self._seeds = resumed.own["seeds"] if resumed else None
        self._epoch_generators: dict[str, Any] | None = None
        self.depth = 0
        """How many of the run's loops the program is in."""
        self.in_item = False
        """Stays set when the program leaves a loop by `break` or an exception."""
        self.numbered = False
        """Whether the program gave this epoch's step number itself."""
        if resumed:
            self._put_back(resumed)

    @property
    def is_replaying(self) -> bool:
        return self._resumed is not None and (self._baseline is not None or self._skipped)

    def own_state(self) -> dict[str, Any]:
        """What differs between ranks."""
        return {
            "generators": generators.global_states(),
            "epoch_generators": self._epoch_generators if self.counters.address[1] else None,
            "gradients": self._schedule.gradients.state(),
            "seeds": self._seeds,
            "loader": self._loader.state_dict() if self._loader else self._loader_state,
            "loader_address": self._loader_address,
        }

    def _put_back(self, resumed: Resumed) -> None:
        group = self._saver.group
        if group.rank < resumed.saved_ranks:
            generators.set_global_states(resumed.own["generators"])
        self._schedule.gradients.load(resumed.own["gradients"], pending=resumed.saved_ranks == group.size)

    def _replay(self) -> None:
        """Code that ran before the save is about to run again."""
        if self._resumed and self._baseline is None:
            self._baseline = self._saver.fingerprints()

    def _arrive(self) -> None:
        resumed, self._resumed = self._resumed, None
        if resumed is None:
            return
        if self._baseline is not None:
            self._schedule.metrics = None
            # Such code may have stepped a scheduler or zeroed a running sum a second time.
            self._saver.undo_changes(resumed.name, self._baseline)
        self._put_back(resumed)
        self._schedule.gradients.begin_item()

    def leave_replay(self) -> None:
        """The program saves by hand, so what it holds now is what counts."""
        self._resumed = None

    def warn_if_lost(self) -> None:
        if self._resumed and self._skipped:
            warn(
                "The run skipped its loops and never reached the one that it was saved in. "
                "A resumed program must run the same loops from the start; run.epochs does the skipping."
            )

    def epochs(self, count: int) -> Iterator[int]:
        counters = self.counters
        if self.depth:
            raise RuntimeError("run.epochs must be the outermost of the run's loops.")
        counters.address = (min(count, counters.epoch), 0, 0)
        if counters.epoch >= count:
            self._arrive() if counters.address == self._goal else self._replay()
        while counters.epoch < count:
            if self._resumed and self._goal[1]:
                if self._saver.group.rank < self._resumed.saved_ranks:
                    generators.set_global_states(self._resumed.own["epoch_generators"])
                self._replay()
            else:
                self._arrive()
            self._epoch_generators = generators.global_states()
            counters.address, self.numbered, self.in_item = (counters.epoch, 1, 0), False, False
            yield from self._hand_out(counters.epoch)
            self._arrive()
            self.finish_epoch()
            self._save_point(counters.epoch >= count)

    def finish_epoch(self) -> None:
        counters = self.counters
        if not counters.address[2] and not self.numbered:  # With no loop inside, the epoch is the item.
            self.finish_item()
        counters.epoch += 1
        counters.address, self.in_item = (counters.epoch, 0, 0), False

    def finish_item(self) -> None:
        self.counters.step += 1
        self.in_item = False
        self._schedule.stepped(self.counters.step)

    def _hand_out(self, item: T) -> Iterator[T]:
        self.depth += 1
        try:
            yield item
        finally:
            self.depth -= 1

    def _enter(self, until: int | None) -> bool:
        """Give a loop its address. False if it had ended before the step was saved."""
        counters = self.counters
        epoch, inside, number = counters.address
        if self.depth > inside:
            raise RuntimeError("run.batches and run.steps count steps, so one cannot run inside another.")
        counters.address, self.in_item = (epoch, inside, number + 1), False
        if self._resumed and until is None and not inside:
            self._baseline = self._baseline or self._at_entry
        if self._resumed and counters.address < self._goal and (until is None or until <= counters.step):
            self._skipped |= until is None
            self._replay()
            return False
        self._arrive()
        return True

    def _items(self, items: Iterable[T], until: int | None) -> Iterator[T]:
        self._save_point(False)
        for item in items:
            self.in_item = True
            yield from self._hand_out(item)
            self.finish_item()
            ended = until is not None and self.counters.step >= until
            self._save_point(ended and not self.depth)
            if ended:
                return

    def steps(self, count: int) -> Iterator[int]:
        if self._enter(count) and self.counters.step < count:
            yield from self._items(range(self.counters.step, count), count)

    def batches(self, source: Iterable[T], until: int | None) -> Iterator[T]:
        counters, resuming = self.counters, self._resumed is not None
        if not self._enter(until):
            return
        previous, loader = self._loader, self._wrapped(source)
        here, state = counters.address, self._loader_state
        going_on = until is not None and loader is previous and loader.position > 0
        if state is not None:
            going_on = resuming and self._loader_address == self._goal and (here == self._goal or until is not None)
            if going_on or here[1:] == self._loader_address[1:]:  # A dataset may keep state between epochs.
                loader.load_state_dict(state if going_on else {**state, "position": 0})
        self._loader, self._loader_state, self._loader_address = loader, None, here
        if going_on and state is not None and state["epoch"] == counters.passes:  # Saved after the pass ended.
            if until is None:
                return
            going_on = False
        while until is None or counters.step < until:
            if not going_on:
                loader.epoch, loader.position = counters.passes, 0
            counters.passes = loader.epoch + 1
            before = counters.step
            yield from self._items(loader._rest(), until)
            if until is None:
                break
            if counters.step == before and not going_on:
                raise ValueError(f"The loader gave no batch, so step {until} cannot be reached.")
            going_on = False
        if until is None and not self.depth and counters.step > before:
            self._save_point(True)

    def _wrapped(self, source: Iterable[T]) -> Resumable[T]:
        """The same wrapper for the same loader, so that persistent workers persist."""
        if isinstance(source, Resumable):
            return source
        group = self._saver.group
        loader = self._loaders.pop(id(source), None) or Resumable(source, self._seeds, (group.rank, group.size))
        self._seeds = loader._seeds or self._seeds
        self._loaders = {**dict(list(self._loaders.items())[1 - _LOADERS_KEPT :]), id(source): loader}
        return loader
