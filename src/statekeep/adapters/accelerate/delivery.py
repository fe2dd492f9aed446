"""Bring batches to the program as a prepared loader's `__iter__` does.

That method cannot start in mid-pass, and it loads each batch one item early, so that a dataset's state and any
generator that it draws from are ahead of the program's. The tests hold these classes to its results.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from accelerate import PartialState, utils

from statekeep.adapters.accelerate import private

DRIVEN: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""The prepared loaders that a `Resumable` has been made for."""


class Delivery:
    """Of a `DataLoaderShard`, with which each rank loads its own batches."""

    group_size = 1
    """How many of the inner loader's batches go into one round."""

    def __init__(self, prepared: Any) -> None:
        self.prepared = prepared
        DRIVEN.add(prepared)
        self.padding: Any = None
        """The pass's first rows, with which a dispatcher fills up the last batch."""
        self._open_pass: object = None

    def hand_out(self, batches: Iterator[Any], is_at_last_batch: Callable[[], bool]) -> Iterator[Any]:
        self._open_pass = this_pass = object()
        try:
            yield from self._deliver(batches, is_at_last_batch)
            self.prepared.iteration += 1
        finally:
            if self._open_pass is this_pass:
                private.make_inactive(self.prepared)

    def _deliver(self, batches: Iterator[Any], is_at_last_batch: Callable[[], bool]) -> Iterator[Any]:
        device, non_blocking = self.prepared.device, private.is_non_blocking(self.prepared)
        for batch in batches:
            self._announce(is_last=is_at_last_batch())
            yield batch if device is None else utils.send_to_device(batch, device, non_blocking=non_blocking)

    def _announce(self, *, is_last: bool) -> None:
        """For every batch, since a validation loop that was left by `break` would otherwise stay the active one."""
        private.make_active(self.prepared)
        self.prepared.end_of_dataloader = is_last


class Dispatch(Delivery):
    """Of a `DataLoaderDispatcher`, with which rank 0 loads all the batches and sends each rank its part."""

    def __init__(self, prepared: Any) -> None:
        super().__init__(prepared)
        self._process = PartialState()
        self._rank, self._size = self._process.process_index, self._process.num_processes
        self.group_size = 1 if prepared.split_batches or private.repeats_batches(prepared) else self._size
        self.has_ended = False
        """Whether rank 0 has said that the pass has no more batches."""

    def _deliver(self, batches: Iterator[Any], is_at_last_batch: Callable[[], bool]) -> Iterator[Any]:
        """The other ranks' `batches` hold nothing, and end once `has_ended` is set."""
        self.has_ended = is_last = False
        while not is_last:
            whole = None if self._rank else next(map(self._joined, batches), None)
            news = [None if whole is None else utils.get_data_structure(whole), is_at_last_batch()]
            structure, is_last = utils.broadcast_object_list(news)
            if structure is None:
                break
            if self._rank:
                next(batches)
                whole = utils.initialize_tensors(structure)
            whole = utils.send_to_device(
                whole, self._process.device, non_blocking=private.is_non_blocking(self.prepared)
            )
            yield self._own_part(utils.broadcast(whole), is_last=is_last)
        self.has_ended = True
        next(batches, None)

    def _joined(self, group: Any) -> Any:
        if self.prepared.split_batches:
            return group
        if self.group_size == 1:
            group = [group] * self._size
        try:
            return utils.concatenate(group, dim=0)
        except RuntimeError as error:
            raise RuntimeError(
                "Accelerate cannot dispatch batches of different sizes. Pass dispatch_batches=False or "
                "split_batches=True in its DataLoaderConfiguration."
            ) from error

    def _own_part(self, whole: Any, *, is_last: bool) -> Any:
        rows = utils.find_batch_size(whole)
        share = rows // self._size
        if self._size > 1 and not private.drops_last(self.prepared):
            if self.padding is None:
                self.padding = _plain_copy(self._rows(whole, 0, self._size))
            if is_last and rows % self._size:
                whole = utils.concatenate([whole, utils.send_to_device(self.padding, self._process.device)], dim=0)
                share += 1
        self._announce(is_last=is_last)
        if is_last:
            self.prepared.remainder = rows
        return self._rows(whole, self._rank * share, (self._rank + 1) * share)

    def _rows(self, batch: Any, start: int, stop: int) -> Any:
        return self.prepared.slice_fn(batch, slice(start, stop), process_index=self._rank, num_processes=self._size)


def _plain_copy(batch: Any) -> Any:
    """A batch that can be dispatched has only tensors in it, but its containers may be of any class."""
    if isinstance(batch, Mapping):
        return {key: _plain_copy(item) for key, item in batch.items()}
    return [_plain_copy(item) for item in batch] if isinstance(batch, list | tuple) else batch.clone()
