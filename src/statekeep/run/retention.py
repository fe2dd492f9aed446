"""Which steps survive."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal

from statekeep.native.steps import StoredStep, ranked


@dataclasses.dataclass(frozen=True, kw_only=True)
class Keep:
    """Which of a run's steps survive. A step survives if any rule keeps it, and with no rule every step does.

    These always survive: the latest step, the one written last, the newest one without NaN, and any link or copy that
    you made.

    Args:
        last: Keep this many of the newest steps.
        best: Keep this many of the best steps, by `metric`.
        metric: The name of a metric that the program reports. It also decides `run.best`.
        mode: `"min"` if a lower value of the metric is better, and `"max"` if a higher one is.
        every: Keep each saved step whose number is a multiple of this.

    Raises:
        ValueError: A count is not a whole number, `mode` is unknown, or `best` has no `metric`.

    Example:
        ```python
        keep = sk.Keep(last=3, best=1, metric="val_loss", every=10_000)
        ```
    """

    last: int | None = None
    best: int | None = None
    metric: str | None = None
    mode: Literal["min", "max"] = "min"
    every: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("last", 0), ("best", 0), ("every", 1)):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < least):
                raise ValueError(f"Keep's {name} must be a whole number from {least} up, not {value!r}.")
        if self.mode not in ("min", "max"):
            raise ValueError(f'Keep\'s mode must be "min" or "max", not {self.mode!r}.')
        if self.best and not self.metric:
            raise ValueError('Keep\'s best needs a metric to rank by, such as metric="val_loss".')


def has_rule(keep: Keep) -> bool:
    return (keep.last, keep.best, keep.every) != (None, None, None)


def _milestones(keep: Keep, steps: Sequence[StoredStep]) -> set[StoredStep]:
    return {step for step in steps if keep.every and step.number % keep.every == 0}


def kept_by_comparison(keep: Keep, steps: Sequence[StoredStep]) -> set[StoredStep]:
    """The steps that survive for how they compare with the others. `steps` is oldest first, and not empty."""
    last_written = max(steps, key=lambda step: step.record.serial)  # Its number may have gone backwards.
    return {*steps[-(keep.last or 1) :], last_written, *_best(keep, steps), *_without_nan(steps, last_written)}


def _best(keep: Keep, steps: Sequence[StoredStep]) -> list[StoredStep]:
    """Until a step has the metric, whose name may be mistyped, the steps keep the ranking that they were saved with."""
    recorded = [(step.record.metric, step.record.mode) for step in reversed(steps) if step.record.metric]
    rankings = dict.fromkeys([(keep.metric, keep.mode), *recorded]) if keep.best else {}
    return next(filter(None, (ranked(steps, *ranking) for ranking in rankings)), [])[: keep.best]


def _without_nan(steps: Sequence[StoredStep], last_written: StoredStep) -> Iterator[StoredStep]:
    """The newest step that has none. In a run that has diverged, that may be any step which was never searched."""
    for step in reversed(steps):
        if step.record.has_nan is False:
            yield step
            return
        if step.record.has_nan is None and last_written.record.has_nan:
            yield step


def to_prune(keep: Keep, steps: Sequence[StoredStep]) -> list[StoredStep]:
    if not steps or not has_rule(keep):
        return []
    kept = kept_by_comparison(keep, steps) | _milestones(keep, steps)
    return [step for step in steps if step not in kept]


def best_and_milestones(keep: Keep, steps: Sequence[StoredStep]) -> set[StoredStep]:
    keeps_all = not has_rule(keep)
    ranking = dataclasses.replace(keep, best=1) if keeps_all and keep.metric else keep  # So that `run.best` is right.
    return {*_best(ranking, steps), *_milestones(keep, steps)}


def never_skipped(keep: Keep, steps: Sequence[StoredStep]) -> set[StoredStep]:
    """The steps that a drain must not pass over: all that survive for anything but being among the last few."""
    return best_and_milestones(keep, steps) | kept_by_comparison(Keep(), steps) if steps else set()
