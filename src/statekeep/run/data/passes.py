"""Where the next pass over a loader starts, and getting there after a resume."""

import enum
from collections.abc import Iterator
from typing import Any

from statekeep.adapters import table as adapters
from statekeep.adapters.generators import same_states
from statekeep.adapters.loaders import Loader
from statekeep.distributed.group import Group
from statekeep.errors import MismatchError, log
from statekeep.run.data import resumable
from statekeep.run.data.hidden_state import HiddenState
from statekeep.run.data.known import Known, KnownLoaders
from statekeep.run.data.resumable import Resumable
from statekeep.run.data.stream import warn_of_another_order
from statekeep.run.record import Progress, RankRecord, Slot
from statekeep.run.state import small_values
from statekeep.run.state.parts import Parts
from statekeep.run.state.small_values import Earlier, SmallValues


class Start(enum.Enum):
    NEW_PASS = enum.auto()
    REST_OF_PASS = enum.auto()
    AFTER_PASS = enum.auto()
    """The step was saved in this loop, after its pass had ended."""


class Passes:
    def __init__(
        self, group: Group, parts: Parts, values: SmallValues, stored: RankRecord | None, *, strict: bool
    ) -> None:
        self._group, self._parts, self._values, self._strict = group, parts, values, strict
        self.loaders = KnownLoaders(stored.loaders if stored else [], group.rank, parts)
        self.seeds = stored.seeds if stored else None
        self.drawn_from: list[Earlier] = stored.notes.before_the_pass if stored else []
        """What the current pass's first batch changed in the state, as a sampler with a generator there does."""
        self._must_catch_up = False
        self._hidden_state = HiddenState(parts)

    def begin_loop(
        self, loader: Loader, slot: Slot | None, progress: Progress, *, spans_passes: bool, reenters: int | None
    ) -> tuple[Known, Start]:
        """`spans_passes` is true of a loop with `until`. `reenters` is given if the step was saved in this loop."""
        previous = self.loaders.current
        known = self.loaders.recognise(loader, slot, reenters, spans_passes=spans_passes)
        if previous is not None and previous is not known and previous.wrapper is not None:
            resumable.close_pass(previous.wrapper)
        self.loaders.use(known)
        assert known.loader is not None
        if known.wrapper is None:
            known.wrapper = resumable.wrapping(known.loader, self.seeds, (self._group.rank, self._group.size))
            if known.wrapper is not loader.source:
                self.seeds = resumable.seeds_of(known.wrapper) or self.seeds
        stored, known.stored = known.stored, None
        position = known.wrapper.position if stored is None else stored["position"]
        goes_on = known is previous and (reenters is not None or (spans_passes and position > 0))
        start = Start.REST_OF_PASS if goes_on else Start.NEW_PASS
        if stored is not None and goes_on and self._go_back(known.wrapper, stored):
            known.guess_matters = True
            start = Start.AFTER_PASS if stored["epoch"] == progress.passes else Start.REST_OF_PASS
        elif stored is not None:
            known.wrapper.load_state_dict({**stored, "position": 0})  # A dataset may keep state between epochs.
            start = Start.NEW_PASS
        if start is Start.NEW_PASS:
            self._hidden_state.check_new_pass(known)
            known.wrapper.position = 0  # Even if this loop is empty, no later one goes on with the old pass.
        if reenters is None:  # The code before this loop may have shuffled the data.
            resumable.forget_order(known.wrapper)
        return known, start

    def _go_back(self, wrapper: Resumable[Any], stored: dict[str, Any]) -> bool:
        """False if the loader has changed, so that a new pass must start."""
        try:
            wrapper.load_state_dict(stored)
        except MismatchError as error:
            if self._strict:
                raise MismatchError(f"{error} With strict=False, the run starts a new pass.") from None
            log.warning("statekeep: the loader has changed, so its position is not restored and a new pass starts")
            return False
        self._must_catch_up = True
        return True

    def _catch_up(self, wrapper: Resumable[Any]) -> None:
        """What the loader draws on its way, it has drawn before."""
        values, generators = self._read_other_values(), adapters.generator_states()
        self._values.rewind(self.drawn_from)
        at_pass_start = self._read_other_values()
        is_same_batch = resumable.catch_up(wrapper)
        now = self._read_other_values()
        has_drawn = small_values.changed(at_pass_start, now) or not same_states(generators, adapters.generator_states())
        self._values.rewind(small_values.changed(values, now))
        adapters.set_generator_states(generators)
        if not is_same_batch and not has_drawn:
            warn_of_another_order(
                "The last batch before the save, loaded again, is another. The dataset or its sampler probably draws "
                "from a generator that is not in the state, or the data has changed."
            )

    def _read_other_values(self) -> small_values.Reading:
        """The loader may be in the state too, and its own state is not to be put back under it."""
        current = self.loaders.current
        own = [current.loader.source, current.loader.stateful_dataset()] if current and current.loader else []
        return self._values.read(
            skip=[path for path, part in self._parts.all().items() if any(part is it for it in own if it is not None)]
        )

    def batches(self, known: Known, start: Start, progress: Progress) -> Iterator[Any]:
        wrapper = known.wrapper
        assert wrapper is not None
        if start is not Start.REST_OF_PASS:
            wrapper.epoch, wrapper.position = progress.passes, 0
        progress.passes = wrapper.epoch + 1
        batches = resumable.rest_of_pass(wrapper)
        if wrapper.position:
            return self._after_catching_up(wrapper, batches)
        self._must_catch_up = False
        self.drawn_from = []
        return batches if known.loader and known.loader.is_in_memory else self._noting_first_draws(batches)

    def _after_catching_up(self, wrapper: Resumable[Any], batches: Iterator[Any]) -> Iterator[Any]:
        if self._must_catch_up:
            self._must_catch_up = False
            self._catch_up(wrapper)
        yield from batches

    def _noting_first_draws(self, batches: Iterator[Any]) -> Iterator[Any]:
        before: small_values.Reading | None = self._read_other_values()
        for batch in batches:
            if before is not None:
                self.drawn_from, before = small_values.changed(before, self._read_other_values()), None
            yield batch

    def batches_left(self, loader: Loader, progress: Progress, *, reenters: bool) -> int | None:
        """In a loop of one pass that is about to begin."""
        length, current = loader.length(), self.loaders.current
        if length is None or not reenters or current is None or current.stored is None:
            return length
        return 0 if current.stored["epoch"] == progress.passes else max(0, length - int(current.stored["position"]))

    def close(self) -> None:
        if (current := self.loaders.current) is not None and current.wrapper is not None:
            resumable.close_pass(current.wrapper)
