"""`Shard` in one process, judged by NumPy's own slices. tests/distributed/test_sharding.py has it on several."""

import itertools

import numpy as np
import pytest

import statekeep as sk
from support import assert_same, module

WHOLE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture
def path(tmp_path):
    sk.save({"w": WHOLE}, tmp_path / "whole.safetensors")
    return tmp_path / "whole.safetensors"


@pytest.fixture(params=["numpy", "torch", "jax.numpy"])
def xp(request):
    return module(request.param)


def zeros(xp, *shape):
    return xp.zeros(shape, dtype=xp.float32)


def test_a_box_or_any_flat_range_gets_its_own_elements(xp, path):
    box = sk.Shard(before := zeros(xp, 1, 2, 3), shape=WHOLE.shape, start=(1, 1, 0))
    sk.restore(state := {"w": box}, path)
    assert_same(np.asarray(box.value), WHOLE[1:, 1:, :3])
    assert state["w"] is box
    assert type(box.value) is type(before)
    assert (box.value is before) == (xp.__name__ != "jax.numpy")
    for low, high in itertools.combinations_with_replacement([0, 1, 4, 13, 24], 2):
        part = sk.Shard(zeros(xp, high - low), shape=WHOLE.shape, flat_start=low)
        sk.restore({"w": part}, path)
        assert_same(np.asarray(part.value), WHOLE.ravel()[low:high])


def test_a_template_is_left_alone(xp, path):
    template = sk.Shard(zeros(xp, 5), shape=WHOLE.shape, flat_start=3)
    made = sk.load(path, like={"w": template})["w"]
    assert (made.value.tolist(), made.shape, made.start, made.flat_start) == ([3, 4, 5, 6, 7], (2, 3, 4), None, 3)
    assert template.value.tolist() == [0] * 5


def test_an_object_is_handed_the_mark_that_it_gave(xp, tmp_path):
    class Table:
        rows = zeros(xp, 3)

        def state_dict(self):
            return {"rows": sk.Shard(self.rows, shape=(6,), start=(2,))}

        def load_state_dict(self, state):
            self.rows = state["rows"].value

    sk.save({"table": {"rows": np.arange(6.0)}}, tmp_path / "a")
    sk.restore({"table": (table := Table())}, tmp_path / "a")
    assert table.rows.tolist() == [2, 3, 4]


def test_one_process_saves_only_a_shard_that_is_all_of_its_array(xp, tmp_path):
    every_other = xp.asarray(np.repeat(WHOLE.ravel(), 2))[::2]
    sk.save({"w": sk.Shard(every_other, shape=WHOLE.shape, flat_start=0)}, tmp_path / "a.safetensors")
    assert_same(np.asarray(sk.load(tmp_path / "a.safetensors")["w"]), WHOLE)
    for name in ("b.safetensors", "b.npz", "folder"):
        with pytest.raises(sk.CheckpointError, match="rows"):
            sk.save({"rows": sk.Shard(zeros(xp, 2), shape=(4,), start=(0,))}, tmp_path / name)
        assert not (tmp_path / name).exists()


def test_marks_on_one_array_at_two_places_are_not_tied(tmp_path):
    values = np.arange(4)
    marks = {"a": sk.Shard(values, shape=(2, 2), flat_start=0), "b": sk.Shard(values, shape=(4, 1), flat_start=0)}
    sk.save(marks, tmp_path / "a")
    assert_same(sk.load(tmp_path / "a"), {"a": values.reshape(2, 2), "b": values.reshape(4, 1)})


def test_another_whole_shape_is_a_mismatch(path):
    with pytest.raises(sk.MismatchError, match=r"2, 3, 4"):
        sk.restore({"w": sk.Shard(np.zeros(2, np.float32), shape=(24,), start=(0,))}, path)


@pytest.mark.parametrize(
    ("value", "options", "error", "words"),
    [
        ([1, 2], {"shape": (4,), "start": (0,)}, TypeError, "not a list"),
        (np.zeros(2), {"shape": (4,)}, ValueError, "either start"),
        (np.zeros(2), {"shape": (4,), "start": (0,), "flat_start": 0}, ValueError, "either start"),
        (np.zeros(2), {"shape": 4, "start": (0,)}, TypeError, "shape must have an integer for each axis"),
        (np.zeros(2), {"shape": (4,), "start": (0.5,)}, TypeError, "start has 0.5"),
        (np.zeros(2), {"shape": (4,), "flat_start": -1}, ValueError, "flat_start cannot be negative"),
        (np.zeros(2), {"shape": (4, 1), "start": (0, 0)}, ValueError, "as many axes"),
        (np.zeros(2), {"shape": (4,), "start": (3,)}, ValueError, "reaches outside"),
        (np.zeros((1, 2)), {"shape": (4,), "flat_start": 0}, ValueError, "needs one axis"),
        (np.zeros(2), {"shape": (2, 2), "flat_start": 3}, ValueError, "padding"),
        (np.zeros(0), {"shape": (), "flat_start": 0}, ValueError, "Leave it out"),
    ],
)
def test_bad_arguments(value, options, error, words):
    with pytest.raises(error, match=words):
        sk.Shard(value, **options)


def test_a_value_that_was_swapped_for_one_that_does_not_fit_is_refused(path):
    shard = sk.Shard(np.zeros(2), shape=WHOLE.shape, flat_start=22)
    shard.value = np.zeros(3)
    with pytest.raises(sk.UnsupportedValueError, match="w is a Shard that has 3 elements"):
        sk.restore({"w": shard}, path)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("takes_the_mark_off", [False, True])
def test_a_module_may_mark_its_parameter(takes_the_mark_off, device, tmp_path):
    torch = module("torch")

    class Rows(torch.nn.Linear):
        def _save_to_state_dict(self, state, prefix, keep_vars):
            state[prefix + "weight"] = sk.Shard(self.weight, shape=(5, 3), start=(1, 0))

    def take_off(_, state, prefix, *__):
        state[prefix + "weight"] = state[prefix + "weight"].value

    whole, model = torch.nn.Linear(3, 5, bias=False), torch.nn.Sequential(Rows(3, 2, bias=False, device=device))
    if takes_the_mark_off:
        model[0].register_load_state_dict_pre_hook(take_off)
    sk.save(torch.nn.Sequential(whole), tmp_path / "a")
    copy = sk.load(tmp_path / "a", like=model)
    sk.restore(model, tmp_path / "a")
    assert_same([each[0].weight.detach() for each in (model, copy)], [whole.weight.detach()[1:3]] * 2)
