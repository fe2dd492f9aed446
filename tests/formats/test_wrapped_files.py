"""Checkpoints inside compressed streams, zips and joblib's pickles, and files with more in them than one."""

import bz2
import functools
import gzip
import io
import lzma
import pickle
import zipfile
import zlib

import numpy as np
import pytest

import statekeep as sk
from statekeep.formats import compressed
from support import assert_same, corpus, module

PACKERS = {
    "gzip": functools.partial(gzip.compress, compresslevel=1),
    "zlib": functools.partial(zlib.compress, level=1),
    "bzip2": bz2.compress,
    "xz": functools.partial(lzma.compress, preset=0),
    "lzma": functools.partial(lzma.compress, format=lzma.FORMAT_ALONE, preset=0),
}
each_packer = pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
STATE = {"zeros": np.zeros(3_000_000, "f4"), "noise": np.random.default_rng(0).random(20_000), "step": 3}
UNREAD = "neither reads nor checks"


def saved(state, format):
    sk.save(state, file := io.BytesIO(), format=format)
    return file.getvalue()


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def load(data):
    return sk.load(io.BytesIO(data), into="numpy")


@each_packer
@pytest.mark.parametrize("format", ["statekeep", "torch", "pickle"])
def test_a_compressed_file_is_read_as_what_it_holds(pack, format):
    assert_same(load(pack(saved(STATE, format))), STATE)


@each_packer
def test_streams_in_a_row_are_joined_and_anything_after_them_is_named(pack):
    data = pickle.dumps(STATE)
    both = pack(data[:1000]) + pack(data[1000:])
    assert_same(load(both + bytes(512)), STATE)
    with pytest.warns(sk.CheckpointWarning, match=f"(?s){UNREAD}.*4 bytes"):
        assert_same(load(both + b"more"), STATE)


@pytest.mark.parametrize("name", ["gzip", "zlib", "bzip2", "xz"])
def test_a_cut_or_changed_stream_is_damage(name):
    data = PACKERS[name](pickle.dumps(STATE["noise"]))
    for spoiled in (data[:-1], data[:5000], data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]):
        with pytest.raises(sk.CorruptCheckpointError):
            load(spoiled)


def test_inflation_has_a_limit_and_nesting_an_end(monkeypatch):
    with pytest.raises(sk.FormatError, match="Unpack it first"):
        load(gzip.compress(gzip.compress(pickle.dumps(1))))
    monkeypatch.setattr(compressed, "_LEAST_LIMIT", 1 << 20)
    with pytest.raises(sk.FormatError, match="unpacks to over 1,048,576 bytes"):
        load(bz2.compress(pickle.dumps(bytes(2 << 20))))


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_of_checkpoints_has_each_under_its_name_and_warns_of_the_rest(method):
    members = {"policy.pth": saved(STATE, "torch"), "a.pkl": pickle.dumps(1), "a.pt": saved(2, "torch"), "data": "{}"}
    with pytest.warns(sk.CheckpointWarning, match=f"{UNREAD}.*\n  data  2 bytes$"):
        assert_same(load(zipped(members, method)), {"policy": STATE, "a.pkl": 1, "a.pt": 2})


def test_a_zips_crc_covers_a_member_that_has_no_checksum_of_its_own():
    data = bytearray(zipped({"state.pkl": pickle.dumps(STATE)}))
    data[len(data) // 2] ^= 1
    with pytest.raises(sk.CorruptCheckpointError, match="state.pkl does not match its CRC"):
        sk.verify(io.BytesIO(data))


@pytest.mark.parametrize("compress", [0, 3, ("gzip", 1), ("xz", 1)], ids=str)
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_joblibs_file_gives_what_joblib_reads(compress, protocol, path):
    joblib, grid = module("joblib"), np.arange(24.0).reshape(2, 3, 4)
    arrays = {
        "c": grid,
        "f": np.asfortranarray(grid),
        "cut": grid[:, ::2],
        "none": np.zeros((0, 2)),
        "one": np.array(3),
    }
    others = {"text": np.array(["a", "bc"]), "objects": np.array([1, "x"], object), "n": 2}
    joblib.dump(arrays | others | {"big": np.arange(3, dtype=">i4")}, path, compress, protocol)
    expected = joblib.load(path)
    assert_same(sk.load(path), expected | {key: expected[key].tolist() for key in ("text", "objects")})


def test_arrays_in_a_row_are_a_list_and_anything_after_them_is_named():
    arrays, file = [np.ones((4, 2), "f4"), np.asfortranarray(np.arange(6).reshape(2, 3)), np.array(True)], io.BytesIO()
    for array in arrays:
        np.save(file, array)
    assert_same(load(file.getvalue()), arrays)
    with pytest.warns(sk.CheckpointWarning, match=f"(?s){UNREAD}.*4 bytes"):
        assert_same(load(file.getvalue() + b"more"), arrays)
    for end in (-1, 163):
        with pytest.raises(sk.CorruptCheckpointError):
            load(file.getvalue()[:end])


def test_pickles_in_a_row_are_a_list_and_other_data_after_one_is_not_called_damage():
    assert_same(load(pickle.dumps(STATE) + pickle.dumps({"n": 1})), [STATE, {"n": 1}])
    with pytest.raises(sk.FormatError, match="4 bytes after its pickle"):
        load(pickle.dumps(STATE) + b"more")


def test_an_hdf5_attribute_that_holds_an_array_is_named(tmp_path):
    with module("h5py").File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("layer/w", data=[1.0]).attrs.update(scale=np.ones(3), note="text", version=2)
        file.attrs["mean"] = np.ones(2)
    with pytest.warns(sk.CheckpointWarning, match=f"{UNREAD}.*\n  mean .*\n  layer/w/scale .*$"):
        sk.verify(tmp_path / "a.h5")


def test_a_keras_file_with_assets_names_them():
    module("h5py")
    with zipfile.ZipFile(sample := corpus.SAMPLES / "keras" / "mlp_adam.keras") as archive:
        data = zipped({name: archive.read(name) for name in archive.namelist()} | {"assets/words.txt": "a"})
    with pytest.warns(sk.CheckpointWarning, match=f"{UNREAD}.*\n  assets/words.txt"):
        assert corpus.answer(io.BytesIO(data))[0] == corpus.expected_arrays(sample)
