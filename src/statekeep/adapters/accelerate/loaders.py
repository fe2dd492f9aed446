"""A prepared loader, read as the `DataLoader` inside it would be. `delivery` then does what the wrapper adds."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from accelerate import PartialState, utils
from accelerate.data_loader import (
    DataLoaderAdapter,
    DataLoaderDispatcher,
    DataLoaderShard,
    IterableDatasetShard,
    SeedableRandomSampler,
)
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from statekeep.adapters.accelerate import private
from statekeep.adapters.accelerate.delivery import Delivery, Dispatch
from statekeep.adapters.accelerate.finding import accelerators_of
from statekeep.adapters.generators import Seeds
from statekeep.adapters.loaders import Loader, Pass, SeekableLoader, scratch_copy
from statekeep.adapters.torch.batches import Batches, BatchRequest, BatchRequests, has_generator
from statekeep.adapters.torch.generators import draw_seed
from statekeep.adapters.torch.loader import AnyDataLoader, MapStyle, samplers_of
from statekeep.errors import warn

_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_STREAM_OPTIONS = (
    *("collate_fn", "pin_memory", "timeout"),
    *("num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor"),
)


def as_loader(value: Any) -> Loader | None:
    if not isinstance(value, DataLoaderAdapter):
        return None
    iterate = getattr(type(value), "__iter__", None)
    if iterate not in (DataLoaderShard.__iter__, DataLoaderDispatcher.__iter__) or value.skip_batches:
        return _Unknown(value)
    delivery = Dispatch(value) if iterate is DataLoaderDispatcher.__iter__ else Delivery(value)
    if isinstance(delivery, Dispatch) and PartialState().process_index:
        return _Receiver(delivery)
    if isinstance(value.dataset, IterableDataset):
        return _Stream(delivery, value.dataset)
    has_state = any(hasattr(part, "state_dict") for part in (value.dataset, *all_samplers(value)))
    return (
        _StatefulMapStyle(delivery, value.dataset)
        if has_state and value.use_stateful_dataloader
        else _MapStyle(delivery)
    )


def all_samplers(prepared: Any) -> list[Any]:
    """Accelerate puts the program's samplers inside its own."""
    found = samplers_of(prepared)
    for sampler in found:
        inner = (getattr(sampler, name, None) for name in ("batch_sampler", "sampler"))
        found.extend(each for each in inner if each is not None and not any(each is known for known in found))
    return found


def is_random(sampler: Any) -> bool:
    return has_generator(sampler) or isinstance(sampler, _RANDOM_SAMPLERS)


def seedable_samplers(prepared: Any) -> list[Any]:
    return [sampler for sampler in all_samplers(prepared) if isinstance(sampler, SeedableRandomSampler)]


class _Unknown(AnyDataLoader):
    """One that skips batches, or has an `__iter__` of its own. It is read again, with all ranks in step."""

    def stateful_dataset(self) -> None:
        return None


class _Prepared(AnyDataLoader):
    announces_last_batch = True
    references = 2

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        super().__init__(delivery.prepared)

    @functools.cached_property
    def _accelerators(self) -> list[Any]:
        return accelerators_of(self.source)

    def other_references(self) -> int:
        return sum(private.prepared_loaders(each).count(self.source) for each in self._accelerators)

    def samplers(self) -> list[Any]:
        return all_samplers(self.source)

    def outline(self) -> dict[str, int | None]:
        """The batch size is one rank's, by which a position is carried over to another number of ranks."""
        outline = super().outline()
        if (size := outline["batch_size"]) and isinstance(self._delivery, Dispatch) and self.source.split_batches:
            outline["batch_size"] = size // PartialState().num_processes
        return outline

    def stateful_dataset(self) -> Any:
        return None

    def set_epoch(self, epoch: int) -> None:
        for told in (self.source, self.source.dataset, *self.samplers()):
            if hasattr(told, "set_epoch"):
                told.set_epoch(epoch)

    def rank_and_size(self) -> tuple[int, int]:
        process = PartialState()
        shards = (sampler for sampler in self.samplers() if hasattr(sampler, "process_index"))
        return next(shards, process).process_index, process.num_processes

    def agree_on_seeds(self, seeds: list[int]) -> list[int]:
        """Only where Accelerate would have the ranks meet too."""
        if not (kinds := getattr(self.source, "rng_types", None)) or PartialState().num_processes == 1:
            return seeds
        utils.synchronize_rng_states(kinds, self.source.synchronized_generator)
        return list(utils.broadcast_object_list([seeds])[0])

    def hand_out(self, batches: Iterator[Any], first_batch: int) -> Iterator[Any]:
        if not first_batch:
            self._delivery.padding = None
        return self._delivery.hand_out(batches, lambda: self.is_at_last_batch)

    def wrapper_state(self) -> dict[str, Any]:
        """A seedable sampler's seed is another at each launch, if the program sets none."""
        seeds = [sampler.initial_seed for sampler in seedable_samplers(self.source)]
        return {"seeds": seeds, "padding": self._delivery.padding, "ranks": PartialState().num_processes}

    def restore_wrapper_state(self, state: dict[str, Any]) -> None:
        for sampler, seed in zip(seedable_samplers(self.source), state["seeds"], strict=False):
            sampler.initial_seed = seed
        self._delivery.padding = state["padding"] if state["ranks"] == PartialState().num_processes else None

    def _warn_if_shuffled(self) -> None:
        """For a state of an early release, which left the order to the prepared loader."""
        if any(is_random(each) and not isinstance(each, SeedableRandomSampler) for each in self.samplers()):
            warn(
                "An earlier statekeep saved this prepared loader without its order, so the resume is not exact. The "
                "rest of a pass that was under way may repeat some samples and leave out others."
            )


class _Receiver(_Prepared, SeekableLoader):
    """A dispatcher on the ranks that load nothing."""

    _delivery: Dispatch

    def batches(self, rest: Pass) -> Iterator[None]:
        self._delivery.has_ended = False
        return itertools.takewhile(lambda _: not self._delivery.has_ended, itertools.repeat(None))


class _MapStyle(_Prepared, MapStyle):
    references = 3
    _sampler: "_Requests"
    _has_wrapper_state = False

    def restore_wrapper_state(self, state: dict[str, Any]) -> None:
        super().restore_wrapper_state(state)
        self._has_wrapper_state = True

    def restore_order_state(self, state: Any) -> None:
        """This comes after `restore_wrapper_state`, unless an early release stored the state."""
        super().restore_order_state(state)
        if not self._has_wrapper_state:
            self._warn_if_shuffled()

    def batches(self, rest: Pass) -> Iterator[Any]:
        if rest.first_batch == self.length():
            return
        size = self._delivery.group_size
        loaded = self._load(rest._replace(first_batch=rest.first_batch * size))
        for number, batch in enumerate(loaded if size == 1 else _groups(loaded, size), rest.first_batch):
            self.is_at_last_batch = number == self._sampler.last_group
            yield batch

    def _make_sampler(self) -> BatchRequests:
        return _Requests(self.source, self._delivery.group_size)

    def _make_dataset(self) -> Batches:
        return _Batches(self.source)


class _Requests(BatchRequests):
    """It finds the last batch by looking ahead at the indices, since a sampler's `len` may be an estimate."""

    def __init__(self, prepared: Any, group_size: int) -> None:
        super().__init__(prepared, all_samplers)
        self._group_size = group_size
        self.last_group: int | None = None

    def _with_generators(self, samplers: list[Any]) -> Iterable[tuple[int, Any]]:
        """Accelerate adds samplers and a generator on several ranks only. The order is not to depend on that."""
        return enumerate(filter(is_random, samplers))

    def _order(self, seeds: Seeds, epoch: int) -> Iterator[Any]:
        self.last_group = None
        groups = _groups(super()._order(seeds, epoch), self._group_size, drops_last=private.drops_last(self._loader))
        for number, (group, following) in enumerate(itertools.pairwise(itertools.chain(groups, [[]]))):
            if not following:
                self.last_group = number
            yield from group


class _Batches(Batches):
    """It tells the dataset of each epoch in persistent workers too, or only those of a resumed run would know."""

    _epoch: int | None = None

    def __getitem__(self, request: BatchRequest) -> Any:
        _, epoch, _ = request.position
        if epoch != self._epoch and get_worker_info() is not None and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        self._epoch = epoch
        return super().__getitem__(request)


class _Stream(_Prepared):
    """It reads a loader of its own, whose workers start anew for each pass and are seeded for it."""

    def __init__(self, delivery: Delivery, dataset: Any) -> None:
        super().__init__(delivery)
        inner = private.inner_loader(self.source)
        self._dataset, self._is_shard = dataset, isinstance(dataset, IterableDatasetShard)
        # A shard hides its dataset's state from torchdata, and fills up its last batch from its first.
        cls = DataLoader if self._is_shard else type(inner)
        self._inner = cls(dataset, **{name: getattr(inner, name) for name in (*_STREAM_OPTIONS, *self._batching())})
        self.can_go_on_from_state = not self._is_shard or dataset.drop_last
        self._is_torchdatas = hasattr(self._inner, "state_dict")
        self._ended_epoch: int | None = None
        """The pass that a restored state has no batches left of. torchdata would start the next in its place."""

    def _batching(self) -> tuple[str, ...]:
        return "batch_size", "drop_last"

    def attributes(self) -> dict[str, Any]:
        return Loader(self._own_dataset()).attributes()

    def rank_and_size(self) -> tuple[int, int]:
        """Each shard reads the whole stream and keeps its part, so all must draw the same numbers."""
        rank, size = super().rank_and_size()
        return 0 if self._is_shard else rank, size

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if self._dataset is not self.source.dataset:
            Loader(self._dataset).set_epoch(epoch)

    def innermost_dataset(self) -> Any:
        return None if self._inner.num_workers else self._own_dataset()

    def stateful_dataset(self) -> Any:
        return self._inner if self._is_torchdatas else Loader(self.innermost_dataset()).stateful_dataset()

    def dataset_state_in(self, stored: Mapping[str, Any]) -> Any:
        """Early releases stored Accelerate's state, for a shard too. At a pass's last batch, it is past the end."""
        if "wrapper" in stored:
            state = stored["dataset"]
        else:
            self._warn_if_shuffled()
            state = None if self._is_shard else stored["dataset"]
        has_ended = stored["position"] and self._is_torchdatas and state and private.is_past_the_end(state)
        self._ended_epoch = stored["epoch"] if has_ended else None
        return state

    def scratch_copy(self) -> Loader:
        dataset = scratch_copy(self._dataset)
        if self._is_shard:
            dataset.dataset = scratch_copy(dataset.dataset)
        return type(self)(self._delivery, dataset)

    def stream(self) -> Iterable[Any]:
        ended, self._ended_epoch = self._ended_epoch, None
        if ended == self.source.iteration:
            return ()
        size, batches = self._delivery.group_size, iter(self._inner)
        return batches if size == 1 else _groups(batches, size, drops_last=private.drops_last(self.source))

    def _own_dataset(self) -> Any:
        return self._dataset.dataset if self._is_shard else self._dataset


class _StatefulMapStyle(_Stream):
    """Its dataset or a sampler has a state, which torchdata's loader keeps. So it is read as a stream is."""

    def _batching(self) -> tuple[str, ...]:
        return ("batch_size", "sampler") if self.source.batch_sampler is None else ("batch_sampler",)

    def rank_and_size(self) -> tuple[int, int]:
        """All ranks must draw one order."""
        return 0, super().rank_and_size()[1]

    def stream(self) -> Iterable[Any]:
        """A trial shares the samplers, and may have taken them to the next epoch."""
        self.set_epoch(self.source.iteration)
        for sampler in filter(has_generator, self.samplers()):
            sampler.generator.manual_seed(draw_seed())
        return super().stream()


def _groups(items: Iterator[Any], size: int, *, drops_last: bool = False) -> Iterator[list[Any]]:
    while len(group := list(itertools.islice(items, size))) == size:
        yield group
    if group and not drops_last:
        yield group
