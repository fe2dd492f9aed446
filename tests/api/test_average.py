import io

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import statekeep as sk
from support import assert_same, flip


def stored(state, format=None):
    sk.save(state, file := io.BytesIO(), format=format)
    file.seek(0)
    return file


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from(["f2", "f4", "f8", ml_dtypes.bfloat16]), st.integers(1, 5)), min_size=1, max_size=5
    ),
    st.sampled_from([(), (0, 3), (5, 7), (1_200_000,)]),
    st.integers(0, 99),
)
def test_the_mean_agrees_with_numpy_in_float64(sources, shape, seed):
    random = np.random.default_rng(seed)
    arrays = [np.array(random.normal(size=shape)).astype(dtype) for dtype, _ in sources]
    weights = [weight for _, weight in sources]
    files = [stored({"w": array, "count": np.array([n]), "name": f"run {n}"}) for n, array in enumerate(arrays)]
    sk.average(files, out := io.BytesIO(), weights=weights)
    out.seek(0)
    mean = np.average([array.astype("f8") for array in arrays], axis=0, weights=weights)
    last = len(arrays) - 1
    expected = {"w": np.array(mean).astype(arrays[-1].dtype), "count": np.array([last]), "name": f"run {last}"}
    assert_same(sk.load(out), expected)


def test_a_sum_that_overflows_the_arrays_own_type(path):
    sk.average([stored({"w": np.array([value], "f2")}) for value in (60_000, 60_032, 60_064)], path)
    assert sk.load(path)["w"] == 60_032


def test_steps_other_formats_root_and_ties(tmp_path, path):
    w = np.zeros(2)
    with sk.Run(tmp_path / "run", {"model": {"a": w, "b": w}, "moment": np.ones(1)}, every=1) as run:
        for _ in run.steps(2):
            w += 1
    sk.average(run.checkpoints, path, root="model")
    mean = sk.load(path)
    assert mean["a"] is mean["b"]
    sk.average([stored({"a": w + 1, "b": w + 1}, "npz"), path], path, overwrite=True)
    assert_same(sk.load(path), {"a": np.full(2, 2.25), "b": np.full(2, 2.25)})


def test_bad_input_writes_nothing(tmp_path, path):
    sk.save({"w": np.ones(300)}, good := tmp_path / "good")
    sk.save({"w": np.ones(300)}, bad := tmp_path / "bad")
    flip(bad, -1)
    for sources, options, error, message in [
        ([good, stored({"w": np.ones((150, 2))})], {}, sk.MismatchError, "w"),
        ([stored({"w": np.ones(300), "extra": np.ones(1)}), good], {}, sk.MismatchError, "extra"),
        ([bad, good], {}, sk.CorruptCheckpointError, "bad"),
        ([good, good], {"weights": [1]}, ValueError, "1 weights for 2"),
        ([good, good], {"weights": [1, -1]}, ValueError, "from 0 up"),
        ([], {}, ValueError, "nothing to average"),
        (good, {}, TypeError, "must be a list"),
    ]:
        with pytest.raises(error, match=message):
            sk.average(sources, path, **options)
    assert sorted(tmp_path.iterdir()) == [bad, good]
    with pytest.raises(FileExistsError):
        sk.average([good], bad)


def test_complex_arrays_are_averaged_too(path):
    sk.average([stored({"z": np.array([value], "c8")}) for value in (0, 1 + 3j)], path)
    assert_same(sk.load(path), {"z": np.array([0.5 + 1.5j], "c8")})
