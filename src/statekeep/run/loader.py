"""`resumable`: a loader that can go on from any batch."""

import copy
import itertools
import random
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from statekeep.distributed.group import default_group
from statekeep.errors import MismatchError
from statekeep.frameworks.generators import FETCHING, STARTING, seeded
from statekeep.run import signals

T = TypeVar("T")

_END: Any = object()


def resumable(loader: Iterable[T]) -> "Resumable[T]":
    """Wrap a `DataLoader`, a sequence or any iterable, so that its position is state to save and restore.

    Each pass over it is one epoch. After a restore, the next pass starts at the first batch not yet handed out.
    """
    return loader if isinstance(loader, Resumable) else Resumable(loader)


class Resumable(Generic[T]):
    _statekeep_per_rank = True

    def __init__(self, loader: Any, seeds: Sequence[int] | None = None, ranks: tuple[int, int] | None = None) -> None:
        if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
            raise TypeError(f"Expected a DataLoader, a sequence or an iterable, not a {type(loader).__name__}.")
        self._loader = loader
        self._torch: Any = None
        if isinstance(loader, getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())):
            from statekeep.frameworks import torch_loader

            self._torch = torch_loader
        self._seeds = list(seeds) if seeds else self._draw_seeds()
        self._ranks = ranks
        self._inner: Any = None
        self._resuming = False
        self._own_state: Any = None
        self.epoch = 0
        """The pass under way, or else the next one."""
        self.position = 0
        """How many of its batches have been handed out."""

    def _draw_seeds(self) -> list[int]:
        """A `DataLoader` takes all its randomness from PyTorch; anything else may use any generator."""
        if self._torch:
            return [self._torch.draw_seed(self._loader)] * 3
        if self._is_sequence():
            return []
        torch = sys.modules.get("torch")
        from_torch = int(torch.empty((), dtype=torch.int64, device="cpu").random_()) if torch else 0
        return [random.getrandbits(63), int(np.random.randint(1 << 31)), from_torch]

    def _is_sequence(self) -> bool:
        loader = self._loader
        by_index = isinstance(loader, Sequence) or hasattr(loader, "shape") or not hasattr(loader, "__iter__")
        return by_index and hasattr(loader, "__getitem__") and self._length() is not None

    def _length(self) -> int | None:
        try:
            return len(self._loader)
        except (TypeError, NotImplementedError):
            return None

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name not in ("dataset", "batch_size", "num_workers", "drop_last"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    @property
    def sampler(self) -> Any:
        """Trainers announce each epoch through `loader.sampler.set_epoch`."""
        return types.SimpleNamespace(set_epoch=self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self.position = epoch, 0

    def _rank_and_size(self) -> tuple[int, int]:
        for sampler in self._torch.samplers(self._loader) if self._torch else ():
            if isinstance(getattr(sampler, "num_replicas", None), int):
                return getattr(sampler, "rank", 0), sampler.num_replicas
        group: Any = default_group()
        return self._ranks or ((group.rank(), group.size()) if group else (0, 1))

    def _stateful(self) -> Any:
        """The iterable that keeps its own position, if there is one and it lives in this process."""
        holder = self._loader
        if self._torch and self._torch.is_plain(holder):
            holder = None if holder.num_workers or self._torch.is_map_style(holder) else holder.dataset
        return holder if hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict") else None

    def __iter__(self) -> Iterator[T]:
        if self.position and not self._resuming:  # The last pass was left before its end.
            self.set_epoch(self.epoch + 1)
        return self._rest()

    def _rest(self) -> Iterator[T]:
        self._resuming = False
        for batch in self._batches():
            self.position += 1
            yield batch
        self.set_epoch(self.epoch + 1)

    def _batches(self) -> Iterator[T]:
        loader, epoch, rank = self._loader, self.epoch, self._rank_and_size()[0]
        if self._is_sequence():
            return (loader[index] for index in range(self.position, len(loader)))
        plain = self._torch and self._torch.is_plain(loader)
        mapped = plain and self._torch.is_map_style(loader)
        for owner in self._torch.samplers(loader) if mapped else [loader.dataset if plain else loader]:
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)
        if not mapped:
            return self._streamed(self._torch.restartable(loader, signals.Shield()) if plain else loader, rank)
        if self.position == self._length():
            return iter(())
        self._inner = self._inner or self._torch.MapLoader(loader, signals.Shield())
        with signals.held_back():
            return self._inner.start(self._seeds, rank, epoch, self.position)  # type: ignore[no-any-return]

    def _streamed(self, source: Iterable[T], rank: int) -> Iterator[T]:
        epoch, done, first = self.epoch, self.position, 0
        if self._own_state is not None and (holder := self._stateful()) is not None:
            holder.load_state_dict(self._own_state)
            first = done
        self._own_state = None
        with seeded(self._seeds, STARTING, rank, epoch), signals.held_back():
            iterator = iter(source)
        for number in itertools.count(first):
            with seeded(self._seeds, FETCHING, rank, epoch, number):
                batch = next(iterator, _END)
            if batch is _END:
                if number < done:
                    raise self._misfit(f"{done} batches were done, and it now ends after {number}")
                return
            if number >= done:
                yield batch

    def _outline(self) -> dict[str, Any]:
        loader = self._loader
        outline = {"length": self._length(), "batch_size": None, "samples": None, "workers": None}
        if self._torch:
            outline["batch_size"] = getattr(loader.batch_sampler, "batch_size", None)
            if not self._torch.is_map_style(loader):
                outline["workers"] = loader.num_workers  # Each worker has its own part of a stream.
            elif hasattr(loader.dataset, "__len__"):
                outline["samples"] = len(loader.dataset)
        return outline

    def state_dict(self) -> dict[str, Any]:
        holder, own = self._stateful(), self._own_state
        return {
            "seeds": list(self._seeds),
            "epoch": self.epoch,
            "position": self.position,
            "ranks": self._rank_and_size()[1],
            "outline": self._outline(),
            "dataset": holder.state_dict() if own is None and holder is not None else own,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position, then, now = state["position"], state["outline"], self._outline()
        resized = state["ranks"] != self._rank_and_size()[1]
        for key in ("samples",) if resized else now:
            if position and then[key] != now[key]:
                raise self._misfit(f"its {key.replace('_', ' ')} was {then[key]}, and is now {now[key]}")
        if resized and then["length"] and now["length"] and position == then["length"]:
            position = now["length"]
        elif resized and (then["length"] is None or then["length"] != now["length"]):
            seen = position * state["ranks"] * (then["batch_size"] or 1)
            position = seen // (self._rank_and_size()[1] * (now["batch_size"] or 1))
        self._seeds, self.epoch, self.position = list(state["seeds"]) or self._seeds, state["epoch"], position
        self._own_state = None if resized else copy.copy(state["dataset"])
        self._resuming = True

    @staticmethod
    def _misfit(reason: str) -> MismatchError:
        return MismatchError(
            f"The loader does not fit the checkpoint, which was taken in mid-epoch: {reason}. "
            "Use the same data and batch size, or resume from a step at the end of an epoch."
        )
