import ml_dtypes
import numpy as np
import pytest

import statekeep as sk
from support import assert_same


def test_convert_exports_weights_for_release(path, tmp_path):
    weight = np.linspace(0, 1, 3_000_000, dtype="f4")
    sk.save(
        {"model": {"a.w": weight, "tied": weight, "n": np.arange(2), "lr": np.array(0.1)}, "x": 1},
        path,
        metadata={"k": "v"},
    )
    sk.convert(path, tmp_path / "out", root="model", dtype="bfloat16", rename={r"^a\.": ""})
    state = sk.load(tmp_path / "out")
    narrow = weight.astype(ml_dtypes.bfloat16)
    assert_same(state, {"w": narrow, "tied": narrow, "n": np.arange(2), "lr": np.array(0.1)})
    assert state["w"] is state["tied"]
    assert sk.open(tmp_path / "out").metadata == {"k": "v"}
    with pytest.raises(FileExistsError):
        sk.convert(path, tmp_path / "out")
    with pytest.raises(ValueError, match="floating-point"):
        sk.convert(path, tmp_path / "other", dtype="int8")


def test_diff_says_what_changed_and_by_how_much(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    nan = np.array([np.nan])
    sk.save({"gone": 1, "w": np.zeros(3), "s": np.zeros(2), "lr": 0.5, "t": np.ones(1), "nan": nan}, a)
    sk.save(
        {"new": 1, "w": np.array([0, 0.25, 0.125]), "s": np.zeros(3), "lr": 1, "t": np.ones(1, "f2"), "nan": nan}, b
    )
    assert sk.diff(a, b) == sk.Diff(
        ["new"],
        ["gone"],
        {"s": ((2,), (3,))},
        {
            "w": sk.Change("float64", "float64", 2, 0.25),
            "lr": sk.Change(0.5, 1, 1, 0.5),
            "t": sk.Change("float64", "float16", 0, 0),
        },
    )
    assert list(sk.diff(a, b, atol=0.25).changed) == ["lr"]
    assert not sk.diff(a, a)


def test_diff_sees_integers_that_a_float_could_not_tell_apart(tmp_path):
    sk.save(np.array([2**60]), tmp_path / "a")
    sk.save(np.array([2**60 + 1]), tmp_path / "b")
    assert sk.diff(tmp_path / "a", tmp_path / "b").changed[""].count == 1
