"""Keep the journal as the program goes along."""

from typing import Any

import msgspec

from statekeep.adapters import table as adapters
from statekeep.adapters.generators import same_states
from statekeep.run.journal import Event, Journal, Kind, Stretch
from statekeep.run.state import small_values
from statekeep.run.state.frozen import freeze
from statekeep.run.state.small_values import Reading, SmallValues

_MOST_BYTES = 8 << 20
"""Of earlier values. An epoch loop of the program's own adds a stretch for each epoch, so the oldest have to go."""


class Recorder:
    def __init__(self, values: SmallValues) -> None:
        self._values = values
        self.journal = Journal()
        self._start: tuple[Reading, dict[str, Any]] | None = None
        self._nbytes = 0
        self._oldest_kept = 1
        """The first stretch always stays."""

    def begin_stretch(self) -> dict[str, Any]:
        """Returns the global generators' states."""
        self._start = self._values.read(), adapters.generator_states()
        return self._start[1]

    def stretch_so_far(self) -> Stretch:
        if self._start is None:  # A loop was left in a way that could not be seen.
            return Stretch()
        (values, generators), now = self._start, self._values.read()
        current = adapters.generator_states()
        drawn_from = {key: state for key, state in generators.items() if not same_states(state, current.get(key))}
        frozen = freeze(drawn_from) if drawn_from else None
        return Stretch(frozen, small_values.changed(values, now), small_values.made(values, now))

    def add(self, event: Event) -> None:
        events, self._start = self.journal.events, None
        if event.kind.is_loop and not event.in_epoch and (left := self.journal.last_outer_loop()):
            self._drop_epoch_of(left)
        events.append(event)
        self._nbytes += 0 if event.in_epoch else event.before.nbytes
        while self._nbytes > _MOST_BYTES and self._oldest_kept < len(events) - 1:
            oldest = events[self._oldest_kept]
            self._nbytes -= oldest.before.nbytes
            oldest.before, self._oldest_kept = (
                msgspec.structs.replace(oldest.before, generators=None, values=[]),
                self._oldest_kept + 1,
            )

    def _drop_epoch_of(self, loop: Event) -> None:
        if loop.kind is Kind.EPOCHS:
            self.journal.events[:] = [event for event in self.journal.events if not event.in_epoch]

    def end_epoch(self) -> None:
        while self.journal.events[-1].in_epoch:
            self.journal.events.pop()
