import collections
import datetime
import io
import json
import pickle
import zipfile

import numpy as np
import pytest

import statekeep as sk
from statekeep.formats.mindspore import writer as mindspore_writer
from statekeep.runtime.buffers import BLOCK
from support import assert_same, corpus, module

FORMATS = [
    "statekeep",
    "safetensors",
    "torch",
    "espnet",
    "npz",
    "hdf5",
    "mindspore",
    "singa",
    "singa-snapshot",
    "caffe",
    "pickle",
]


@pytest.fixture(params=FORMATS)
def format(request):
    if request.param == "hdf5":
        module("h5py")
    return request.param


def weights(value=0):
    large = (np.arange(1100 * 1000, dtype="f4").reshape(1100, 1000) + value).T
    return {"model": {"conv/0": large, "conv/1": np.full(3, value, "f4")}}


def test_every_format_round_trips_through_the_same_calls(format, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for dest in ("~/模型 é/net", io.BytesIO()):
        sk.save({**weights(1), "skipped": object()}, dest, format=format, exclude="skipped")
        target = weights()
        sk.restore(target, dest if isinstance(dest, str) else io.BytesIO(dest.getvalue()))
        assert_same(target, weights(1))
    assert sk.open("~/模型 é/net").format == format.replace("espnet", "torch")
    with pytest.raises(FileExistsError):
        sk.save(weights(2), "~/模型 é/net", format=format, overwrite=False)
    sk.save(weights(1), tmp_path / "native")
    assert not sk.diff("~/模型 é/net", tmp_path / "native")


@pytest.mark.parametrize(
    "format", ["npz", "hdf5", "mindspore", "singa", "singa-snapshot", "pickle", "torch"], indirect=True
)
def test_counters_restore_into_their_own_types(format, tmp_path):
    sk.save(
        {"model": {"w": np.ones(2, "f4")}, "aux": {"epoch": -3, "lr": 0.1, "done": True, "betas": (0.5, 0.25)}},
        tmp_path / "f",
        format=format,
    )
    target = {"model": {"w": np.zeros(2, "f4")}, "aux": {"epoch": 0, "lr": 0.0, "done": False, "betas": (0.0, 0.0)}}
    sk.restore(target, tmp_path / "f")
    assert_same(target["aux"], {"epoch": -3, "lr": 0.1, "done": True, "betas": (0.5, 0.25)})


@pytest.mark.parametrize(
    ("format", "value"),
    [
        ("safetensors", 1),
        ("safetensors", np.ones(1, "c16")),
        ("torch", range(2)),
        ("torch", 1 << 3000),
        ("npz", [1, None]),
        ("npz", 1 << 70),
        ("hdf5", b"bytes"),
        ("mindspore", None),
        ("mindspore", np.ones(0)),
        ("singa", np.array([2**40 + 5])),
        ("singa-snapshot", np.ones(1, "f2")),
        ("caffe", np.ones(1, "i4")),
        ("pickle", np.broadcast_to(np.uint8(0), 1 << 31)),
    ],
    indirect=["format"],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_what_a_format_cannot_hold_is_an_error_by_name(format, value, tmp_path):
    with pytest.raises(sk.UnsupportedValueError, match="odd/0"):
        sk.save({"odd/0": value}, tmp_path / "file", format=format)
    assert not list(tmp_path.iterdir())


def test_a_model_too_large_for_caffe_is_refused_before_writing(tmp_path):
    with pytest.raises(sk.UnsupportedValueError, match="under 2 GiB"):
        sk.save({"fc/0": np.broadcast_to(np.float32(0), 1 << 29)}, tmp_path / "net.caffemodel")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a.PT", "torch"),
        ("a.pth.tar", "torch"),
        ("a.Npz", "npz"),
        ("a.pkl.rank.1", "pickle"),
        ("a.caffemodel", "caffe"),
        ("a.x", "statekeep"),
    ],
)
def test_the_extension_selects_the_format(name, expected, tmp_path):
    sk.save({"fc/0": np.ones(1, "f4")}, tmp_path / name)
    assert sk.open(tmp_path / name).format == expected


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.ckpt", {}, "mindspore, torch, statekeep"),
        ("a.npy", {}, "does not write npy"),
        ("a.onnx", {}, "does not write ONNX"),
        ("a", {"format": "dcp"}, "does not write dcp"),
        ("a.pt", {"compression": True}, "no compression"),
        ("a.npz", {"shard_size": 1}, "shard_size"),
        ("a.npz", {"metadata": {"k": "v"}}, "no place for the metadata"),
    ],
)
def test_no_option_is_accepted_and_ignored(name, options, message, tmp_path):
    with pytest.raises(sk.CheckpointError, match=message):
        sk.save({}, tmp_path / name, **options)


@pytest.mark.parametrize("compression", [False, True])
def test_numpy_reads_our_npz(compression, tmp_path):
    sk.save(
        {"file": np.zeros(9999), "allow_pickle": 1, "text": "é", "none": None},
        tmp_path / "a.npz",
        compression=compression,
    )
    with np.load(tmp_path / "a.npz", allow_pickle=True) as found:
        assert [found[key].tolist() for key in found] == [[0] * 9999, 1, "é", None]
    assert ((tmp_path / "a.npz").stat().st_size < 9999) == compression


@pytest.mark.filterwarnings("ignore:numpy.core")
def test_pickle_reads_our_pickle_and_we_read_every_protocol(tmp_path):
    tied = np.arange(6, dtype="f2").reshape(2, 3)
    state = {"a": tied, "b": tied, "s": np.int32(1), "o": collections.OrderedDict(x=[b"\xff", {1}, 1j, None])}
    state |= {"t": datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc), "r": range(3), 7: frozenset([1])}
    sk.save(state, tmp_path / "a.pkl")
    data = (tmp_path / "a.pkl").read_bytes()
    assert data.startswith(b"\x80\x02")
    assert b"numpy._core" not in data
    assert_same(pickle.loads(data), state)
    state |= {"f": np.asfortranarray(tied), "when": np.array(["2020-01-01"], "M8[D]")}
    for protocol in range(6):
        loaded = sk.load(io.BytesIO(pickle.dumps(state, protocol)))
        assert_same(loaded, state)
        assert loaded["a"] is loaded["b"]


def test_torch_takes_our_zip_safely_and_mapped(tmp_path):
    torch = module("torch")
    state = {
        "model": torch.nn.BatchNorm1d(3).state_dict(),
        "n": [b"", {1}, torch.Size([1]), torch.bfloat16, torch.device("cpu")],
    }
    state |= {
        "f8": torch.ones(3).to(torch.float8_e5m2),
        "c": collections.Counter({1: 2}),
        "tied": state["model"]["weight"],
    }
    sk.save({**state, "numpy": np.float64(2)}, tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt", weights_only=True, mmap=True)
    assert_same(loaded, {**state, "numpy": torch.tensor(2, dtype=torch.float64)})
    assert loaded["model"]._metadata == state["model"]._metadata
    assert loaded["tied"] is loaded["model"]["weight"]
    assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded["model"].values())
    for save in (
        pickle.dumps,
        lambda s: (torch.save(s, file := io.BytesIO(), _use_new_zipfile_serialization=False), file.getvalue())[1],
    ):
        assert_same(sk.load(io.BytesIO(save(state["model"]))), state["model"])


@pytest.mark.filterwarnings("ignore:numpy.core")
def test_an_espnet_snapshot_keeps_its_trainer_as_numpy(tmp_path):
    torch = module("torch")
    source = corpus.SAMPLES / "espnet" / "legacy_snapshot.ep.2"
    sk.convert(source, tmp_path / "snapshot.ep.2", format="espnet")
    ours, theirs = (torch.load(path, weights_only=False) for path in (tmp_path / "snapshot.ep.2", source))
    assert_same(ours, theirs)


def test_zip64_members_are_written_aligned_and_read(tmp_path, monkeypatch):
    monkeypatch.setattr("statekeep.formats.common.zips._ZIP64_FROM", 0)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    sk.save(weights(1), tmp_path / "a.pt")
    assert b"PK\6\6" in (tmp_path / "a.pt").read_bytes()[-200:]
    assert_same(sk.load(tmp_path / "a.pt", into="numpy"), weights(1))
    assert module("torch").load(tmp_path / "a.pt", mmap=True)["model"]["conv/1"].data_ptr() % 64 == 0


def test_mindspore_slices_large_tensors_and_carries_model_type(tmp_path, monkeypatch):
    monkeypatch.setattr(mindspore_writer, "SLICE", BLOCK)
    sk.save(weights(1), tmp_path / "a", format="mindspore", metadata={"model_type": "quant"})
    assert (tmp_path / "a").read_bytes().count(b"model/conv/0") == 2
    assert_same(sk.load(tmp_path / "a", root="model"), weights(1)["model"])
    assert sk.open(tmp_path / "a").metadata == {"model_type": "quant"}


def test_a_singa_snapshot_equals_singas_own_bytes_but_for_field_3(tmp_path):
    sample = corpus.SAMPLES / "singa-snapshot" / "v2_0_net"
    sk.convert(sample, tmp_path / "net", format="singa-snapshot")
    assert (tmp_path / "net.desc").read_text() == sample.with_suffix(".desc").read_text()

    def records(data):
        while data:
            start = 20 + int.from_bytes(data[4:12], "little")
            end = start + int.from_bytes(data[start - 8 : start], "little")
            key, value, data, head = data[: start - 8], data[start:end], data[end:], b""
            while value[0] in (0x08, 0x10, 0x18):  # Every number in the sample is one byte long.
                head, value = head + value[:2] * (value[0] != 0x18), value[2:]
            yield key, head + value

    assert list(records((tmp_path / "net.bin").read_bytes())) == list(records(sample.with_suffix(".bin").read_bytes()))
    sk.save({"w": np.ones(1, "f4")}, tmp_path / "net.bin", format="singa-snapshot")
    assert list(sk.open(tmp_path / "net.desc").arrays) == ["w"]


def test_dragons_names_become_caffe_layers(tmp_path):
    sk.save(
        {"a/b/param:1": np.ones(1, "f2"), "a/b/param:0": np.zeros((1, 1, 1, 2)), "c@param0": np.float32(3)},
        tmp_path / "n.caffemodel",
    )
    assert_same(
        sk.load(tmp_path / "n.caffemodel"),
        {"a/b": [np.zeros((1, 1, 1, 2)), np.ones(1, "f4")], "c": [np.array(3, "f4")]},
    )


def test_shards_are_read_by_safetensors_and_never_overwritten(tmp_path):
    reader = module("safetensors.numpy")
    state = {f"w{index}": np.full(100, index) for index in range(5)}
    sk.save({**state, "tied": state["w0"]}, tmp_path / "out", shard_size="2kB")
    index = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 4000
    assert_same(
        {name: reader.load_file(tmp_path / "out" / file)[name] for name, file in index["weight_map"].items()}, state
    )
    assert set(sk.load(tmp_path / "out")) == {*state, "tied"}
    with pytest.raises(FileExistsError, match="Shards cannot be replaced"):
        sk.save(state, tmp_path / "out", shard_size=10**9)
    (tmp_path / "out" / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(sk.CorruptCheckpointError, match="model-00002-of-00003.safetensors, which is missing"):
        sk.load(tmp_path / "out")
