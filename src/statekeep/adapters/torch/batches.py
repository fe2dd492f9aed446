"""The sampler and the dataset of an inner loader, whose items are whole batches that any worker makes alike."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from statekeep.adapters.generators import Seeds, Use, derive_seed
from statekeep.adapters.loaders import Pass
from statekeep.adapters.torch.generators import GlobalTorchGenerator

_SAMPLING_CHUNK = 64


def tensors_of(samplers: list[Any]) -> dict[str, torch.Tensor]:
    """Those that the samplers hold, under a sampler's number and an attribute's name."""
    return {
        f"{number} {attribute}": value
        for number, sampler in enumerate(samplers)
        for attribute, value in getattr(sampler, "__dict__", {}).items()
        if isinstance(value, torch.Tensor) and attribute != "data_source"
    }


def has_generator(owner: Any) -> bool:
    return isinstance(getattr(owner, "generator", None), torch.Generator)


def torch_seed(seeds: Seeds) -> int:
    return seeds.numbers[GlobalTorchGenerator.seed_index]


class BatchRequest(NamedTuple):
    """It carries the seeds, so any worker makes the same batch of it."""

    seeds: Seeds
    position: tuple[int, int, int]
    """The rank, the epoch and the batch's number."""
    indices: Any


class BatchRequests:
    """The inner loader's sampler."""

    def __init__(self, loader: Any, find_samplers: Callable[[Any], list[Any]]) -> None:
        self._loader, self._find_samplers = loader, find_samplers
        self.current: Pass | None = None
        self.first_tensors: dict[str, torch.Tensor] = {}
        """The samplers' tensors, such as weights, as they were when the pass began."""

    def changed_tensors(self) -> dict[str, torch.Tensor]:
        now = tensors_of(self._find_samplers(self._loader))
        return {name: old for name, old in self.first_tensors.items() if name in now and not old.equal(now[name])}

    def __iter__(self) -> Iterator[BatchRequest]:
        assert self.current is not None
        seeds, rank, epoch, first_batch = self.current
        for number, indices in itertools.islice(enumerate(self._order(seeds, epoch)), first_batch, None):
            yield BatchRequest(seeds, (rank, epoch, number), indices)

    def _with_generators(self, samplers: list[Any]) -> Iterable[tuple[int, Any]]:
        """The samplers that get a generator for the pass, each with a number for its seed."""
        return [pair for pair in enumerate(samplers) if has_generator(pair[1])]

    def _order(self, seeds: Seeds, epoch: int) -> Iterator[Any]:
        """The epoch's index lists. They are drawn in chunks, since a sampler may be endless."""
        loader, order = self._loader, None
        samplers = self._find_samplers(loader)
        # A sampler's own generator may serve the program elsewhere too, so it is swapped out and not reseeded.
        seed = functools.partial(derive_seed, torch_seed(seeds), Use.SAMPLING, epoch)
        generators = [
            (
                sampler,
                "generator",
                torch.Generator(getattr(sampler.generator, "device", "cpu")).manual_seed(seed(number)),
            )
            for number, sampler in self._with_generators(samplers)
        ]
        earlier = [
            (samplers[int(name.split()[0])], name.split()[1], old) for name, old in self.changed_tensors().items()
        ]
        for chunk in itertools.count():
            with seeds.applied(Use.SAMPLING, epoch, chunk), _standing_in(generators if chunk else generators + earlier):
                if order is None:
                    order = iter(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
                drawn = [copy.copy(indices) for indices in itertools.islice(order, _SAMPLING_CHUNK)]
            yield from drawn
            if len(drawn) < _SAMPLING_CHUNK:
                return


@contextlib.contextmanager
def _standing_in(stand_ins: list[tuple[Any, str, Any]]) -> Iterator[None]:
    """Each is an object, one of its attributes, and the value that this has in the `with` block."""
    with contextlib.ExitStack() as undo:
        for owner, attribute, value in stand_ins:
            undo.callback(setattr, owner, attribute, getattr(owner, attribute))
            setattr(owner, attribute, value)
        yield


class Batches:
    """The inner loader's dataset."""

    def __init__(self, loader: Any) -> None:
        self.dataset, self._collate = loader.dataset, loader.collate_fn
        self._is_batched = loader.batch_sampler is not None

    def __getitem__(self, request: BatchRequest) -> Any:
        seeds, position, indices = request
        with seeds.applied(Use.FETCHING, *position):
            if not self._is_batched:
                return self._collate(self.dataset[indices])
            get_many = getattr(self.dataset, "__getitems__", None)
            return self._collate(get_many(indices) if get_many else [self.dataset[index] for index in indices])
