"""A metric is stored with the weights that it was measured on, which may have changed by the next save point.

So a report copies the weights, and if they have changed, the step shows the copy. It has the later weights too, under
the run's own key, and a resume goes on from those.
"""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from statekeep.run.journal import Site
from statekeep.run.state.weights import Weights, WeightsMark
from statekeep.run.state.weights_copy import WeightsCopy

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
        self._weights = weights
        self._needs_a_copy: dict[Site, bool] = {}

    def measure(self, site: Site, step: int, epoch: int, *, update_is_to_come: bool) -> Measurement:
        found = self._weights.find()
        copies = update_is_to_come or self._needs_a_copy.get(site, True) or found.nbytes <= _ALWAYS_COPIED
        return Measurement(site, step, epoch, self._weights.mark(found), WeightsCopy(found) if copies else None)

    def at_save(self, measurements: Mapping[str, Measurement], *, is_exact: bool) -> tuple[WeightsMark, list[str]]:
        """The mark now, and the metrics whose weights have changed. Every byte is hashed only where that may matter."""
        if not (is_exact or measurements or any(self._needs_a_copy.values())):
            return self._weights.mark(), []
        found, outdated = self._weights.find(), set()
        now = self._weights.mark(found)
        for each in set(measurements.values()):
            has_changed = each.mark.of_all != now.of_all
            self._needs_a_copy[each.site] = self._needs_a_copy.get(each.site, False) or has_changed
            if has_changed and (each.copy is None or each.mark.main != now.main or each.copy.differs_from(found)):
                outdated.add(each)
        return now, [name for name, each in measurements.items() if each in outdated]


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
