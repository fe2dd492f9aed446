"""When a save is due."""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any


def check_interval(every: object) -> None:
    is_valid = every > timedelta(0) if isinstance(every, timedelta) else type(every) is int and every > 0
    if every is not None and not is_valid:
        raise ValueError(f"every must be a positive number of steps or a timedelta, not {every!r}.")


class Schedule:
    def __init__(self, every: int | timedelta | None) -> None:
        self._every = every
        self._passed_multiple = False
        self._last_save = time.monotonic()
        self.requested: dict[str, float] | None = None
        """The metrics that the program has asked to be saved with the next step. None if it has asked for no save."""

    def request(self, metrics: Mapping[str, Any]) -> None:
        numbers = {}
        for name, value in metrics.items():
            try:
                numbers[str(name)] = float(value.item() if hasattr(value, "item") else value)
            except (TypeError, ValueError, RuntimeError):
                raise TypeError(f"The metric {name} must be one number, and is a {type(value).__name__}.") from None
        self.requested = {**(self.requested or {}), **numbers}

    def drop_request(self) -> None:
        self.requested = None

    def note_step(self, step: int) -> None:
        self._passed_multiple |= isinstance(self._every, int) and step % self._every == 0

    def note_saved(self) -> None:
        self.requested, self._passed_multiple, self._last_save = None, False, time.monotonic()

    def is_due(self) -> bool:
        every = self._every
        is_time = isinstance(every, timedelta) and time.monotonic() - self._last_save >= every.total_seconds()
        return self._passed_multiple or is_time or self.requested is not None
