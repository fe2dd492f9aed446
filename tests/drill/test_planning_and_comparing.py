import pytest

from statekeep.drill import compare, stops
from statekeep.drill.trace import Trace
from statekeep.run.probe_messages import Entered, Hashes, Point


def trace(steps, epoch_length, *, rank=0, resumed=None, spoiled=None):
    """`spoiled` has, for an entry, the step from which its hash is another."""

    def hashes(step):
        return Hashes(["a", "b"], [step + 1000 * (step >= (spoiled or {}).get(name, 1e9)) for name in "ab"], {})

    made = Trace.begin(Entered("real", rank, 3, resumed, "latest", hashes(resumed or 0)))
    for step in range((resumed or 0) + 1, steps + 1):
        epoch = (step - 1) // epoch_length
        made.add(Point(step, epoch, epoch + 1, "step", False, hashes(step)))
        if step % epoch_length == 0 and step < steps:
            made.add(Point(step, epoch + 1, epoch + 1, "epoch", False, hashes(step)))
    return made


def test_the_earliest_difference_on_any_rank_is_the_one_reported():
    unbroken = [trace(20, 5, rank=rank) for rank in range(3)]
    spoiled = [{"a": 12}, {"b": 9}, {"b": 9, "a": 10}]
    resumed = [trace(20, 5, rank=rank, resumed=7, spoiled=spoiled[rank]) for rank in range(3)]
    assert compare.first_difference(unbroken, resumed)[:3] == (9, ["b"], [1, 2])


@pytest.mark.parametrize("epoch_length", [4, 6, 10, 16, 40])
def test_a_single_stop_is_inside_a_later_epoch_at_an_odd_step(epoch_length):
    [stop] = stops.plan(trace(50, epoch_length), 1)
    assert epoch_length < stop.step < 50
    assert stop.step % 2


@pytest.mark.parametrize(("steps", "count", "expected"), [(50, 12, 12), (4, 12, 3), (1, 12, 0)])
def test_stops_are_distinct_and_in_order_and_leave_a_step_to_compare(steps, count, expected):
    planned = [stop.step for stop in stops.plan(trace(steps, 100), count)]
    assert planned == sorted(set(planned))
    assert len(planned) == expected
    assert all(0 < step < steps for step in planned)
