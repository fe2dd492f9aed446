"""`resumable`: a loader that can go on from any batch."""

import copy
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from statekeep.adapters import table as adapters
from statekeep.adapters.generators import Seeds
from statekeep.adapters.loaders import Loader, Pass, SeekableLoader
from statekeep.adapters.protocols import PerRankStateful
from statekeep.adapters.samples import spread_hash
from statekeep.distributed.transports.torch import default_group
from statekeep.run.data.stream import END, Stream, Trail, does_not_fit, warn_of_another_order

T = TypeVar("T")

_FORWARDED = ("dataset", "batch_size", "num_workers", "drop_last", "total_batch_size", "end_of_dataloader", "remainder")

_DRAWN_BY_THE_PROGRAM = (
    "It is probably shuffled with a generator that is not in the state, or shuffled in place outside the state, or it "
    "has changed."
)


class _OpenPass(NamedTuple):
    """A pass that can go on, if the loader is still at this epoch and at the position of its trail."""

    epoch: int
    batches: Iterator[Any]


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
        self._loader = loader if isinstance(loader, Loader) else adapters.as_loader(loader)
        if not hasattr(source := self._loader.source, "__iter__") and not hasattr(source, "__getitem__"):
            raise TypeError(f"Expected a DataLoader, a sequence or an iterable, not a {type(source).__name__}.")
        self._seeds = list(seeds) if seeds else self._loader.draw_seeds(adapters.global_generators())
        self._ranks = ranks
        self._was_just_restored = False
        self._stream = None if isinstance(self._loader, SeekableLoader) else Stream(self._loader)
        self._trail = Trail()
        self._order_to_check: int | None = None
        self._open: _OpenPass | None = None
        self.epoch = 0
        self.position = 0

    def __len__(self) -> int:
        return len(self._loader.source)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name not in _FORWARDED:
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
        return self._loader.hand_out(self._counted(), self.position)

    def _counted(self) -> Iterator[T]:
        self._was_just_restored = False
        opened = self._open_pass()
        self._open = None
        for batch in opened.batches:
            if not self._loader.is_in_memory:
                self._trail.note_batch(self.position, batch)
            self.position += 1
            self._open = opened if self._stream else None  # A stream cannot cheaply be opened here again.
            yield batch
            self._open = None
        self._trail.has_ended = True
        self.set_epoch(self.epoch + 1)

    def _open_pass(self) -> _OpenPass:
        if not self.position:
            self._seeds = self._loader.agree_on_seeds(self._seeds)
        loader, rest, order = self._loader, self._rest(), self._order_to_check
        if self._open and self.position and (self._open.epoch, self._trail.position) == (self.epoch, self.position):
            return self._open
        self._open = self._order_to_check = None
        if self._stream is None:
            assert isinstance(loader, SeekableLoader)
            if self.position and order is not None and order != self._order():
                warn_of_another_order(_DRAWN_BY_THE_PROGRAM)
            self._trail = self._trail if self.position else Trail(self.epoch)
            loader.set_epoch(self.epoch)
            return _OpenPass(self.epoch, loader.batches(rest))
        if self.position:
            self._trail.epoch, self._trail.position = self.epoch, self.position
            return _OpenPass(self.epoch, self._stream.go_on(rest, self._trail))
        batches, self._trail = self._stream.start(rest, self._trail)
        return _OpenPass(self.epoch, batches)

    def _catch_up(self) -> bool:
        """Get ready for the rest of a restored pass. False if its last batch, loaded again, is another."""
        loader, last = self._loader, self.position - 1
        if self._stream is not None and self.position:
            self._open = self._open_pass()
        elif isinstance(loader, SeekableLoader) and last in self._trail.hashes:
            loader.set_epoch(self.epoch)
            self._open = _OpenPass(self.epoch, loader.batches(self._rest()._replace(first_batch=last)))
            return self._trail.agrees_with(last, next(self._open.batches, END))
        return True

    def _rest(self) -> Pass:
        return Pass(
            Seeds(self._seeds, adapters.global_generators()), self._rank_and_size()[0], self.epoch, self.position
        )

    def _order(self) -> int | None:
        """A hash of the batches that are still to come, if they are at hand."""
        return spread_hash(self._loader.source, self.position) if self._loader.is_in_memory and self.position else None

    def _rank_and_size(self) -> tuple[int, int]:
        group = default_group()
        return self._loader.rank_and_size() or self._ranks or ((group.rank(), group.size()) if group else (0, 1))

    def state_dict(self) -> dict[str, Any]:
        """The position, the seeds, the dataset's own state if it has one, and hashes to check a resume by."""
        order = self._order() if self._order_to_check is None else self._order_to_check
        drawn_from = self._loader.order_state() if isinstance(self._loader, SeekableLoader) and self.position else None
        return {
            "seeds": list(self._seeds),
            "epoch": self.epoch,
            "position": self.position,
            "ranks": self._rank_and_size()[1],
            "outline": self._loader.outline(),
            "dataset": self._stream and self._stream.state(self._rest()),
            **({"order": drawn_from} if drawn_from else {}),
            **({"wrapper": wrapper} if (wrapper := self._loader.wrapper_state()) is not None else {}),
            "checks": msgspec.json.encode((order, self._trail)).decode(),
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
            is_unknown = key in ("samples", "workers") and None in (then[key], now[key])
            if position and then[key] != now[key] and not is_unknown:
                raise does_not_fit(f"its {key.replace('_', ' ')} was {then[key]}, and is now {now[key]}")
        if is_resized and then["length"] and now["length"] and position == then["length"]:
            position = now["length"]
        elif is_resized and (then["length"] is None or then["length"] != now["length"]):
            samples_seen = position * state["ranks"] * (then["batch_size"] or 1)
            position = samples_seen // (ranks * (now["batch_size"] or 1))
        self._seeds, self.epoch, self.position = list(state["seeds"]) or self._seeds, state["epoch"], position
        self._order_to_check, self._trail = (None, Trail()) if is_resized else _checks_in(state)
        if self._stream is not None:
            self._stream.restore(None if is_resized else copy.copy(self._loader.dataset_state_in(state)))
        if "wrapper" in state:
            self._loader.restore_wrapper_state(state["wrapper"])
        if isinstance(self._loader, SeekableLoader):
            self._loader.restore_order_state(state.get("order") if position else None)
        self._was_just_restored, self._open = True, None


def _checks_in(state: Mapping[str, Any]) -> tuple[int | None, Trail]:
    """Early releases stored none."""
    return msgspec.json.decode(state["checks"], type=tuple[int | None, Trail]) if "checks" in state else (None, Trail())


# What a run needs of a `Resumable`, and users do not.


def wrapping(loader: Loader, seeds: Sequence[int] | None, ranks: tuple[int, int]) -> Resumable[Any]:
    return loader.source if isinstance(loader.source, Resumable) else Resumable(loader, seeds, ranks)


def rest_of_pass(loader: Resumable[T]) -> Iterator[T]:
    """Go on from the loader's position, even if the last pass was left before its end."""
    return loader._rest_of_pass()  # noqa: SLF001


def catch_up(loader: Resumable[Any]) -> bool:
    return loader._catch_up()  # noqa: SLF001


def forget_order(loader: Resumable[Any]) -> None:
    loader._order_to_check = None  # noqa: SLF001


def close_pass(loader: Resumable[Any]) -> None:
    loader._open = None  # noqa: SLF001


def seeds_of(loader: Resumable[Any]) -> list[int]:
    return loader._seeds  # noqa: SLF001


def could_have_given(loader: Loader, state: Mapping[str, Any], rank: int) -> bool:
    """Whether a stream, taken back to just before a stored state, gives the batch that was given there."""
    at = Pass(Seeds(state["seeds"], adapters.global_generators()), rank, 0, 0)
    return Stream(loader).could_have_left(_checks_in(state)[1], at)
