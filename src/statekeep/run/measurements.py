"""A metric is stored with the weights that it was measured on, which may have changed by the next save point.

So a report copies the weights, and if they have changed, the step shows the copy. It has the later weights too, under
the run's own key, and a resume goes on from those.
"""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from statekeep.run.journal import Site
from statekeep.run.state.weights import Weights, WeightsCopy, WeightsMark

_ALWAYS_COPIED = 16 << 20


class Measurement(NamedTuple):
    """How things stood at a report."""

    site: Site
    step: int
    epoch: int
    mark: WeightsMark
    copy: WeightsCopy | None


class Measurer:
    """Most reports come after their item's update. Large weights are not copied for a line that has shown this."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self._needs_a_copy: dict[Site, bool] = {}

    def measure(self, site: Site, step: int, epoch: int, *, update_is_to_come: bool) -> Measurement:
        nbytes, copy = self.weights.plan_copy()
        copies = nbytes <= _ALWAYS_COPIED or update_is_to_come or self._needs_a_copy.get(site, True)
        return Measurement(site, step, epoch, self.weights.mark(), copy() if copies else None)

    def outdated(self, measurements: Mapping[str, Measurement], now: WeightsMark) -> dict[str, Measurement]:
        verdicts = {
            each: each.mark.sample != now.sample or (each.copy is not None and self.weights.differ_from(each.copy))
            for each in set(measurements.values())
        }
        for measurement, is_outdated in verdicts.items():
            self._needs_a_copy[measurement.site] = self._needs_a_copy.get(measurement.site, False) or is_outdated
        return {name: measurement for name, measurement in measurements.items() if verdicts[measurement]}


class EarlierStep(msgspec.Struct):
    """A step that is to show copied weights. Rank 0, whose metrics are the ones recorded, sends this to the others."""

    step: int
    epoch: int
    metrics: list[str]
    """Those that were measured on these weights. The copy is that of the first."""


def choose_earlier_step(outdated: Mapping[str, Measurement], ranking: str | None) -> EarlierStep | None:
    """A save makes at most one, so the metric that ranks the steps goes first."""
    names = sorted((name for name, found in outdated.items() if found.copy), key=lambda name: name != ranking)
    if not names:
        return None
    first = outdated[names[0]]
    return EarlierStep(first.step, first.epoch, [name for name in names if outdated[name].mark == first.mark])
