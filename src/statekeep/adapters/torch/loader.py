"""Drive a `DataLoader` so that each batch depends only on a seed and on its place in the epoch."""

import contextlib
import copy
import functools
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from statekeep.adapters.generators import SEED_COUNT, GlobalGenerator, Use, derive_seed
from statekeep.adapters.loaders import Loader, Pass, SeekableLoader, scratch_copy
from statekeep.adapters.torch import private
from statekeep.adapters.torch.batches import Batches, BatchRequests, tensors_of, torch_seed
from statekeep.adapters.torch.fabric import private as fabric
from statekeep.adapters.torch.generators import draw_seed


def as_loader(value: object) -> Loader | None:
    if fabric.is_prepared_loader(value):
        inner = fabric.inner_loader(value)
        is_seekable = type(as_loader(inner)) is MapStyle and isinstance(inner.sampler, DistributedSampler)
        return _FabricMapStyle(value) if is_seekable else _FabricStream(value)
    if not isinstance(value, DataLoader):
        return None
    if type(value).__iter__ is not DataLoader.__iter__:
        return AnyDataLoader(value)
    return _IterableStyle(value) if isinstance(value.dataset, IterableDataset) else MapStyle(value)


def samplers_of(loader: Any) -> list[Any]:
    """Stored steps depend on their order."""
    found = [loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None), loader.sampler]
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


class AnyDataLoader(Loader):
    """By itself, this serves a subclass with an `__iter__` of its own, which is read as any iterable is."""

    def samplers(self) -> list[Any]:
        return samplers_of(self.source)

    def outline(self) -> dict[str, int | None]:
        batch_size = getattr(self.source.batch_sampler, "batch_size", None)
        # The workers count, since each has its own part of a stream.
        return {**super().outline(), "batch_size": batch_size, "workers": self.source.num_workers}

    def kind(self) -> str:
        return f"{super().kind()} of {type(self.source.dataset).__qualname__}"

    def attributes(self) -> dict[str, Any]:
        return Loader(self.source.dataset).attributes()

    def scratch_copy(self) -> Loader:
        loader = copy.copy(self.source)
        private.forget_workers(loader)
        private.set_loader_options(loader, dataset=scratch_copy(loader.dataset))
        return type(self)(loader)

    def innermost_dataset(self) -> Any:
        return None if self.source.num_workers else self.source.dataset

    def draw_seeds(self, generators: Sequence[GlobalGenerator]) -> list[int]:
        """All from the one generator that the loader itself would have shuffled with."""
        owned = (getattr(owner, "generator", None) for owner in (self.source, *self.samplers()))
        generator = next((found for found in owned if isinstance(found, torch.Generator)), None)
        if generator is not None and self.stateful_dataset() is self.source and private.holds_an_iterator(self.source):
            # torchdata's loader has begun a pass to give its state, which would not show a draw that came after it.
            generator = generator.clone_state()
        return [draw_seed(generator)] * SEED_COUNT

    def rank_and_size(self) -> tuple[int, int] | None:
        for sampler in self.samplers():
            if isinstance(getattr(sampler, "num_replicas", None), int):
                return getattr(sampler, "rank", 0), sampler.num_replicas
        return None


class _IterableStyle(AnyDataLoader):
    def dataset(self) -> Any:
        return self.source.dataset

    def stateful_dataset(self) -> Any:
        return None if self.source.num_workers else super().stateful_dataset()

    def stream(self) -> Iterable[Any]:
        """A copy of the loader that starts new workers, which it seeds from the global generator."""
        loader: Iterable[Any] = copy.copy(self.source)
        private.forget_workers(loader)
        private.set_loader_options(loader, generator=None, in_order=True)
        return loader


class MapStyle(AnyDataLoader, SeekableLoader):
    """Runs an inner loader with the user's settings, whose items are whole batches. Its workers persist if asked to."""

    references = 2

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self._sampler = self._make_sampler()
        self._worker_seeds = torch.Generator()
        self._inner: DataLoader[Any] | None = None
        self._is_restored = False

    def outline(self) -> dict[str, int | None]:
        dataset = self.source.dataset
        return {**super().outline(), "samples": len(dataset) if hasattr(dataset, "__len__") else None, "workers": None}

    def set_epoch(self, epoch: int) -> None:
        for sampler in self.samplers():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def stateful_dataset(self) -> None:
        return None

    def batches(self, rest: Pass) -> Iterator[Any]:
        return iter(()) if rest.first_batch == self.length() else self._load(rest)

    def _load(self, rest: Pass) -> Iterator[Any]:
        if self._inner is None:
            self._inner = self._make_inner()
        self._sampler.current = rest
        if not rest.first_batch and not self._is_restored:
            self._sampler.first_tensors = {name: tensor.clone() for name, tensor in tensors_of(self.samplers()).items()}
        self._is_restored = False
        self._worker_seeds.manual_seed(derive_seed(torch_seed(rest.seeds), Use.STARTING, rest.rank, rest.epoch))
        return iter(self._inner)

    def order_state(self) -> dict[str, torch.Tensor]:
        return self._sampler.changed_tensors()

    def restore_order_state(self, state: dict[str, torch.Tensor] | None) -> None:
        now = tensors_of(self.samplers())
        self._sampler.first_tensors = {
            name: (state or {}).get(name, now[name]).to(now[name].device, copy=True) for name in now
        }
        self._is_restored = state is not None

    def _make_sampler(self) -> BatchRequests:
        return BatchRequests(self.source, samplers_of)

    def _make_dataset(self) -> Batches:
        return Batches(self.source)

    def _with_the_settings(self) -> Any:
        return self.source

    def _make_inner(self) -> DataLoader[Any]:
        settings = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
        return DataLoader(
            self._make_dataset(),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            worker_init_fn=functools.partial(_start_worker, self.source.worker_init_fn),
            generator=self._worker_seeds,
            persistent_workers=self.source.persistent_workers,
            **{name: getattr(self._with_the_settings(), name) for name in settings},
        )


class _FabricStream(Loader):
    """A loader from `Fabric.setup_dataloaders`, read from its start, as stored steps have read it."""

    def set_epoch(self, epoch: int) -> None:
        fabric.set_epoch(self.source, epoch)


class _FabricMapStyle(MapStyle):
    """One whose order depends on the epoch alone, and so is the same when it is read from the middle."""

    def kind(self) -> str:
        return Loader.kind(self)

    def outline(self) -> dict[str, int | None]:
        return {**super().outline(), "batch_size": None}  # Stored steps have none.

    def _with_the_settings(self) -> Any:
        return fabric.inner_loader(self.source)

    def hand_out(self, batches: Iterator[Any], first_batch: int) -> Iterator[Any]:
        return (fabric.to_its_device(self.source, batch) for batch in batches)


def _start_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    """The user's `worker_init_fn` and dataset must see the user's own dataset in `get_worker_info`."""
    info = get_worker_info()
    if info is not None and isinstance(info.dataset, Batches):
        private.set_worker_dataset(info, info.dataset.dataset)
    if users_init is not None:
        users_init(worker)


def keep_signal_handlers(signals: Sequence[int]) -> None:
    """A worker starts by installing a handler for SIGTERM, in C, which Python knows nothing of."""

    @contextlib.contextmanager
    def putting_ours_back() -> Iterator[None]:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        yield
        for number in signals:
            signal.signal(number, signal.getsignal(number))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    private.around_worker_handlers(putting_ours_back)


def _unchanged(batch: Any) -> Any:
    return batch
