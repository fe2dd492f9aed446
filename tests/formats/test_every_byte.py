"""Whatever a sample file gains is read, named or refused; and a reader's other variants are never called damaged."""

import enum
import io
import json
import pickle
import shutil
import warnings
import zipfile
from typing import NamedTuple

import numpy as np
import pytest

import statekeep as sk
from support import assert_same, corpus, module

SAMPLES = [path for path in corpus.cases(corpus.SAMPLES) if path.is_file() or path.is_dir()]
EXTRA = b"\x07" + bytes(range(200))
HOLD_NO_STATE = ("_sharding", "commit_success.txt", "process_0", "checkpoint")


def outcome(path, key):
    """Its error, or else its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            sk.verify(path, decryption_key=key)
        except sk.CheckpointError as error:
            return str(error)
    return {str(each.message) for each in caught}


def changes(path):
    """Each is made in turn, and then undone."""
    files = [path] if path.is_file() else [file for file in sorted(path.rglob("*")) if file.is_file()]
    for file in files:
        # A database keeps its earlier versions in its files, and ckpt-1 is an earlier step.
        if (
            file.name in HOLD_NO_STATE
            or "ocdbt.process_0" in file.parts
            or file.parent.name == "d"
            or "ckpt-1" in file.name
        ):
            continue
        data = file.read_bytes()
        file.write_bytes(data + EXTRA)
        yield f"bytes after {file.name}"
        file.write_bytes(data)
        if data.startswith(b"PK") and file.suffix != ".distcp":
            file.write_bytes(data + data)
            yield f"{file.name} twice"
            file.write_bytes(data)
            with zipfile.ZipFile(file, "a") as archive:
                archive.writestr(archive.namelist()[0].rpartition("/")[0].partition("/")[0] + "/more.dat", EXTRA)
            yield f"a member in {file.name}"
            file.write_bytes(data)
    if path.is_dir():
        np.save(path / "ema.npy", np.ones(3))
        yield "a sibling"


@pytest.mark.parametrize("sample", SAMPLES, ids=corpus.label)
def test_verify_tells_of_whatever_is_added(sample, tmp_path):
    if corpus.extra_for(sample):
        module(corpus.extra_for(sample))
    path = shutil.copytree(sample.parent, tmp_path / "copy") / sample.name
    before = outcome(path, key := corpus.key(sample))
    assert type(before) is set
    assert [change for change in changes(path) if outcome(path, key) == before] == []


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [('"zstd"', '"blosc"', "blosc"), ('"float32"', '"r24"', "dtype r24"), ('"default"', '"v2"', "other keys")],
)
def test_a_zarr_setting_that_is_not_known_is_named(old, new, named, tmp_path):
    module("google_crc32c")
    file = shutil.copytree(corpus.SAMPLES / "orbax" / "zarr3_plain", tmp_path / "a") / "zeros" / "zarr.json"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(sk.FormatError, match=f"zeros is a zarr array with .*{named}"):
        sk.load(tmp_path / "a", into="numpy")


def test_a_members_earlier_copy_and_its_tail_are_named():
    np.save(array := io.BytesIO(), np.ones(2))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("w.npy", array.getvalue())
        archive.writestr("w.npy", array.getvalue() * 2)
    with pytest.warns(sk.CheckpointWarning) as caught:
        sk.load(io.BytesIO(file.getvalue()))
    assert [str(each.message).rpartition("  ")[2] for each in caught] == [
        "an earlier member of this name",
        "after one of its arrays",
    ]


@pytest.mark.parametrize("name", ["with_diffs_iter_2.caffemodel", "shared_diffs_iter_1.caffemodel.h5"])
def test_caffes_gradients_are_named(name):
    if name.endswith(".h5"):
        module("h5py")
    with pytest.warns(sk.CheckpointWarning, match="gradients"):
        sk.verify(corpus.SAMPLES / "caffe" / name)


class Strategy(enum.Enum):
    STEPS = "steps"


class Moments(NamedTuple):
    first: np.ndarray
    second: np.ndarray


class Boxed:
    def __init__(self, inner):
        self.inner = inner

    def __reduce__(self):
        return Boxed, (self.inner,)


@pytest.mark.filterwarnings("ignore:.*names classes that statekeep does not know")
def test_a_class_that_is_made_from_its_arguments_adds_no_name():
    array = np.arange(3)
    data = pickle.dumps({"strategy": Strategy.STEPS, "moments": Moments(array, -array), "w": Boxed(array)})
    assert_same(sk.load(io.BytesIO(data)), {"strategy": "steps", "moments": (array, -array), "w": array})
    sk.restore(target := {"strategy": Strategy.STEPS}, io.BytesIO(data), include="strategy")
    assert target["strategy"] is Strategy.STEPS


def trainer_checkpoint(folder, step):
    sk.save({"w": np.full(2, step)}, folder / f"checkpoint-{step}" / "model.safetensors", format="safetensors")
    (folder / f"checkpoint-{step}" / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return folder / f"checkpoint-{step}"


def test_a_trainers_output_folder_is_its_latest_finished_checkpoint(tmp_path):
    for step in (9, 10):
        trainer_checkpoint(tmp_path, step)
    (trainer_checkpoint(tmp_path, 11) / "trainer_state.json").unlink()
    assert sk.load(tmp_path, root="model")["w"].tolist() == [10, 10]
    assert sk.verify(tmp_path).step == 10
    sk.save({"w": np.zeros(2)}, tmp_path / "model.safetensors")
    assert sk.load(tmp_path)["w"].tolist() == [0, 0]


def test_a_callbacks_file_in_a_trainers_checkpoint_is_named_and_verified(tmp_path):
    ema = trainer_checkpoint(tmp_path, 1) / "ema.safetensors"
    sk.save({"w": np.ones(2)}, ema)
    ema.write_bytes(ema.read_bytes()[:-1])
    with pytest.warns(sk.CheckpointWarning, match="\n  ema.safetensors$"), pytest.raises(sk.CorruptCheckpointError):
        sk.verify(tmp_path)
