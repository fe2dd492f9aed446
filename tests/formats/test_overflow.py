"""A cast that overflows names the array."""

import ml_dtypes
import numpy as np
import pytest

import statekeep as sk


@pytest.mark.parametrize(
    ("stored", "wanted", "fits", "overflows"),
    [
        ("float32", "float16", 65519, 65520),
        ("bfloat16", "float16", 6e4, -1e5),
        ("float64", "float32", 3e38, 1e39),
        ("float32", "bfloat16", 3e38, np.finfo("f4").min),
        ("float16", "float8_e4m3fn", 460, 500),
    ],
)
def test_convert_and_restore_name_only_the_arrays_that_overflow(stored, wanted, fits, overflows, tmp_path):
    stored, wanted = (getattr(ml_dtypes, name, name) for name in (stored, wanted))
    state = {"fits": np.array([fits, np.inf, np.nan]).astype(stored), "large": np.zeros(3_000_000, stored)}
    state["large"][[0, -1]] = np.nan, overflows
    sk.save(state, tmp_path / "a")
    target = {name: np.zeros(array.shape, wanted) for name, array in state.items()}
    for call in (
        lambda: sk.convert(tmp_path / "a", tmp_path / "b", dtype=wanted),
        lambda: sk.restore(target, tmp_path / "a"),
    ):
        with pytest.warns(sk.CheckpointWarning, match=r"overflowed.*\n  large  has .*$") as caught:
            call()
        assert len(caught) == 1
    for cast in (sk.load(tmp_path / "b"), target):
        assert np.isfinite(cast["fits"][0])
        assert not np.isfinite(cast["large"][-1])


def test_a_mean_that_the_last_sources_dtype_cannot_hold_is_named(tmp_path):
    sk.save({"w": np.array([1e6], "f4"), "b": np.ones(1, "f4")}, tmp_path / "a")
    sk.save({"w": np.ones(1, "f2"), "b": np.ones(1, "f2")}, tmp_path / "b")
    with pytest.warns(sk.CheckpointWarning, match=r"overflowed.*\n  w  has 500000.*$"):
        sk.average([tmp_path / "a", tmp_path / "b"], tmp_path / "mean")
