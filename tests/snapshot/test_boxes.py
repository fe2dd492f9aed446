import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from statekeep.snapshot.boxes import Box, tiles

shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


@given(shapes, st.data())
def test_a_run_splits_into_few_boxes_that_hold_just_its_elements(shape, data):
    size = math.prod(shape)
    low = data.draw(st.integers(0, size))
    high = data.draw(st.integers(low, size))
    whole, numbers = Box.whole(shape), np.arange(size).reshape(shape)
    parts = list(whole.split_range(low, high))
    assert [n for box, _ in parts for n in numbers[box.index_in(whole)].reshape(-1)] == list(range(low, high))
    assert all(box.range_in(whole) == (low + at, low + at + box.size) for box, at in parts)
    assert len(parts) <= max(1, 2 * len(shape) - 1)


@given(st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple), st.data())
def test_tiles_agrees_with_counting(shape, data):
    spans = [st.tuples(st.integers(0, n), st.integers(0, n)).map(sorted) for n in shape]
    drawn = data.draw(st.lists(st.tuples(*spans), max_size=4))
    boxes = [Box(tuple(a for a, _ in box), tuple(b - a for a, b in box)) for box in drawn]
    counts = np.zeros(shape, int)
    for box in boxes:
        counts[box.index_in(Box.whole(shape))] += 1
    assert tiles(shape, boxes) == (counts == 1).all()


def test_an_overlap_and_a_gap_of_one_size_do_not_cancel():
    assert tiles((4,), [Box((0,), (2,)), Box((2,), (2,))])
    assert not tiles((4,), [Box((0,), (2,)), Box((1,), (2,))])
