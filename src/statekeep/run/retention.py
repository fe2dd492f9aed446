"""Which steps survive."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from statekeep.formats.steps import Step, ranked


@dataclasses.dataclass(frozen=True, kw_only=True)
class Keep:
    """A step survives if any rule keeps it, and the latest always does. With no rule, every step does."""

    last: int | None = None
    """The newest this many."""
    best: int | None = None
    """The best this many by `metric`."""
    metric: str | None = None
    mode: Literal["min", "max"] = "min"
    every: int | None = None
    """Each step that is a multiple of this."""

    def __post_init__(self) -> None:
        for name, least in (("last", 0), ("best", 0), ("every", 1)):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < least):
                raise ValueError(f"Keep's {name} must be a whole number from {least} up, not {value!r}.")
        if self.mode not in ("min", "max"):
            raise ValueError(f'Keep\'s mode must be "min" or "max", not {self.mode!r}.')
        if self.best and not self.metric:
            raise ValueError('Keep\'s best needs a metric to rank by, such as metric="val_loss".')


def to_prune(keep: Keep, steps: Sequence[Step]) -> list[Step]:
    """`steps` is oldest first."""
    if keep.last is None and keep.best is None and keep.every is None:
        return []
    kept = [
        *steps[-(keep.last or 1) :],
        *(ranked(steps, keep.metric, keep.mode)[: keep.best] if keep.best else ()),
    ]
    numbers = {step.step for step in kept}
    return [step for step in steps if step.step not in numbers and not (keep.every and step.step % keep.every == 0)]
