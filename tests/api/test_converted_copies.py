"""A copy in a format of named arrays restores as its source does, whatever the target holds."""

import collections
import copy
import pathlib
import random

import numpy as np
import pytest

import statekeep as sk
from support import assert_same, module

FORMATS = {
    "npz": {"format": "npz"},
    "hdf5": {"format": "hdf5"},
    "safetensors": {"format": "safetensors"},
    "shards": {"shard_size": 16},
}
VALUES = [3, 0.5, True, 1j, "text", None, pathlib.Path("a/b"), [], [7], [30, 60], (0.5, 0.25), [1, 2.5], [float("inf")]]


def random_state(dice, arrays_only, depth=0):
    if depth == 0 or (depth < 3 and dice.random() < 0.4):
        children = [random_state(dice, arrays_only, depth + 1) for _ in range(dice.randint(1, 4))]
        if depth and dice.random() < 0.4 and not all(isinstance(child, int | float | str | None) for child in children):
            return dice.choice([list, tuple, collections.deque])(children)
        return dice.choice([dict, collections.OrderedDict])(
            zip(dice.sample(["z", "a", 1, 0], 4), children, strict=False)
        )
    if not arrays_only and dice.random() < 0.5:
        return copy.copy(dice.choice(VALUES))
    values = np.full(dice.choice([(), (1,), (3,), (2, 2)]), dice.randint(1, 9), dice.choice(["f4", "f8", "i8", "?"]))
    return values[()] if dice.random() < 0.3 else values


def random_target(dice, state, depth=0):
    if depth and dice.random() < 0.5:
        return copy.copy(dice.choice([None, None, None, [], [], [0, 0], (0.0,), 0, 0.0, {}]))
    if isinstance(state, dict):
        return {key: random_target(dice, item, depth + 1) for key, item in state.items()}
    return np.zeros_like(state) if isinstance(state, np.ndarray) else copy.deepcopy(state)


def outcome(target, path):
    try:
        report = sk.restore(target := copy.deepcopy(target), path)
    except sk.MismatchError as error:
        return str(error).partition("\n")[2]
    return repr(target), report.restored


@pytest.mark.parametrize("format", FORMATS)
def test_random_states_restore_into_random_targets_as_from_their_source(format, tmp_path):
    if format == "hdf5":
        module("h5py")
    restored = 0
    for seed in range(20):
        dice, (source, flat, back) = random.Random(seed), (tmp_path / f"{name}{seed}" for name in "abc")
        sk.save(state := random_state(dice, format in ("safetensors", "shards")), source)
        sk.convert(source, flat, **FORMATS[format])
        sk.convert(flat, back)
        sk.restore(open_target := dict.fromkeys(state), flat)
        assert repr(open_target) == repr(dict(state)), seed
        for target in (random_target(dice, state) for _ in range(4)):
            expected = outcome(target, source)
            assert outcome(target, flat) == outcome(target, back) == expected, seed
            restored += type(expected) is tuple
    assert restored > 25


def test_numpy_and_a_plain_load_see_only_the_arrays(path, tmp_path):
    sk.save({"net": {"w": np.ones(2)}, "milestones": [30, 60]}, path)
    sk.convert(path, flat := tmp_path / "copy.npz")
    with np.load(flat) as arrays:
        assert_same(dict(arrays), {"net/w": np.ones(2), "milestones": np.array([30, 60])})
        assert_same(sk.load(flat), dict(arrays))


def test_ties_and_what_was_left_out_survive(path, tmp_path):
    sk.save({"a": (tied := np.ones(2)), "b": tied, "log": object()}, path, exclude="log")
    sk.convert(path, tmp_path / "copy.npz")
    sk.restore(target := {"a": None, "b": None, "log": 0}, tmp_path / "copy.npz")
    assert target["a"] is target["b"]


@pytest.mark.parametrize("name", ["milestones", "b", "new"])
def test_an_edit_by_another_tool_counts(name, path, tmp_path):
    h5py = module("h5py")
    sk.save({"milestones": [30, 60], "a": (tied := np.array([1, 2])), "b": tied}, path)
    sk.convert(path, flat := tmp_path / "copy.h5")
    with h5py.File(flat, "r+") as file:
        file.require_dataset(name, (2,), "i8")[:] = [5, 6]
    sk.restore(target := {"milestones": [], "a": np.zeros(2, "i8"), "b": np.zeros(2, "i8"), name: []}, flat)
    assert (target[name], target["a"].tolist()) == ([5, 6], [1, 2])


@pytest.mark.parametrize("value", [np.random.default_rng(0).random(10_000).tolist(), np.array(["a", "bc"])])
def test_a_zip_that_cannot_note_the_types_warns(value, path, tmp_path):
    sk.save({"value": value}, path)
    with pytest.warns(sk.CheckpointWarning, match="may give an array for a list"):
        sk.convert(path, tmp_path / "copy.npz")
    assert sk.load(tmp_path / "copy.npz", like={"value": []}) == {"value": list(value)}
