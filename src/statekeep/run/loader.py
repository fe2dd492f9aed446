"""`resumable`: a loader that can go on from any batch."""

import copy
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from statekeep.adapters import table as adapters
from statekeep.adapters.generators import Seeds, Use
from statekeep.adapters.loaders import Pass, SeekableLoader
from statekeep.adapters.protocols import PerRankStateful
from statekeep.distributed.transports.table import default_group
from statekeep.errors import MismatchError

T = TypeVar("T")

_END: Any = object()


def resumable(loader: Iterable[T]) -> "Resumable[T]":
    """Wrap a loader so that its position is state, which can be saved and restored. This is for a loop of your own.

    Each pass over it is one epoch. After a restore, the next pass starts at the first batch not yet handed out.

    Args:
        loader: A `DataLoader`, a sequence or any iterable. A `Resumable` is returned as it is.

    Returns:
        The wrapper. Iterate over it in place of the loader, and put it in the state.

    Raises:
        TypeError: `loader` cannot be iterated over.

    Example:
        ```python
        batches = sk.resumable(loader)
        for batch in batches:
            train(batch)
            sk.save({"model": model, "batches": batches}, "latest.safetensors")
        ```
    """
    return loader if isinstance(loader, Resumable) else Resumable(loader)


class Resumable(PerRankStateful, Generic[T]):
    """A loader whose position can be saved and restored. Make one with `resumable`.

    Args:
        loader: A `DataLoader`, a sequence or any iterable.
        seeds: What the order and the augmentation follow from. By default they are drawn from the global generators.
        ranks: This process's rank and the number of ranks, if the loader's sampler does not say. By default they are
            those of the default process group.

    Attributes:
        epoch: The pass under way, or else the next one.
        position: How many batches of that pass have been handed out.

    Raises:
        TypeError: `loader` cannot be iterated over.

    Example:
        ```python
        batches = sk.resumable(loader)
        next(iter(batches))
        assert (batches.epoch, batches.position) == (0, 1)
        ```
    """

    def __init__(self, loader: Any, seeds: Sequence[int] | None = None, ranks: tuple[int, int] | None = None) -> None:
        if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
            raise TypeError(f"Expected a DataLoader, a sequence or an iterable, not a {type(loader).__name__}.")
        self._loader = adapters.as_loader(loader)
        self._seeds = list(seeds) if seeds else self._loader.draw_seeds(adapters.global_generators())
        self._ranks = ranks
        self._was_just_restored = False
        self._dataset_state: Any = None
        """A dataset's own restored state, until the next pass hands it over."""
        self.epoch = 0
        self.position = 0

    def __len__(self) -> int:
        return len(self._loader.source)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name not in ("dataset", "batch_size", "num_workers", "drop_last"):
            raise AttributeError(name)
        return getattr(self._loader.source, name)

    @property
    def sampler(self) -> Any:
        """Has only `set_epoch`, since trainers announce each epoch through `loader.sampler.set_epoch`."""
        return types.SimpleNamespace(set_epoch=self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Nothing changes if that is the epoch under way.

        Args:
            epoch: Its number, from 0.
        """
        if epoch != self.epoch:
            self.epoch, self.position = epoch, 0

    def __iter__(self) -> Iterator[T]:
        if self.position and not self._was_just_restored:  # The last pass was left before its end.
            self.set_epoch(self.epoch + 1)
        return self._rest_of_pass()

    def _rest_of_pass(self) -> Iterator[T]:
        self._was_just_restored = False
        for batch in self._batches():
            self.position += 1
            yield batch
        self.set_epoch(self.epoch + 1)

    def _batches(self) -> Iterator[T]:
        loader, rank = self._loader, self._rank_and_size()[0]
        loader.set_epoch(self.epoch)
        if not isinstance(loader, SeekableLoader):
            return self._streamed(loader.stream(), rank)
        return loader.batches(Pass(self._seeding(), rank, self.epoch, self.position))

    def _streamed(self, stream: Iterable[T], rank: int) -> Iterator[T]:
        """Unless the dataset can go back to its place, the batches that are done are made again and dropped."""
        epoch, done, first = self.epoch, self.position, 0
        if self._dataset_state is not None and (dataset := self._loader.stateful_dataset()) is not None:
            dataset.load_state_dict(self._dataset_state)
            first = done
        self._dataset_state = None
        with self._seeding().applied(Use.STARTING, rank, epoch):
            iterator = iter(stream)
        for number in itertools.count(first):
            with self._seeding().applied(Use.FETCHING, rank, epoch, number):
                batch = next(iterator, _END)
            if batch is _END:
                if number < done:
                    raise _does_not_fit(f"{done} batches were done, and it now ends after {number}")
                return
            if number >= done:
                yield batch

    def _seeding(self) -> Seeds:
        return Seeds(self._seeds, adapters.global_generators())

    def _rank_and_size(self) -> tuple[int, int]:
        group = default_group()
        return self._loader.rank_and_size() or self._ranks or ((group.rank(), group.size()) if group else (0, 1))

    def state_dict(self) -> dict[str, Any]:
        """The position, the seeds, and the dataset's own state if it has one."""
        dataset = self._loader.stateful_dataset() if self._dataset_state is None else None
        return {
            "seeds": list(self._seeds),
            "epoch": self.epoch,
            "position": self.position,
            "ranks": self._rank_and_size()[1],
            "outline": self._loader.outline(),
            "dataset": self._dataset_state if dataset is None else dataset.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position.

        Args:
            state: What `state_dict` gave.

        Raises:
            MismatchError: The position is in mid-epoch, and the loader's length or batch size has changed.
        """
        position, then, now = state["position"], state["outline"], self._loader.outline()
        ranks = self._rank_and_size()[1]
        is_resized = state["ranks"] != ranks
        for key in ("samples",) if is_resized else now:
            if position and then[key] != now[key]:
                raise _does_not_fit(f"its {key.replace('_', ' ')} was {then[key]}, and is now {now[key]}")
        if is_resized and then["length"] and now["length"] and position == then["length"]:
            position = now["length"]
        elif is_resized and (then["length"] is None or then["length"] != now["length"]):
            samples_seen = position * state["ranks"] * (then["batch_size"] or 1)
            position = samples_seen // (ranks * (now["batch_size"] or 1))
        self._seeds, self.epoch, self.position = list(state["seeds"]) or self._seeds, state["epoch"], position
        self._dataset_state = None if is_resized else copy.copy(state["dataset"])
        self._was_just_restored = True


# What a run needs of a `Resumable`, and users do not.


def rest_of_pass(loader: Resumable[T]) -> Iterator[T]:
    """Go on from the loader's position, even if the last pass was left before its end."""
    return loader._rest_of_pass()  # noqa: SLF001


def seeds_of(loader: Resumable[Any]) -> list[int]:
    return loader._seeds  # noqa: SLF001


def _does_not_fit(reason: str) -> MismatchError:
    return MismatchError(
        f"The loader does not fit the checkpoint, which was taken in mid-epoch: {reason}. "
        "Use the same data and batch size, or resume from a step at the end of an epoch."
    )
