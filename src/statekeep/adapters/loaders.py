"""What `resumable` needs to know of a source of batches."""

import abc
import collections
import copy
import pathlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from statekeep.adapters.generators import SEED_COUNT, GlobalGenerator, Seeds
from statekeep.snapshot.values import SCALARS


class Pass(NamedTuple):
    """One pass over a loader, or the rest of one."""

    seeds: Seeds
    rank: int
    epoch: int
    first_batch: int


class Loader:
    """Any iterable. It can only be read from its start, unless it has a `state_dict`."""

    is_in_memory = False
    """Whether any batch can be looked at, at no cost and with no effect."""
    references = 1
    """How many this object holds to its source, between passes."""
    fresh_state: bytes | None = None
    """Its dataset's state before any was loaded or tried. A dataset may not report it again until it is read."""
    has_no_state = False
    """Whether its `state_dict` has proved to be a name with nothing behind it, as a wrapper's may be."""
    can_go_on_from_state = True
    """False if its later batches depend on earlier ones in a way that its state is known to lack."""
    announces_last_batch = False
    """Whether `hand_out` needs `is_at_last_batch`. A stream is then read one batch ahead."""
    is_at_last_batch = False

    def __init__(self, source: Any) -> None:
        self.source = source

    def is_abandoned(self) -> bool:
        """Whether the program has let go of the source, and so cannot give it to another loop."""
        return _reference_count(self) - self.references - self.other_references() < _reference_count(Loader(object()))

    def other_references(self) -> int:
        """How many a library holds to the source for its own books."""
        return 0

    def kind(self) -> str:
        return type(self.source).__qualname__

    def attributes(self) -> dict[str, Any]:
        """The plain ones, such as a path, by which a source may be told from another of its class."""
        return _plain_attributes(self.source)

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

    def agree_on_seeds(self, seeds: list[int]) -> list[int]:
        """The seeds for a new pass, which are rank 0's if all ranks must draw one order."""
        return seeds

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
        has_methods = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        return dataset if has_methods and not self.has_no_state else None

    def dataset_state_in(self, stored: Mapping[str, Any]) -> Any:
        """What the stateful dataset is to load, of a `Resumable`'s state."""
        return stored["dataset"]

    def scratch_copy(self) -> "Loader":
        """One to try a stored state on, with little effect on this one."""
        return type(self)(scratch_copy(self.source))

    def innermost_dataset(self) -> Any:
        """The object in this process that makes the samples, if there is one."""
        return self.source

    def stream(self) -> Iterable[Any]:
        """One pass, from its start."""
        return self.source  # type: ignore[no-any-return]

    # For a source that wraps another loader. All of the above then reads that one.

    def hand_out(self, batches: Iterator[Any], first_batch: int) -> Iterator[Any]:
        """Do to the batches what the wrapper would, without reading ahead. Skipped ones never come here."""
        return batches

    def wrapper_state(self) -> dict[str, Any] | None:
        return None

    def restore_wrapper_state(self, state: dict[str, Any]) -> None:
        pass


class SeekableLoader(Loader, abc.ABC):
    """A loader that can start at any batch without loading the earlier ones."""

    @abc.abstractmethod
    def batches(self, rest: Pass) -> Iterator[Any]: ...

    def order_state(self) -> Any:
        """What the pass's order was drawn from and has changed since, or None."""
        return None

    def restore_order_state(self, state: Any) -> None:
        pass


class SequenceLoader(SeekableLoader):
    """A sequence or an array of batches."""

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.is_in_memory = type(source) in (list, tuple, range, str, bytes) or hasattr(source, "__dlpack__")

    def draw_seeds(self, generators: Sequence[GlobalGenerator]) -> list[int]:
        return []

    def set_epoch(self, epoch: int) -> None:
        pass

    def batches(self, rest: Pass) -> Iterator[Any]:
        return (self.source[index] for index in range(rest.first_batch, len(self.source)))


def _reference_count(loader: Loader) -> int:
    return sys.getrefcount(loader.source)


def _plain_attributes(value: object) -> dict[str, Any]:
    found = getattr(value, "__dict__", {}).items()
    return {key: str(item) for key, item in found if type(item) in SCALARS or isinstance(item, pathlib.PurePath)}


def scratch_copy(value: Any) -> Any:
    """A copy with containers of its own. An object that a copy could harm, or that has none, stands for itself."""
    if hasattr(value, "__del__") or not hasattr(value, "__dict__"):
        return value
    try:
        duplicate = copy.copy(value)
    except (TypeError, copy.Error, RecursionError):  # The last is what an object that forwards attributes gives.
        return value
    mutable = (list, dict, set, collections.deque)
    vars(duplicate).update({key: copy.copy(item) for key, item in vars(duplicate).items() if type(item) in mutable})
    return duplicate


def ordinary_loader(source: Any) -> Loader:
    """The loader for a source that belongs to no framework."""
    by_index = isinstance(source, Sequence) or hasattr(source, "shape") or not hasattr(source, "__iter__")
    if by_index and hasattr(source, "__getitem__") and Loader(source).length() is not None:
        return SequenceLoader(source)
    return Loader(source)
