"""Grain's datasets, loaders and iterators as sources of batches. This needs no Grain."""

import copy
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any

from statekeep.adapters.base import Adapter
from statekeep.adapters.generators import Use
from statekeep.adapters.loaders import Loader, Pass, SeekableLoader
from statekeep.adapters.protocols import is_iterator_with_state, set_iterator_state

_END: Any = object()


class GrainAdapter(Adapter):
    def as_loader(self, value: Any) -> Loader | None:
        if is_iterator_with_state(value):
            return _Iterator(value)
        is_grains = any(cls.__module__.startswith("grain.") for cls in type(value).__mro__)
        is_pipeline = is_grains and hasattr(value, "__iter__") and not hasattr(value, "__next__")
        return _Pipeline(value) if is_pipeline and not hasattr(value, "state_dict") else None


class _Iterator(Loader):
    """It keeps its own position, from one loop to the next."""

    def attributes(self) -> dict[str, Any]:
        """Its plain ones are counters."""
        return {}

    def stateful_dataset(self) -> Any:
        load = functools.partial(set_iterator_state, self.source)
        return types.SimpleNamespace(state_dict=self.source.get_state, load_state_dict=load)

    def scratch_copy(self) -> Loader:
        """A copy would share the iterators that it reads, and any state can be set again after a trial."""
        return _Iterator(self.source)


class _Pipeline(SeekableLoader):
    """A dataset or a `DataLoader`. Each pass has an iterator of its own, whose state is a place to start from."""

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self._place: dict[str, Any] | None = None
        """The epoch and the number of the last batch, and the iterator's state before it."""

    def order_state(self) -> dict[str, Any] | None:
        return self._place

    def restore_order_state(self, state: dict[str, Any] | None) -> None:
        self._place = state

    def batches(self, rest: Pass) -> Iterator[Any]:
        iterator, first = self._start(rest)
        for number in itertools.count(first):
            state = copy.deepcopy(iterator.get_state()) if is_iterator_with_state(iterator) else None
            with rest.seeds.applied(Use.FETCHING, rest.rank, rest.epoch, number):
                batch = next(iterator, _END)
            if batch is _END:
                return
            self._place = {"epoch": rest.epoch, "number": number, "state": state}
            if number >= rest.first_batch:
                yield batch

    def _start(self, rest: Pass) -> tuple[Any, int]:
        """An iterator, and the number of its next batch."""
        with rest.seeds.applied(Use.STARTING, rest.rank, rest.epoch):
            iterator = iter(self.source)
        place = self._place
        if not place or place["state"] is None or place["epoch"] != rest.epoch or place["number"] > rest.first_batch:
            return iterator, 0
        try:
            set_iterator_state(iterator, copy.deepcopy(place["state"]))
        except ValueError:  # A `DataLoader` refuses if it has another number of workers, or its source another `repr`.
            self._place = None
            return self._start(rest)
        return iterator, place["number"]
