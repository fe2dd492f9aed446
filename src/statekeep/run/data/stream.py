"""Get back to a place in a loader that cannot start at any batch, and check that it is the same place.

A stream's `state_dict` may leave something out, such as a shuffle buffer. So the stream keeps a state from just before
its last batch, and a hash of that batch. Its state is trusted if loading the one gives the other.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from statekeep.adapters.generators import Use
from statekeep.adapters.loaders import Loader, Pass
from statekeep.adapters.samples import sample_hash
from statekeep.errors import MismatchError, log, warn
from statekeep.run.state.frozen import freeze, thaw

END: Any = object()

_STATE_BYTES_PER_BATCH = 16 << 10
"""A larger state is read less often than at every batch."""
_FEW_BATCHES = 32


class Trail(msgspec.Struct):
    """What the last pass over a loader has left to check a resume by."""

    epoch: int = -1
    position: int = 0
    has_ended: bool = False
    hashes: dict[int, int] = {}
    """By a batch's number: of the first, of the last, and of some between."""
    recent_state: tuple[int, bytes] | None = None
    """A position before the last batch, and the stream's state there."""
    first_states: list[bytes] = []
    """The stream's state just after the pass's iterator was made, and just before."""

    def note_batch(self, number: int, batch: object) -> None:
        if (last := number - 1) & (last - 1):  # Those at the powers of two stay.
            self.hashes.pop(last, None)
        self.hashes[number], self.position = sample_hash(batch), number + 1

    def wants_state_at(self, number: int) -> bool:
        recent = self.recent_state
        return recent is None or number > recent[0] + len(recent[1]) // _STATE_BYTES_PER_BATCH

    def agrees_with(self, number: int, batch: object) -> bool:
        return number not in self.hashes or self.hashes[number] == sample_hash(batch)


class _Read(NamedTuple):
    state: bytes | None
    """The stream's state before the batch, if the trail wants it."""
    batch: Any


class Stream:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._restored: Any = None
        """The dataset's state at the program's position, while it is itself elsewhere: restored, or read ahead."""
        self._keeps_loaded_place = self._has_given_a_state = False

    def restore(self, state: Any) -> None:
        self._restored = state
        self._has_given_a_state |= state is not None

    def state(self, at: Pass) -> Any:
        return self._own_state(self._loader, at) if self._restored is None else self._restored

    def start(self, new: Pass, last: Trail) -> tuple[Iterator[Any], Trail]:
        loader = self._loader
        if loader.announces_last_batch:  # If the pass is left early, the next one must undo the reading ahead.
            self._note_fresh_state(new)
        if self._restored is not None and loader.stateful_dataset() is not None:
            self._leave_as_the_last_pass_did(new._replace(epoch=last.epoch, first_batch=last.position), last)
        if self._keeps_loaded_place and loader.fresh_state is not None:
            _load(loader, thaw(loader.fresh_state))
        self._restored, self._keeps_loaded_place = None, False
        loader.set_epoch(new.epoch)
        before = self._frozen_state(new)
        iterator = _start(loader, new)
        states = [state for state in dict.fromkeys([self._frozen_state(new), before]) if state is not None]
        trail = Trail(new.epoch, first_states=states)
        return self._rest(iterator, new, trail), trail

    def go_on(self, rest: Pass, trail: Trail) -> Iterator[Any]:
        loader = self._loader
        loader.set_epoch(rest.epoch)
        if self._restored is None or loader.stateful_dataset() is None:
            iterator = _start(loader, rest)
            if not _skip(iterator, rest, 0, trail, stops_at_a_difference=False):
                warn_of_another_order(
                    "The stream gave other batches when it was read again from the start of the pass. It probably "
                    "keeps a position or a generator of its own: give it state_dict and load_state_dict."
                )
        else:
            self._look_at_fresh_dataset(rest, trail)
            is_trusted = trail.recent_state is None or (
                loader.can_go_on_from_state and self._restored_state_is_exact(rest, trail)
            )
            read_again = None if is_trusted else self._read_again(rest, trail)
            iterator = self._load_restored(rest) if read_again is None else read_again
        return self._rest(iterator, rest, trail)

    def could_have_left(self, trail: Trail, at: Pass) -> bool:
        """Whether this stream gives the trail's batches, given the states before them."""
        self._note_fresh_state(at)
        before, last = self._loader.fresh_state, at._replace(epoch=trail.epoch, first_batch=trail.position)
        try:
            if _from_recent_state(self._loader.scratch_copy(), last, trail) is not None:
                return True
            if not trail.first_states:
                return False
            # Its state may be exact only at the start of a pass.
            _load(trial := self._loader.scratch_copy(), thaw(trail.first_states[0]))
            trial.set_epoch(last.epoch)
            return _skip(_start(trial, last), last._replace(first_batch=min(last.first_batch, _FEW_BATCHES)), 0, trail)
        except Exception:  # The state may be another stream's, which this one can refuse in any way.
            return False
        finally:
            if before is not None and self._frozen_state(at) != before:  # The copy shares something with it.
                _load(self._loader, thaw(before))

    def _rest(self, iterator: Iterator[Any], rest: Pass, trail: Trail) -> Iterator[Any]:
        if self._loader.announces_last_batch:
            # The first read is not left for later: the saved state had seen it, and so it is part of catching up.
            return self._one_ahead(iterator, rest, trail, self._read(iterator, rest, rest.first_batch, trail))
        return self._one_by_one(iterator, rest, trail)

    def _one_by_one(self, iterator: Iterator[Any], rest: Pass, trail: Trail) -> Iterator[Any]:
        for number in itertools.count(rest.first_batch):
            state = self._frozen_state(rest._replace(first_batch=number)) if trail.wants_state_at(number) else None
            batch = _fetch(iterator, rest, number)
            self._restored = None
            if batch is END:
                return
            if state is not None:
                trail.recent_state = number, state
            yield batch

    def _one_ahead(self, iterator: Iterator[Any], rest: Pass, trail: Trail, ahead: _Read) -> Iterator[Any]:
        for number in itertools.count(rest.first_batch):
            if ahead.batch is END:
                self._restored = None
                return
            read, ahead = ahead, self._read(iterator, rest, number + 1, trail)
            if read.state is not None:
                trail.recent_state = number, read.state
            self._loader.is_at_last_batch = ahead.batch is END
            yield read.batch

    def _read(self, iterator: Iterator[Any], rest: Pass, number: int, trail: Trail) -> _Read:
        """Read a batch that the program has not asked for, and go on reporting the state from before it."""
        self._restored = copy.deepcopy(self._own_state(self._loader, rest._replace(first_batch=number)))
        state = self._frozen_state(rest) if trail.wants_state_at(number) else None
        return _Read(state, _fetch(iterator, rest, number))

    def _own_state(self, loader: Loader, at: Pass) -> Any:
        if (dataset := loader.stateful_dataset()) is None:
            return None
        # torchdata's loader starts a pass to have a state.
        seeded = contextlib.nullcontext() if at.first_batch else at.seeds.applied(Use.STARTING, at.rank, at.epoch)
        try:
            with seeded:
                state = dataset.state_dict()
        except (AttributeError, NotImplementedError) as error:
            if self._has_given_a_state:
                raise
            log.warning(
                "statekeep: the loader's state_dict does not work (%r), so a resume reads its pass again", error
            )
            loader.has_no_state = True
            return None
        self._has_given_a_state = True
        return state

    def _frozen_state(self, at: Pass) -> bytes | None:
        return None if (state := self.state(at)) is None else freeze(state)

    # Getting back.

    def _note_fresh_state(self, at: Pass) -> None:
        if self._loader.fresh_state is None:
            self._loader.fresh_state = freeze(self._own_state(self._loader, at._replace(first_batch=0)))

    def _look_at_fresh_dataset(self, at: Pass, trail: Trail) -> None:
        self._loader.set_epoch(at.epoch)
        self._note_fresh_state(at)
        position, in_mid_pass = trail.recent_state or (0, None)
        if not position:
            in_mid_pass = None if trail.has_ended else freeze(self._restored)
        if in_mid_pass is not None:
            self._keeps_loaded_place = _starts_every_pass_at(self._loader.scratch_copy(), in_mid_pass, at, trail)

    def _restored_state_is_exact(self, rest: Pass, trail: Trail) -> bool:
        """Whether it gives the batches that come after the last one, if that is read again."""
        trial, restored = self._loader.scratch_copy(), freeze(self._restored)
        if (iterator := _from_recent_state(trial, rest, trail)) is None or restored is None:
            return False
        is_same_state = freeze(self._own_state(trial, rest)) == restored
        count = 1 if is_same_state else _FEW_BATCHES
        expected = _next_hashes(iterator, rest, count)
        # A stream that has lost a small buffer may agree by luck, above all at the ends of a pass.
        is_short, is_at_the_end = rest.first_batch <= _FEW_BATCHES, len(expected) < count
        if rest.first_batch == 1 or sum([is_short, is_at_the_end, not is_same_state]) > 1:
            return False
        _load(trial := self._loader.scratch_copy(), thaw(restored))
        return _next_hashes(_start(trial, rest), rest, count) == expected

    def _read_again(self, rest: Pass, trail: Trail) -> Iterator[Any] | None:
        for state in (*trail.first_states, *filter(None, [self._loader.fresh_state])):
            _load(self._loader, thaw(state))
            if _skip(iterator := _start(self._loader, rest), rest, 0, trail):
                return iterator
        warn_of_another_order(
            "The stream's own state does not bring back the batches that it gave, and nor does reading it again. Its "
            "state_dict probably lacks a generator. The run goes on from that state."
        )
        return None

    def _load_restored(self, rest: Pass) -> Iterator[Any]:
        _load(self._loader, self._restored)
        return _start(self._loader, rest)

    def _leave_as_the_last_pass_did(self, last: Pass, trail: Trail) -> None:
        """To load a state is to ask for the rest of a pass, which is not what a new pass gives. So end the old one."""
        loader = self._loader
        if not trail.position:
            _load(loader, self._restored)
            return
        self._look_at_fresh_dataset(last, trail)
        if self._keeps_loaded_place:
            return
        trial = loader.scratch_copy()
        is_trusted = loader.can_go_on_from_state and _from_recent_state(trial, last, trail) is not None
        if is_trusted and trail.position <= _FEW_BATCHES and not trail.has_ended:
            is_trusted = freeze(self._own_state(trial, last)) == freeze(self._restored)
        iterator = _from_recent_state(loader, last, trail) if is_trusted else self._read_again(last, trail)
        if iterator is not None and trail.has_ended:
            _fetch(iterator, last, trail.position)
        del iterator
        if freeze(self._own_state(loader, last)) != freeze(self._restored):  # The program has changed it since.
            _load(loader, self._restored)


def _load(loader: Loader, state: Any) -> None:
    loader.stateful_dataset().load_state_dict(state)


def _start(loader: Loader, at: Pass) -> Iterator[Any]:
    with at.seeds.applied(Use.STARTING, at.rank, at.epoch):
        return iter(loader.stream())


def _fetch(iterator: Iterator[Any], at: Pass, number: int) -> Any:
    with at.seeds.applied(Use.FETCHING, at.rank, at.epoch, number):
        return next(iterator, END)


def _next_hashes(iterator: Iterator[Any], rest: Pass, count: int) -> list[int]:
    batches = (_fetch(iterator, rest, rest.first_batch + number) for number in range(count))
    return [sample_hash(batch) for batch in itertools.takewhile(lambda batch: batch is not END, batches)]


def _skip(iterator: Iterator[Any], rest: Pass, first: int, trail: Trail, *, stops_at_a_difference: bool = True) -> bool:
    """Read up to the rest of the pass. Returns whether the batches were those of the trail."""
    agrees = True
    for number in range(first, rest.first_batch):
        batch = _fetch(iterator, rest, number)
        agrees = agrees and batch is not END and trail.agrees_with(number, batch)
        if not agrees and stops_at_a_difference:
            break
        if batch is END:
            raise does_not_fit(f"{rest.first_batch} batches were done, and it now ends after {number}")
    return agrees


def _from_recent_state(loader: Loader, rest: Pass, trail: Trail) -> Iterator[Any] | None:
    if trail.recent_state is None:
        return None
    position, state = trail.recent_state
    loader.set_epoch(rest.epoch)
    _load(loader, thaw(state))
    iterator = _start(loader, rest)
    return iterator if _skip(iterator, rest, position, trail) else None


def _starts_every_pass_at(loader: Loader, state: bytes, at: Pass, trail: Trail) -> bool:
    """Whether a state from mid-pass, once loaded, is where later passes start too. It is so in `datasets`."""
    _load(loader, thaw(state))
    dataset = loader.innermost_dataset()

    def first_batch_and_state() -> tuple[int, bytes | None]:
        batch = sample_hash(_fetch(_start(loader, at), at, 0))
        return batch, freeze(dataset.state_dict()) if hasattr(dataset, "state_dict") else None

    first, second = first_batch_and_state(), first_batch_and_state()
    return first == second and first[0] != trail.hashes.get(0) and first[1] != state


def warn_of_another_order(cause: str) -> None:
    warn(f"The data is not in the order that it had when it was saved, so the resume is not exact. {cause}")


def does_not_fit(reason: str) -> MismatchError:
    return MismatchError(
        f"The loader does not fit the checkpoint, which was taken in mid-epoch: {reason}. "
        "Use the same data and batch size, or resume from a step at the end of an epoch."
    )
