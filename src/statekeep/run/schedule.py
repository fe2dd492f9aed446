"""When a save is due, and whether this is a point at which it can be taken."""

import sys
import time
from datetime import timedelta
from typing import Any

from statekeep.distributed.group import Group
from statekeep.errors import warn
from statekeep.frameworks.capture import find_objects

_OVERDUE = 200


class NoGradients:
    """Stands in for `Gradients` in a program without PyTorch."""

    def begin_item(self) -> None: ...
    def end_item(self) -> None: ...
    def close(self) -> None: ...
    def load(self, states: list[dict[str, Any]], *, pending: bool) -> None: ...

    def accumulating(self) -> bool:
        return False

    def hidden(self) -> bool:
        return False

    def state(self) -> list[dict[str, Any]]:
        return []


def check_interval(every: object) -> None:
    if every is not None and not (
        every > timedelta(0) if isinstance(every, timedelta) else type(every) is int and every > 0
    ):
        raise ValueError(f"every must be a positive number of steps or a timedelta, not {every!r}.")


class Schedule:
    def __init__(self, every: int | timedelta | None, group: Group, state: object) -> None:
        self._every, self._group = every, group
        self.gradients: Any = NoGradients()
        if "torch" in sys.modules:
            from statekeep.frameworks.torch_gradients import Gradients

            self.gradients = Gradients(find_objects(state))
        self.saved()

    def saved(self) -> None:
        self.metrics: dict[str, float] | None = None
        """What was reported since the last save; None if no save was asked for."""
        self._due = False
        self._waited = 0
        self._last = time.monotonic()

    def ask(self, metrics: dict[str, Any]) -> None:
        numbers = {}
        for name, value in metrics.items():
            try:
                numbers[str(name)] = float(value.item() if hasattr(value, "item") else value)
            except (TypeError, ValueError, RuntimeError):
                raise TypeError(f"The metric {name} must be one number, and is a {type(value).__name__}.") from None
        self.metrics = {**(self.metrics or {}), **numbers}

    def stepped(self, step: int) -> None:
        self._due |= isinstance(self._every, int) and step % self._every == 0

    def is_due(self) -> bool:
        timed = isinstance(self._every, timedelta) and time.monotonic() - self._last >= self._every.total_seconds()
        return self._due or timed or self.metrics is not None

    def allows(self, *, forced: bool) -> bool:
        """Whether a save that is wanted can be taken now. Every rank must ask."""
        accumulating, hidden = self._group.maximum(self.gradients.accumulating(), self.gradients.hidden())
        self._waited += accumulating
        if hidden and forced:
            warn("FSDP holds gradients that it has not reduced. This save lacks them, so a resume is not exact.")
        elif self._waited == _OVERDUE:
            ending = "It goes on waiting." if hidden else "It is taken now, with the gradients."
            warn(f"A save has waited {_OVERDUE} items for every optimizer to use or clear its gradients. {ending}")
        return forced or not accumulating or (self._waited >= _OVERDUE and not hidden)
