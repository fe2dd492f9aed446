"""Drive a map-style `DataLoader` so that each batch depends only on a seed and its place in the epoch."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from statekeep.frameworks.generators import FETCHING, SAMPLING, STARTING, derive, seeded

_CHUNK = 64


def is_plain(loader: object) -> bool:
    """A subclass with an `__iter__` of its own is just an iterable to us."""
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def is_map_style(loader: Any) -> bool:
    return is_plain(loader) and not isinstance(loader.dataset, IterableDataset)


def samplers(loader: Any) -> list[Any]:
    found = [loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None), loader.sampler]
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


def draw_seed(loader: Any) -> int:
    """From the generator that the loader itself would have shuffled with."""
    owned = (getattr(owner, "generator", None) for owner in (loader, *samplers(loader)))
    generator = next((found for found in owned if isinstance(found, torch.Generator)), None)
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def restartable(loader: Any, on_worker_start: Callable[[], None]) -> Any:
    """A copy of an iterable dataset's loader that starts new workers, seeded from the global generator."""
    twin = copy.copy(loader)
    vars(twin).update(
        _iterator=None, generator=None, in_order=True, worker_init_fn=_WorkerStart(loader, on_worker_start)
    )
    return twin


class _Batches:
    """A dataset whose items are whole batches. Its keys carry the seeds, so any worker makes the same one."""

    def __init__(self, loader: Any) -> None:
        self.dataset, self._collate = loader.dataset, loader.collate_fn
        self._batched = loader.batch_sampler is not None

    def __getitem__(self, key: tuple[Sequence[int], tuple[int, ...], Any]) -> Any:
        seeds, position, indices = key
        with seeded(seeds, *position):
            if not self._batched:
                return self._collate(self.dataset[indices])
            many = getattr(self.dataset, "__getitems__", None)
            return self._collate(many(indices) if many else [self.dataset[index] for index in indices])


class _WorkerStart:
    def __init__(self, loader: Any, first: Callable[[], None]) -> None:
        self._users, self._first = loader.worker_init_fn, first

    def __call__(self, worker: int) -> None:
        self._first()
        info = get_worker_info()
        if info is not None and isinstance(info.dataset, _Batches):
            object.__setattr__(info, "dataset", info.dataset.dataset)
        if self._users is not None:
            self._users(worker)


def _unchanged(batch: Any) -> Any:
    return batch


class MapLoader:
    """The sampler of an inner loader, which keeps the user's settings and its persistent workers."""

    def __init__(self, loader: Any, on_worker_start: Callable[[], None]) -> None:
        self._loader = loader
        self._generator = torch.Generator()
        settings = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
        self._inner: Any = DataLoader(
            _Batches(loader),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self,
            collate_fn=_unchanged,
            worker_init_fn=_WorkerStart(loader, on_worker_start),
            generator=self._generator,
            persistent_workers=loader.persistent_workers,
            **{name: getattr(loader, name) for name in settings},
        )

    def start(self, seeds: Sequence[int], rank: int, epoch: int, skip: int) -> Iterator[Any]:
        self._pass = seeds, rank, epoch, skip
        self._generator.manual_seed(derive(seeds[2], STARTING, rank, epoch))
        return iter(self._inner)  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        seeds, rank, epoch, skip = self._pass
        for number, indices in itertools.islice(enumerate(self._order(seeds, epoch)), skip, None):
            yield seeds, (FETCHING, rank, epoch, number), indices

    def _order(self, seeds: Sequence[int], epoch: int) -> Iterator[Any]:
        """The epoch's index lists. They are drawn in chunks, since a sampler may be endless."""
        loader, order = self._loader, None
        private = {
            sampler: torch.Generator(own.device).manual_seed(derive(seeds[2], SAMPLING, epoch, number))
            for number, sampler in enumerate(samplers(loader))
            if isinstance(own := getattr(sampler, "generator", None), torch.Generator)
        }
        for chunk in itertools.count():
            with seeded(seeds, SAMPLING, epoch, chunk), _drawing_from(private):
                if order is None:
                    order = iter(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
                drawn = [copy.copy(indices) for indices in itertools.islice(order, _CHUNK)]
            yield from drawn
            if len(drawn) < _CHUNK:
                return


@contextlib.contextmanager
def _drawing_from(private: dict[Any, torch.Generator]) -> Iterator[None]:
    """A sampler's own generator may serve the program elsewhere too, so it is set aside and not reseeded."""
    owned = {sampler: sampler.generator for sampler in private}
    try:
        for sampler, generator in private.items():
            sampler.generator = generator
        yield
    finally:
        for sampler, generator in owned.items():
            sampler.generator = generator
