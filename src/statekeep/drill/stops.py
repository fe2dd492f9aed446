"""Choose where to stop, from what an unbroken run did."""

import collections
import enum
import itertools
from typing import NamedTuple

from statekeep.drill.trace import Trace
from statekeep.run.probe_messages import Kind, Stop


class Place(enum.Enum):
    MID_EPOCH = "mid-epoch"
    LAST_BATCH = "last batch"
    """Of an epoch, with the code after the batch loop still to run."""
    EPOCH_END = "epoch end"


class Candidate(NamedTuple):
    order: int
    step: int
    kind: Kind
    place: Place
    position: int
    """How many steps of its epoch are done."""
    is_in_first_epoch: bool


class _Wish(NamedTuple):
    place: Place
    by_signal: bool
    share: float
    """How far into the run."""


_WISHES = (
    _Wish(Place.MID_EPOCH, by_signal=False, share=0.6),
    _Wish(Place.EPOCH_END, by_signal=True, share=0.35),
    _Wish(Place.MID_EPOCH, by_signal=True, share=0.2),
    _Wish(Place.EPOCH_END, by_signal=False, share=0.7),
    _Wish(Place.LAST_BATCH, by_signal=True, share=0.5),
)
"""Those that reveal most come first."""

_GOLDEN = 0.618
"""Adding this to the shares spreads each further round of wishes between the earlier ones."""


def candidates(unbroken: Trace) -> list[Candidate]:
    """The save points that have a step after them, each once."""
    samples = [sample for sample in unbroken.samples if sample.kind != "end"]
    found: dict[tuple[int, Kind], Candidate] = {}
    epoch_start = unbroken.first_step
    for index, (sample, after) in enumerate(itertools.pairwise(samples)):
        if sample.kind in ("epoch", "pass") or (sample.kind == "save" and sample.step == epoch_start):
            place = Place.EPOCH_END
        elif sample.kind == "step" and after.kind in ("epoch", "pass"):
            place = Place.LAST_BATCH
        else:
            place = Place.EPOCH_END if after.passes > sample.passes > 0 else Place.MID_EPOCH
        if unbroken.first_step < sample.step < samples[-1].step:
            is_first = epoch_start == unbroken.first_step
            candidate = Candidate(index, sample.step, sample.kind, place, sample.step - epoch_start, is_first)
            found.setdefault((sample.step, sample.kind), candidate)
        if place is Place.EPOCH_END:
            epoch_start = sample.step
    return list(found.values())


def plan(unbroken: Trace, count: int) -> list[Stop]:
    """In the order in which the run reaches them. There are fewer than `count` if it has fewer save points."""
    left = candidates(unbroken)
    first, length = unbroken.first_step, unbroken.last_step - unbroken.first_step
    chosen: dict[Candidate, Stop] = {}
    for number in range(min(count, len(left))):
        rounds, turn = divmod(number, len(_WISHES))
        wish = _WISHES[turn]
        target = first + length * ((wish.share + rounds * _GOLDEN) % 1)
        taken = collections.Counter(candidate.step for candidate in chosen)
        best = min(
            left,
            key=lambda each: (
                each.place is not wish.place,
                number == 0 and each.is_in_first_epoch,
                taken[each.step],
                abs(each.step - target) + _roundness(each),
            ),
        )
        left.remove(best)
        chosen[best] = Stop(best.step, best.kind, wish.by_signal)
    return [chosen[candidate] for candidate in sorted(chosen)]


def _roundness(candidate: Candidate) -> float:
    """A counter that starts again from 0 goes unseen if it was at a multiple of its period."""
    if candidate.place is not Place.MID_EPOCH:
        return 0
    numbers = (candidate.step, candidate.position)
    return 2 * (candidate.position == 1) + sum(4 / period for period in (2, 3, 5) for n in numbers if n % period == 0)
