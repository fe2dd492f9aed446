"""Find where a launch first differs from the unbroken one."""

import collections
from typing import NamedTuple

from statekeep.drill.trace import Sample, Trace


class Difference(NamedTuple):
    step: int
    entries: list[str]
    ranks: list[int]
    expected: Sample
    """The unbroken run's."""
    found: Sample
    unbroken: Trace
    trace: Trace
    """These four are of the first of the ranks."""

    @property
    def has_ended_early(self) -> bool:
        return self.found.kind == "end" and self.found.step < self.unbroken.last_step

    @property
    def is_out_of_step(self) -> bool:
        """Whether the loops themselves took another course."""
        return _key(self.expected) != _key(self.found)


def first_difference(unbroken: list[Trace], traces: list[Trace]) -> Difference | None:
    """The earliest on any rank, with the entries of every rank that differs there."""
    found = [each for pair in zip(unbroken, traces, strict=False) if (each := _first_difference(*pair))]
    if not found:
        return None
    first = min(found, key=_when)
    there = [each for each in found if _when(each) == _when(first)]
    entries = list(dict.fromkeys(name for each in there for name in each.entries))
    return first._replace(entries=entries, ranks=sorted({rank for each in there for rank in each.ranks}))


def steps_compared(unbroken: Trace, trace: Trace) -> set[int]:
    known = {_key(sample) for sample in unbroken.samples}
    return {sample.step for sample in trace.samples if _key(sample) in known}


def _when(difference: Difference) -> tuple[int, int]:
    return difference.step, difference.expected.epoch


def _key(sample: Sample) -> tuple[int, int, str]:
    return sample.step, sample.epoch, sample.kind


def _first_difference(unbroken: Trace, trace: Trace) -> Difference | None:
    by_key = collections.defaultdict(list)
    for sample in unbroken.samples:
        by_key[_key(sample)].append(sample)
    last = unbroken.samples[-1]
    for found in trace.samples:
        if twins := by_key.get(_key(found)):
            # A program may save one step twice, and a resumed one then passes only the second save.
            if any(not twin.state.entries_unlike(found.state) for twin in twins):
                continue
            expected = twins[0]
        elif found.kind == "save" and not (last.kind == "end" and found.step > last.step):
            continue  # A program may decide by the clock when to save.
        else:
            expected = _counterpart(unbroken, found)
        step = found.step if expected is last and last.kind == "end" else expected.step
        entries = expected.state.entries_unlike(found.state)
        return Difference(step, entries, [trace.entered.rank], expected, found, unbroken, trace)
    return None


def _counterpart(unbroken: Trace, found: Sample) -> Sample:
    """What the unbroken run did in place of a save point that it never passed."""
    same_kind = (sample for sample in unbroken.samples if (sample.step, sample.kind) == (found.step, found.kind))
    is_new_step = found.kind in ("step", "save")
    later = (sample for sample in unbroken.samples if sample.step >= found.step + (not is_new_step))
    return next(same_kind, None) or next(later, unbroken.samples[-1])
