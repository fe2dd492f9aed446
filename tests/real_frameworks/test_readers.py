"""The real frameworks load what statekeep wrote. They accept bad files in silence, so values are compared."""

import json
import os
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import statekeep as sk
from support import ROOT, corpus, needs

CAFFE = corpus.SAMPLES / "caffe"
WEIGHT, BIAS = np.arange(6, dtype="f4").reshape(2, 3) - 2.5, np.array([0.25, -7], "f4")


def real(framework, function, *args):
    needs(framework in os.environ.get("FRAMEWORKS", framework).split(), f"{framework}, not being asked for,")
    command = [ROOT / ".envs" / framework / "bin" / "python", Path(__file__).with_name("readers.py"), function, *args]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": str(ROOT / "src")})
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def listed(state):
    return {name: value if isinstance(value, str) else np.asarray(value).tolist() for name, value in state.items()}


def test_mindspore_loads_every_kind_of_entry(tmp_path):
    state = {
        "w": WEIGHT.T,
        "half": BIAS.astype(ml_dtypes.bfloat16),
        "u": np.arange(3, dtype="u2"),
        "epoch": 3,
        "lr": 0.1,
    }
    state |= {"done": True, "note": "é 训", "empty": ""}
    sk.save(state, tmp_path / "a.ckpt", format="mindspore", metadata={"model_type": "normal"})
    assert real("mindspore", "mindspore_file", tmp_path / "a.ckpt") == listed(state)


def test_mindspore_joins_our_slices_in_a_file_past_2_gib(tmp_path):
    values = np.arange(140 << 20, dtype="i4")
    sk.save(dict.fromkeys("abcd", values), path := tmp_path / "a.ckpt", format="mindspore")
    assert path.stat().st_size > 1 << 31
    assert real("mindspore", "mindspore_large", path) == {
        name: [[len(values)], values[:: 1 << 24].tolist()] for name in "abcd"
    }
    path.unlink()


def test_a_mindspore_net_is_restored(tmp_path):
    saved, *restored, untouched = real("mindspore", "mindspore_net", tmp_path)
    assert restored == [saved] * 3
    assert untouched != saved


@pytest.mark.parametrize("way", ["npz", "hdf5", "statekeep", "theirs"])
def test_a_chainer_trainer_resumes_exactly(way, tmp_path):
    start, expected, resumed = real("chainer", "chainer_trainer", tmp_path, way)
    assert (start, resumed) == (3, expected)


def test_dragon_loads_our_pickle(tmp_path):
    sk.save(state := {"weight": WEIGHT, "bias": BIAS}, tmp_path / "a.pkl")
    assert real("dragon", "dragon_model", tmp_path / "a.pkl") == listed(state)


@pytest.mark.parametrize("compression", [False, True])
def test_singa_loads_our_zip(compression, tmp_path):
    model = {"linear.W": WEIGHT.T, "linear.b": BIAS}
    sk.save(
        {"model": model, "aux": {"epoch": 3, "lr": 0.5}}, tmp_path / "a.zip", format="singa", compression=compression
    )
    assert real("singa", "singa_model", tmp_path / "a.zip") == {**listed(model), "epoch": [3], "lr": [0.5]}


@pytest.mark.parametrize("framework", ["opencv", "caffe"])
@pytest.mark.parametrize("padded", [False, True])
def test_a_caffemodel_loads(framework, padded, tmp_path):
    net = 'input: "x" input_shape { dim: 1 dim: 3 }\nlayer { name: "fc" type: "InnerProduct" bottom: "x" top: "y"'
    (tmp_path / "net.prototxt").write_text(net + " inner_product_param { num_output: 2 } }")
    blobs = [WEIGHT[None, None], BIAS[None, None, None]] if padded else [WEIGHT, BIAS]
    sk.save({"fc/param:0": blobs[0], "fc/param:1": blobs[1]}, tmp_path / "a.caffemodel")
    found = real(framework, f"{framework}_model", tmp_path / "net.prototxt", tmp_path / "a.caffemodel")
    assert found == [WEIGHT.ravel().tolist(), BIAS.tolist()]


def test_caffe_resumes_from_our_solver_state(tmp_path):
    for name in ("sgd_iter_5.caffemodel", "sgd_iter_5.solverstate"):
        sk.convert(CAFFE / name, tmp_path / name)
    assert real("caffe", "caffe_solver", tmp_path, CAFFE / "sgd_net.prototxt", name) == 5
    assert not sk.diff(CAFFE / "sgd_iter_5.caffemodel", tmp_path / "again_iter_5.caffemodel")
    assert list(sk.diff(CAFFE / name, tmp_path / "again_iter_5.solverstate").changed) == ["learned_net"]
