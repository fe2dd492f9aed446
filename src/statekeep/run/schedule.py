"""When a save is due, and when the run is to stop."""

import dataclasses
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Literal, TypeAlias

from statekeep.run.measurements import Measurement

Interval: TypeAlias = int | timedelta | Literal["auto"] | None


def check_interval(every: object) -> None:
    is_valid = every > timedelta(0) if isinstance(every, timedelta) else type(every) is int and every > 0
    if every is not None and not is_valid and every != "auto":
        raise ValueError(f'every must be a positive number of steps, a timedelta or "auto", not {every!r}.')


def check_time_limit(limit: object) -> None:
    if limit is not None and not (isinstance(limit, timedelta) and limit > timedelta(0)):
        raise ValueError(f"time_limit must be a positive timedelta, not {limit!r}.")


def as_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in metrics.items():
        try:
            numbers[str(name)] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"The metric {name} must be one number, and is a {type(value).__name__}.") from None
    return numbers


@dataclasses.dataclass(frozen=True)
class Wishes:
    """What the program has asked for since the last save."""

    save: bool = False
    save_itself: bool = False
    """Whether a save was asked for with no metric."""
    stop: bool = False
    finish: bool = False
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    measurements: Mapping[str, Measurement] = dataclasses.field(default_factory=dict)
    """By metric. One that is saved as soon as it is reported has none."""


class Schedule:
    def __init__(self, every: Interval, time_limit: timedelta | None, entered: float) -> None:
        self._every = every
        self._deadline = None if time_limit is None else entered + time_limit.total_seconds()
        self._passed_multiple = self._has_made_progress = False
        self.has_unsaved_steps = False
        self._last_save = time.monotonic()
        self.wishes = self._held = Wishes()
        self.requests = 0
        """How often the program has asked for anything."""

    def request_save(self, metrics: Mapping[str, float], measurement: Measurement | None = None) -> None:
        measurements = {name: earlier for name, earlier in self.wishes.measurements.items() if name not in metrics}
        measurements |= dict.fromkeys(metrics, measurement) if measurement else {}
        save_itself, metrics = self.wishes.save_itself or not metrics, {**self.wishes.metrics, **metrics}
        self._request(save=True, save_itself=save_itself, metrics=metrics, measurements=measurements)

    def take_over_save(self, metrics: Mapping[str, float]) -> None:
        """One that an earlier launch was about to make. It is no request of this one's, and no replay drops it."""
        self.wishes = self._held = Wishes(save=True, save_itself=True, metrics=metrics)

    def request_stop(self) -> None:
        self._request(stop=True)

    def request_finish(self) -> None:
        self._request(finish=True)

    def _request(self, **changes: Any) -> None:
        self.wishes, self.requests = dataclasses.replace(self.wishes, **changes), self.requests + 1

    def hold_requests(self) -> None:
        """Those made so far survive `drop_requests`, until the next save."""
        self._held = self.wishes

    def settle_stop(self, *, is_new: bool) -> None:
        """A stop that replayed code has asked for counts only if that code did not ask for it the first time."""
        self._held = dataclasses.replace(self._held, stop=self._held.stop or (self.wishes.stop and is_new))
        self.wishes = dataclasses.replace(self.wishes, stop=self._held.stop)

    def drop_requests(self) -> None:
        self.wishes = self._held

    def note_step(self, step: int) -> None:
        self._passed_multiple |= isinstance(self._every, int) and step % self._every == 0
        self._has_made_progress = self.has_unsaved_steps = True

    def note_saved(self) -> None:
        self.wishes = self._held = Wishes()
        self._passed_multiple = self.has_unsaved_steps = False
        self._last_save = time.monotonic()

    def note_own_step(self) -> None:
        self._has_made_progress = True

    def is_due(self) -> bool:
        return self.is_time_to_save() or self.wishes.save

    def is_time_to_save(self) -> bool:
        every = self._every
        is_time = isinstance(every, timedelta) and time.monotonic() - self._last_save >= every.total_seconds()
        return self._passed_multiple or is_time

    def must_stop(self) -> bool:
        """A launch does one step at least, or else a slow start would be all that any launch does."""
        is_out_of_time = self._deadline is not None and time.monotonic() >= self._deadline
        return self.wishes.stop or (is_out_of_time and self._has_made_progress)
