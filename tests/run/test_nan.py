import threading
import warnings

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import statekeep as sk
from statekeep.objects.capture import capture
from statekeep.snapshot import nan
from statekeep.snapshot import tree as trees
from statekeep.snapshot.selection import NameFilter

FLOATS = ["f2", "f4", "f8", "c8", "c16", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def train(folder, steps, *, goes_nan_at, **options):
    state = {"w": np.zeros(3), "mask": np.array([0, -np.inf]), "unset": np.full(2, np.nan)}
    with sk.Run(folder, state, every=1, keep=sk.Keep(last=2), **options) as run:
        for step in run.steps(steps):
            state["w"] += np.nan if step + 1 == goes_nan_at else 1


def marks(folder):
    return {step.step: step.has_nan for step in sk.Run(folder).checkpoints}


@given(st.sampled_from(FLOATS), st.data())
def test_the_search_agrees_with_numpy(dtype, data):
    size = np.dtype(dtype).itemsize * data.draw(st.integers(0, 4))
    edges = st.sampled_from([0x00, 0x01, 0x7C, 0x7F, 0x80, 0xF0, 0xFC, 0xFF])
    array = np.frombuffer(bytes(data.draw(st.lists(edges, min_size=size, max_size=size))), dtype)
    arrays = {name: a for a, name in trees.arrays(capture({"a": array}, NameFilter()).tree).items()}
    with np.errstate(all="ignore"):
        assert nan.names_with_nan(arrays) == ["a"] * bool(np.isnan(array).any())


@pytest.mark.parametrize("background", [True, False])
def test_nan_warns_once_marks_each_step_and_spares_the_last_good_one(tmp_path, background):
    with pytest.warns(sk.CheckpointWarning, match="Step 4 holds NaN in w, .* resume=3") as warned:
        train(tmp_path, 9, goes_nan_at=4, background=background)
    assert len(warned) == 1
    assert marks(tmp_path) == {3: False, 8: True, 9: True}


def test_a_resumed_run_still_knows_what_began_without_nan(tmp_path):
    with pytest.warns(sk.CheckpointWarning):
        train(tmp_path, 5, goes_nan_at=2)
    with pytest.warns(sk.CheckpointWarning, match="resumed from step 5, which holds NaN"):
        train(tmp_path, 9, goes_nan_at=None)
    assert marks(tmp_path) == {1: False, 8: True, 9: True}
    train(tmp_path, 4, goes_nan_at=None, resume=1)
    assert marks(tmp_path) == {3: False, 4: False}


def test_a_nan_before_the_first_save_is_an_alarm(tmp_path):
    with pytest.warns(sk.CheckpointWarning, match="Step 1 holds NaN"):
        train(tmp_path, 1, goes_nan_at=1)


def test_infinite_masks_and_buffers_that_began_as_nan_are_no_alarm(tmp_path):
    train(tmp_path, 3, goes_nan_at=None)
    train(tmp_path, 6, goes_nan_at=None)
    assert marks(tmp_path) == {5: False, 6: False}


def test_raise_stops_the_run_and_ignore_does_nothing(tmp_path):
    with pytest.raises(sk.CheckpointError, match="Step 4 holds NaN in w"):
        train(tmp_path / "raise", 9, goes_nan_at=4, on_nan="raise")
    assert marks(tmp_path / "raise") == {3: False, 4: True}
    train(tmp_path / "ignore", 9, goes_nan_at=4, on_nan="ignore")
    assert marks(tmp_path / "ignore") == {8: False, 9: False}
    with pytest.raises(ValueError, match="on_nan must be"):
        sk.Run(tmp_path, on_nan="stop")


def test_the_last_element_of_a_large_strided_array_is_seen(tmp_path):
    state = {"w": np.zeros((1500, 1500), "f4").T}
    with pytest.warns(sk.CheckpointWarning, match="NaN in w"), sk.Run(tmp_path, state, background=False) as run:
        state["w"][-1, -1] = np.nan
        run.save(1)


def test_the_check_reads_the_staged_copy_after_the_save_has_returned(tmp_path, monkeypatch):
    state, has_returned, search = {"w": np.zeros(3)}, threading.Event(), nan._has_nan

    def search_later(*args):
        assert has_returned.wait(30)
        return search(*args)

    with warnings.catch_warnings(record=True) as warned, sk.Run(tmp_path, state) as run:
        monkeypatch.setattr(nan, "_has_nan", search_later)
        run.save(1)
        state["w"][0] = np.nan
        has_returned.set()
    assert (marks(tmp_path), warned) == ({1: False}, [])


def test_a_step_that_was_never_searched_is_not_taken_for_clean(tmp_path):
    state = {"w": np.zeros(3), "mask": np.zeros(2), "unset": np.full(2, np.nan)}
    with sk.Run(tmp_path, state, every=1, on_nan="ignore") as run:
        for step in run.steps(4):
            state["w"] += np.nan if step == 1 else 1
    with pytest.warns(sk.CheckpointWarning, match="resumed from step 4, which holds NaN. No step is known"):
        train(tmp_path, 8, goes_nan_at=None)
    assert list(marks(tmp_path)) == [1, 2, 3, 7, 8]
    train(tmp_path, 4, goes_nan_at=None, resume=1)
    assert list(marks(tmp_path)) == [3, 4]


def test_a_buffer_that_is_made_later_with_nan_does_not_use_up_the_alarm(tmp_path):
    state = {"w": np.zeros(3)}
    run = sk.Run(tmp_path, state, every=1, keep=sk.Keep(last=1))
    with pytest.warns(sk.CheckpointWarning, match="Step 4 holds NaN in moment, which"), run:
        for step in run.steps(6):
            state.setdefault("history", np.full(9, np.nan))[step] = 1
            state["moment"] = np.array([np.nan if step >= 3 else 0])
    assert marks(tmp_path) == {3: False, 6: True}
