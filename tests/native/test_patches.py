import io
import json
import random
import shutil

import ml_dtypes
import numpy as np
import pytest

import statekeep as sk
from statekeep.native.codecs.delta import Coding, Delta
from statekeep.native.data_file import DataFile
from statekeep.native.patches.base import MOST_PATCHES
from statekeep.runtime.buffers import BLOCK
from support import assert_same, flip, module
from support.command import run

DTYPES = ["?", "i1", "f2", ml_dtypes.bfloat16, "f4", "i8", "c8", "c16", "S3"]


def noise(chance, shape, dtype):
    raw = np.random.default_rng(chance.getrandbits(32)).bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    values = np.frombuffer(raw, dtype).reshape(shape).copy()
    return values.view("u1") > 127 if dtype == "?" else values


def changed(chance, state):
    """Values change in every degree, and arrays come, go, are tied and take other shapes and dtypes."""
    new = {}
    for name in "abcdef":
        shape = chance.choice([(), (0, 2), (7,), (30, 41), (70_000,), (BLOCK // 2 + 3,) if name == "a" else (1,)])
        fate = chance.choice(["stay"] * 5 + ["new", "gone", "tied"])
        if name not in state or fate == "new":
            new[name] = noise(chance, shape, chance.choice(DTYPES))
        elif fate == "tied" and new:
            new[name] = next(iter(new.values()))
        elif fate != "gone":
            values = new[name] = state[name].copy()
            raw, share = values.reshape(-1).view("u1"), chance.choice([0, 1e-5, 0.01, 0.1, 0.5, 1])
            raw[np.random.default_rng(chance.getrandbits(32)).random(len(raw)) < share] ^= 1
    return new


def copy_of(state):
    return {name: array.copy() for name, array in state.items()}


@pytest.mark.parametrize("seed", range(12))
def test_every_step_of_a_generated_series_comes_back(seed, tmp_path):
    chance, states, key = random.Random(seed), [], None
    if seed % 3 == 2 and module("cryptography"):
        key = bytes(range(32))
    for step in range(6):
        states.append(changed(chance, states[-1] if states else {}))
        base = str(chance.choice([step - 1, step - 1, 0])) if step else None
        options = {"background": chance.random() < 0.5, "compression": chance.random() < 0.3, "encryption_key": key}
        if pending := sk.save(states[-1], f"{tmp_path}/{step}{chance.choice(['', '/'])}", base=base, **options):
            pending.result()
    for step, state in enumerate(states):
        assert_same(sk.load(tmp_path / str(step), decryption_key=key), state)
        assert sk.verify(tmp_path / str(step), decryption_key=key).checksummed


@pytest.mark.parametrize(
    ("change", "coding", "most"),
    [
        (lambda old, chance: old, Coding.SAME, 1e-5),
        (lambda old, chance: old + (chance.random(len(old)) < 0.004), Coding.SPARSE, 0.003),
        (lambda old, chance: old - (chance.random(len(old)) < 0.1), Coding.SPARSE, 0.04),
        (lambda old, chance: old + chance.integers(1, 4, len(old), "u2"), Coding.DENSE, 0.12),
        (lambda old, chance: chance.integers(0, 4, len(old), "u2"), Coding.ALONE, 0.14),
        (lambda old, chance: chance.integers(0, 1 << 16, len(old), "u2"), Coding.ALONE, 1.00001),
    ],
)
def test_each_block_gets_the_smallest_coding(change, coding, most):
    chance = np.random.default_rng(0)
    new = change(old := chance.integers(0, 1 << 16, BLOCK // 2, "u2"), chance)
    size = Delta(2).encode(new.view("u1").data, out := memoryview(bytearray(BLOCK + 1)), old.view("u1").data)
    assert (out[0], size < most * BLOCK) == (coding, True)


def series(folder, count=3, ending=""):
    states = [{"w": np.arange(BLOCK // 2, dtype="f4"), "b": np.zeros(3), "n": 0}]
    sk.save(states[0], f"{folder}/0{ending}")
    for step in range(1, count):
        states.append({"w": states[-1]["w"].copy(), "b": states[-1]["b"] + 1, "n": step})
        states[-1]["w"][step::1000] += 1
        sk.save(states[-1], f"{folder}/{step}{ending}", base=folder / str(step - 1))
    return states


def target_at(state, dtype=None):
    return {name: np.array(value, dtype) if name != "n" else value for name, value in state.items()}


@pytest.mark.parametrize("ending", ["", "/"])
def test_a_missing_wrong_or_circular_base_is_named(ending, tmp_path):
    series(tmp_path, ending=ending)
    (tmp_path / "0").rename(tmp_path / "away")
    with pytest.raises(sk.CorruptCheckpointError, match="1 is a patch of 0, which is missing"):
        sk.load(tmp_path / "2")
    sk.save({"w": np.ones(2)}, tmp_path / "0")
    with pytest.raises(sk.CorruptCheckpointError, match="0 is not the checkpoint that it was made against"):
        sk.verify(tmp_path / "2")
    (tmp_path / "0").unlink()
    (tmp_path / "2").rename(tmp_path / "0")
    with pytest.raises(sk.CorruptCheckpointError, match="circle: 0 -> 1 -> 0"):
        sk.load(tmp_path / "0")


@pytest.mark.parametrize("ending", ["", "/"])
@pytest.mark.parametrize("dtype", [None, "f8"])
def test_a_target_that_holds_the_base_needs_only_the_patch(ending, dtype, tmp_path):
    states = series(tmp_path / "sent", ending=ending)
    (tmp_path / "sent" / "2").rename(patch := tmp_path / "2")
    target = target_at(states[1], dtype)
    for _ in range(2):  # The second changes nothing.
        sk.restore(target, patch if ending else io.BytesIO(patch.read_bytes()))
        assert_same(target, target_at(states[2], dtype))


@pytest.mark.parametrize("name", ["w", "b"])
def test_a_target_that_holds_something_else_is_filled_from_the_base_or_not_at_all(name, tmp_path):
    states = series(tmp_path)
    (target := target_at(states[1]))[name][-1] += 5
    before = target_at(target)
    (tmp_path / "0").rename(tmp_path / "away")
    with pytest.raises(sk.CorruptCheckpointError, match=rf"(?s)is missing.*nothing was changed.*\n  {name}$"):
        sk.restore(target, tmp_path / "2")
    assert_same(target, before)
    (tmp_path / "away").rename(tmp_path / "0")
    sk.restore(target, tmp_path / "2")
    assert_same(target, states[2])


def test_a_target_that_only_rounds_to_the_result_is_rounded(tmp_path):
    state = {"w": np.linspace(0, 1, BLOCK, dtype="f4")}
    sk.save(state, tmp_path / "0", dtype="float16")
    state["w"] += 0.01
    sk.save(state, tmp_path / "1", dtype="float16", base="0")
    (tmp_path / "0").unlink()
    rounded = state["w"].astype("f2").astype("f4")
    sk.restore(state, tmp_path / "1")
    assert_same(state["w"], rounded)


@pytest.mark.parametrize("ending", ["", "/"])
def test_a_link_in_another_folder_leads_to_the_base(ending, tmp_path):
    states = series(tmp_path / "all", ending=ending)
    (link := tmp_path / "1").symlink_to("all/2")
    assert_same(sk.load(link), states[2])
    with pytest.raises(ValueError, match="is a base of this patch"):
        sk.convert(link, tmp_path / "all" / "1", overwrite=True)


def test_a_save_onto_a_broken_chain_warns(tmp_path):
    states = series(tmp_path)
    (tmp_path / "0").unlink()
    with pytest.warns(sk.CheckpointWarning, match="rests on 0, which is missing"):
        sk.save(states[1], tmp_path / "3", base="2")
    sk.restore(target := target_at(states[2]), tmp_path / "3")
    assert_same(target, states[1])


def test_damage_in_an_array_that_is_stored_whole_changes_nothing(tmp_path):
    sk.save({"w": np.zeros(5000)}, tmp_path / "0")
    sk.save({"w": np.ones(5000), "new": np.full(4, 0x4142434445464748)}, patch := tmp_path / "1", base="0")
    flip(patch, patch.read_bytes().index(b"HGFEDCBA"))
    with pytest.raises(sk.CorruptCheckpointError, match="new does not match"):
        sk.restore(target := {"w": np.zeros(5000), "new": np.zeros(4, int)}, patch)
    assert not any(array.any() for array in target.values())


def test_a_damaged_patch_changes_nothing(tmp_path):
    states = series(tmp_path, 2)
    flip(tmp_path / "1", -1)
    with pytest.raises(sk.CorruptCheckpointError, match="does not match its checksum"):
        sk.restore(target := target_at(states[0]), tmp_path / "1")
    assert_same(target, states[0])


@pytest.mark.parametrize("verify", [True, False])
def test_arrays_that_share_memory_are_patched_once(verify, tmp_path):
    def state(values):
        return {"all": values, "half": values[:50]}

    sk.save(state(np.arange(100)), tmp_path / "0")
    sk.save(state(np.arange(100) + 1), tmp_path / "1", base="0")
    sk.restore(target := state(np.arange(100)), tmp_path / "1", verify=verify)
    assert_same(target, state(np.arange(100) + 1))


def test_jax_arrays_and_a_torch_model_stand_for_the_base(tmp_path):
    jnp, torch = module("jax.numpy"), module("torch")
    trained, served = torch.nn.Linear(300, 300), torch.nn.Linear(300, 300).bfloat16()
    sk.save(trained, tmp_path / "0", dtype=torch.bfloat16)
    sk.restore(served, tmp_path / "0")
    arrays = sk.load(tmp_path / "0", into="jax")
    trained.weight.data += 1e-5
    sk.save(trained, tmp_path / "1", dtype="bfloat16", base="0")
    (tmp_path / "0").unlink()
    sk.restore(served, tmp_path / "1")
    assert_same(served.state_dict(), trained.bfloat16().state_dict())
    weight = sk.load(tmp_path / "1", like=arrays)["weight"]
    assert_same(np.asarray(weight.astype(jnp.float32)), trained.weight.detach().float().numpy())


@pytest.mark.parametrize("ending", ["", "/"])
def test_patch_after_patch_reads_no_block_until_the_chain_is_full(ending, tmp_path, monkeypatch):
    state, read, read_block = {"w": np.arange(5000)}, [], DataFile.read_block
    monkeypatch.setattr(DataFile, "read_block", lambda file, *args: (read.append(step), read_block(file, *args)))
    for step in range(MOST_PATCHES + 4):
        state["w"][step] = -1
        sk.save(state, f"{tmp_path}/{step}{ending}", base=str(step - 1) if step else None)
    assert read == [1, MOST_PATCHES + 2]
    lengths = [len(run("inspect", tmp_path / str(step), "--json")["bases"]) for step in range(MOST_PATCHES, step + 1)]
    assert lengths == [MOST_PATCHES, 0, 1, 2]
    assert sk.load(tmp_path / str(MOST_PATCHES))["w"].min() == -1


def test_a_kept_result_is_not_used_for_a_base_that_was_replaced(tmp_path):
    series(tmp_path, 2)
    sk.save(other := {"w": np.ones(BLOCK // 2, "f4")}, tmp_path / "1")
    other["w"][7] = 0
    sk.save(other, tmp_path / "2", base="1")
    assert_same(sk.load(tmp_path / "2"), other)


def test_no_base_of_a_patch_is_saved_over(tmp_path):
    states = series(tmp_path)
    (tmp_path / "latest").symlink_to("2")
    for name in ("2", "0", "latest"):
        with pytest.raises(ValueError, match="is a base of this patch"):
            sk.save(states[0], tmp_path / name, base="2")
    with pytest.raises(ValueError, match="is a base of this patch"):
        sk.convert(tmp_path / "2", tmp_path / "1", overwrite=True)
    sk.save(states[0], tmp_path / "3", base="latest")
    (tmp_path / "latest").unlink()
    assert_same(sk.load(tmp_path / "3"), states[0])


def test_a_base_that_cannot_serve_is_refused_before_anything_is_written(tmp_path):
    sk.save(state := {"w": np.ones(2)}, tmp_path / "a.npz")
    sk.save(state, tmp_path / "other" / "a")
    for dest, base, error, message in [
        ("b", "gone", FileNotFoundError, "leave base out"),
        ("b", "a.npz", sk.FormatError, "Convert it first"),
        ("b", tmp_path / "other" / "a", ValueError, "same folder"),
        ("b.npz", "a.npz", sk.FormatError, "only the statekeep format"),
    ]:
        with pytest.raises(error, match=message):
            sk.save(state, tmp_path / dest, base=base)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.npz", "other"]


def test_convert_makes_a_patch_and_flattens_one(tmp_path):
    states = series(tmp_path)
    run("convert", tmp_path / "2", tmp_path / "whole")
    run("convert", tmp_path / "whole", tmp_path / "again", "--base", tmp_path / "1")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "2").read_bytes()
    assert (tmp_path / "2").stat().st_size < 0.002 * (tmp_path / "0").stat().st_size
    assert "are not copied with it" in run("copy", tmp_path / "2", tmp_path / "far" / "2")
    shutil.copy(tmp_path / "whole", tmp_path / "far")
    assert_same(sk.load(tmp_path / "far" / "whole"), states[2])
    size = int.from_bytes((data := (tmp_path / "whole").read_bytes())[:8], "little")
    assert json.loads(json.loads(data[8 : 8 + size])["__metadata__"]["statekeep.manifest"])["version"] == 1


def test_save_casts_as_convert_does(tmp_path):
    state = {"w": np.array([0.1, 1e6], "f4"), "rate": np.array(0.1), "count": np.arange(2)}
    for background in (False, True):
        with pytest.warns(sk.CheckpointWarning, match="overflowed"):
            pending = sk.save(state, tmp_path / "a", dtype="float16", background=background)
        assert pending is None or pending.result() is None
        assert_same(sk.load(tmp_path / "a"), state | {"w": np.array([0.1, np.inf], "f2")})


def test_an_array_that_needs_a_missing_base_is_named_though_it_is_narrowed(tmp_path):
    weights = np.arange(4000, dtype="f4")
    sk.save({"layer": weights}, base := tmp_path / "0")
    weights[0] = 7
    sk.save({"layer": weights}, tmp_path / "1", base=base)
    base.unlink()
    target = {"layer": np.zeros(4000, "f2")}
    with pytest.raises(sk.CorruptCheckpointError, match=r"These differ:\s+layer"):
        sk.restore(target, tmp_path / "1")
    assert not target["layer"].any()
