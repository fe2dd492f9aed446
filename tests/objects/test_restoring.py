import pathlib
import random

import numpy as np
import pytest

import statekeep as sk
from support import assert_same, flip, module


def test_arrays_are_filled_in_place_and_values_replaced(path):
    sk.save(
        {"w": np.arange(6.0).reshape(2, 3), "epoch": 3, "losses": [1.0], "log": [{"a": 1}], "best": np.ones(2)}, path
    )
    base, losses = np.zeros((3, 4), ">f8"), []
    target = {"w": base[:, ::2].T, "epoch": 0, "losses": losses, "log": [], "best": None}
    report = sk.restore(target, path)
    assert base[:, ::2].T.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert not base[:, 1::2].any()
    assert (target["epoch"], losses, target["log"], target["best"].tolist()) == (3, [1.0], [{"a": 1}], [1, 1])
    assert report.restored == ["w", "epoch", "losses", "log/0/a", "best"]


def test_a_mismatch_changes_nothing_and_says_the_way_out(path):
    sk.save({"model": {"body": np.ones(2), "head.weight": np.ones((1000, 8)), "head.bias": np.ones(1000)}}, path)
    model = {"body": np.zeros(2), "head.weight": np.zeros((10, 8)), "head.bias": np.zeros(10)}
    with pytest.raises(sk.MismatchError) as caught:
        sk.restore({"model": model}, path)
    assert str(caught.value) == (
        f"{path} does not fit the target; nothing was changed.\n"
        "  model/head.weight  shape (1000, 8) in the file, (10, 8) in the target\n"
        "  model/head.bias    shape (1000,) in the file, (10,) in the target\n"
        'To restore the rest, pass exclude="model/head.*" or strict=False.'
    )
    assert not model["body"].any()
    assert sk.restore({"model": model}, path, exclude="model/head.*").restored == ["model/body"]


def test_a_loose_restore_reports_the_rest(path):
    sk.save({"a": np.ones(2), "b": np.ones(2, int), "c": 1, "f": np.ones(2)}, path)
    target = {"a": np.zeros(2), "b": np.zeros(2), "d": 0, "f": np.zeros(2, "f2")}
    report = sk.restore(target, path, strict=False)
    assert (report.restored, report.missing, report.unexpected) == (["a", "f"], ["d"], ["c"])
    assert (report.mismatched, report.cast) == (["b"], ["f"])
    assert target["f"].tolist() == [1, 1]
    assert not target["b"].any()


def test_a_gap_left_on_purpose_passes_a_strict_restore(path):
    sk.save(
        {"net": {"embed_mat": np.ones(9), "w": np.ones(2)}, "logger": object()}, path, exclude=["*embed_mat*", "logger"]
    )
    target = {"net": {"embed_mat": np.zeros(9), "w": np.zeros(2)}, "logger": object()}
    assert sk.restore(target, path).restored == ["net/w"]
    assert sk.restore(target["net"], path, root="net").restored == ["w"]


@pytest.mark.parametrize("option", ["include", "exclude"])
def test_a_pattern_that_matches_nothing_warns(option, path):
    with pytest.warns(sk.CheckpointWarning, match=f'{option}="typo\\*" matches nothing'):
        sk.save({"w": 1}, path, **{option: ["typo*", "w"]})
    sk.save({"w": 1}, path)
    with pytest.warns(sk.CheckpointWarning, match="matches nothing"):
        sk.load(path, **{option: "typo*"})


def test_names_match_between_flat_and_nested(path):
    sk.save({"a/b/w": np.ones(2), "a/n": 4}, path)
    target = {"a": {"b": {"w": np.zeros(2)}, "n": 0}}
    sk.restore(target, path)
    assert_same(target, {"a": {"b": {"w": np.ones(2)}, "n": 4}})
    assert_same(sk.load(path, root="a/b"), {"w": np.ones(2)})
    with pytest.raises(sk.MismatchError, match='nothing under root="z". Its top level holds: a'):
        sk.load(path, root="z")


@pytest.mark.parametrize("rename", [{r"^old\.": "new/"}, lambda name: name.replace("old.", "new/")])
def test_rename_takes_patterns_or_a_function(rename, path):
    sk.save({"old.w": np.ones(2), "keep": {0: 1}}, path)
    target = {"new": {"w": np.zeros(2)}, "keep": {0: 0}}
    sk.restore(target, path, rename=rename)
    assert_same(target, {"new": {"w": np.ones(2)}, "keep": {0: 1}})
    with pytest.raises(sk.MismatchError, match="rename gives both"):
        sk.restore(target, path, rename=lambda _: "same")


def test_a_tie_in_the_target_cannot_take_two_values(path):
    tied = np.zeros(2)
    sk.save({"a": np.ones(2), "b": np.ones(2)}, path)
    assert sk.restore({"a": tied, "b": tied}, path).restored == ["a", "b"]
    sk.save({"a": np.ones(2), "b": np.full(2, 2.0)}, path)
    with pytest.raises(sk.MismatchError, match="tied to a in the target"):
        sk.restore({"a": tied, "b": tied}, path)


def test_damage_on_the_way_says_that_the_target_may_be_partly_filled(path):
    sk.save({"w": np.ones(9)}, path)
    flip(path, -1)
    with pytest.raises(sk.CorruptCheckpointError, match=r"(?s)w does not match its checksum.*partly filled"):
        sk.restore({"w": np.zeros(9)}, path)
    assert sk.load(path, verify=False)["w"][-1] != 1


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, lambda g: g.gauss(0, 1)),
        (np.random.RandomState, lambda g: g.randn()),
        (np.random.default_rng, lambda g: g.random()),
        (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda g: g.random()),
    ],
)
def test_generators_go_on_where_they_were(make, draw, path):
    saved, fresh = make(1), make(2)
    draw(saved)
    sk.save({"rng": saved}, path)
    sk.restore({"rng": fresh}, path)
    assert [draw(fresh) for _ in range(3)] == [draw(saved) for _ in range(3)]


def test_another_kind_of_generator_is_a_mismatch(path):
    sk.save(np.random.default_rng(0), path)
    with pytest.raises(sk.MismatchError, match="PCG64 in the file, PCG64DXSM in the target"):
        sk.restore(np.random.Generator(np.random.PCG64DXSM(0)), path)


class Buffer:
    """Reports copies of one array, and its own list."""

    def __init__(self):
        self.weight, self.items, self.extra = np.zeros(2), [], {}

    def state_dict(self):
        return {"weight": self.weight.copy(), "items": self.items, "extra": self.extra}

    def load_state_dict(self, state):
        self.weight[:], self.extra = state["weight"], state["extra"]
        self.items.clear()
        self.items.extend(state["items"])


def test_a_stateful_object_is_handed_its_state_even_where_it_has_grown(path):
    saved, fresh = Buffer(), Buffer()
    saved.weight, saved.items, saved.extra = np.ones(2), [np.arange(3), 5], {7: {"m": np.ones(1)}}
    sk.save(saved, path)
    assert_same(vars(sk.load(path, like=fresh)), vars(saved))
    assert not fresh.items
    sk.restore(fresh, path)
    assert_same(vars(fresh), vars(saved))


class Iterator:
    def __init__(self):
        self.epoch, self.order = 0, np.arange(4)

    def serialize(self, serializer):
        self.epoch = serializer("epoch", self.epoch)
        serializer["inner"]("order", self.order)


@pytest.mark.parametrize("format", ["statekeep", "npz"])
def test_an_iterator_saved_after_another_epoch_stores_its_new_position(format, path):
    iterator, fresh = Iterator(), Iterator()
    sk.save(iterator, path, format=format)
    iterator.epoch, iterator.order = 2, np.array([3, 1, 0, 2])
    sk.save(iterator, path, format=format)
    sk.restore(fresh, path)
    assert_same(vars(fresh), vars(iterator))


class SingaModel:
    def __init__(self, value):
        self.w = np.full(2, value, "f4")

    def get_states(self):
        return {"linear.W": self.w.copy()}

    def set_states(self, states):
        self.w = states["linear.W"]


class SingaNet:
    def __init__(self, value):
        self.w = np.full(2, value, "f4")

    def param_specs(self):
        return [type("Spec", (), {"name": "linear.W"})]

    def param_values(self):
        return [self.w]


@pytest.mark.parametrize("cls", [SingaModel, SingaNet])
def test_both_of_singas_protocols(cls, path):
    sk.save(cls(1), path)
    assert sk.restore(fresh := cls(0), path).restored == ["linear.W"]
    assert fresh.w.tolist() == [1, 1]


@pytest.mark.parametrize("copies", [["statekeep"], ["statekeep", "statekeep"], ["torch"], ["statekeep", "pickle"]])
@pytest.mark.parametrize("format", ["npz", "hdf5", "pickle", "torch"])
def test_a_copy_of_another_formats_file_restores_as_that_file_does(format, copies, tmp_path):
    if format == "hdf5":
        module("h5py")
    saved = {"milestones": [30, 60], "betas": (0.5, 0.25), "epoch": 3, "folder": "runs", "losses": [0.5]}
    sk.save(saved, source := tmp_path / "first", format=format)
    for number, other in enumerate(copies):
        sk.convert(source, source := tmp_path / str(number), format=other)
    for file in (tmp_path / "first", source):
        target = {"milestones": [0, 0], "betas": (0.0, 0.0), "epoch": 0, "folder": pathlib.Path(), "losses": []}
        sk.restore(target, file)
        assert_same(target, {**saved, "folder": pathlib.Path("runs")})


@pytest.mark.parametrize("format", ["statekeep", "torch", "pickle"])
def test_an_array_in_a_plain_values_place_stays_one_in_a_copy(format, tmp_path):
    if format == "torch":
        module("torch")
    sk.save({"losses": np.ones(2), "best": np.ones((), "f4")}, tmp_path / "first")
    sk.convert(tmp_path / "first", tmp_path / "copy", format=format)
    sk.restore(target := {"losses": [], "best": 0.0}, tmp_path / "copy")
    assert [value.shape for value in target.values()] == [(2,), ()]


@pytest.mark.parametrize("format", ["statekeep", "npz", "torch", "pickle", "hdf5", "safetensors"])
@pytest.mark.parametrize("key", ["__run__", "__metadata__", "_metadata", "SINGA_VERSION", "value"])
def test_no_key_is_dropped_for_its_name(key, format, tmp_path):
    if format == "hdf5":
        module("h5py")
    state = {key: np.ones(2), "a": np.ones(1)}
    try:
        sk.save(state, tmp_path / "first", format=format)
    except sk.UnsupportedValueError:
        assert key == "__metadata__"  # Safetensors keeps it for itself.
        return
    sk.convert(tmp_path / "first", tmp_path / "copy", format=format)
    assert sk.load(tmp_path / "copy", into="numpy").keys() == state.keys()
    assert sorted(sk.restore({key: np.zeros(2), "a": np.zeros(1)}, tmp_path / "copy").restored) == sorted(state)
    sk.save({"a": np.ones(1)}, tmp_path / "without")
    assert list(sk.diff(tmp_path / "first", tmp_path / "without").removed) == [key]
    with pytest.raises(sk.MismatchError, match="in the file, not in the target"):
        sk.restore({"a": np.zeros(1)}, tmp_path / "first")


def test_exclude_may_name_an_unwanted_entry_by_the_name_that_rename_gives_it(path):
    sk.save({"old.a": np.ones(1), "old.b": np.ones(1)}, path)
    target = {"new.a": np.zeros(1)}
    sk.restore(target, path, rename={"^old": "new"}, exclude="new.b")
    assert target["new.a"] == 1
