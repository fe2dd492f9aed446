"""What `resumable` needs to know of a source of batches."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from statekeep.adapters.generators import SEED_COUNT, GlobalGenerator, Seeds


class Pass(NamedTuple):
    """One pass over a loader, or the rest of one."""

    seeds: Seeds
    rank: int
    epoch: int
    first_batch: int


class Loader:
    """Any iterable. It can only be read from its start, unless it has a `state_dict`."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def length(self) -> int | None:
        try:
            return len(self.source)
        except (TypeError, NotImplementedError):
            return None

    def outline(self) -> dict[str, int | None]:
        """What must be the same for a position in mid-epoch to mean the same."""
        return {"length": self.length(), "batch_size": None, "samples": None, "workers": None}

    def draw_seeds(self, generators: Sequence[GlobalGenerator]) -> list[int]:
        """One from each generator, since an iterable may use any of them."""
        drawn = {generator.seed_index: generator.draw_seed() for generator in generators}
        return [drawn.get(index, 0) for index in range(SEED_COUNT)]

    def rank_and_size(self) -> tuple[int, int] | None:
        """How the loader divides its data among processes, if it says."""
        return None

    def dataset(self) -> Any:
        """The object that is told each epoch, and that may keep its own position."""
        return self.source

    def set_epoch(self, epoch: int) -> None:
        if hasattr(dataset := self.dataset(), "set_epoch"):
            dataset.set_epoch(epoch)

    def stateful_dataset(self) -> Any:
        """The dataset, if it keeps its own position and is read in this process."""
        dataset = self.dataset()
        return dataset if hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict") else None

    def stream(self) -> Iterable[Any]:
        """One pass, from its start."""
        return self.source  # type: ignore[no-any-return]


class SeekableLoader(Loader, abc.ABC):
    """A loader that can start at any batch without loading the earlier ones."""

    @abc.abstractmethod
    def batches(self, rest: Pass) -> Iterator[Any]: ...


class SequenceLoader(SeekableLoader):
    """A sequence or an array of batches."""

    def draw_seeds(self, generators: Sequence[GlobalGenerator]) -> list[int]:
        return []

    def set_epoch(self, epoch: int) -> None:
        pass

    def batches(self, rest: Pass) -> Iterator[Any]:
        return (self.source[index] for index in range(rest.first_batch, len(self.source)))


def ordinary_loader(source: Any) -> Loader:
    """The loader for a source that belongs to no framework."""
    by_index = isinstance(source, Sequence) or hasattr(source, "shape") or not hasattr(source, "__iter__")
    if by_index and hasattr(source, "__getitem__") and Loader(source).length() is not None:
        return SequenceLoader(source)
    return Loader(source)
