import io
import json
import os
import pickle
import shutil
import struct
import sys
import zipfile

import numpy as np
import pytest
import xxhash

import statekeep as sk
from support import SUPPORT, corpus, flip, module, python


def test_mutated_files_give_a_result_or_a_checkpoint_error():
    assert python(SUPPORT / "fuzz.py", 0, 3000).stdout == "3000 mutations read\n"


def test_a_size_that_the_files_do_not_have_is_damage_at_once(tmp_path):
    sk.save({"w": np.ones(5056)}, f"{tmp_path}/a/")
    manifest = tmp_path / "a" / "manifest.json"
    data = manifest.read_bytes().replace(b"[5056]", b"[505699999999999]")
    start = data.index(b'checksum":"') + 11
    blank = data[:start] + b"0" * 32 + data[start + 32 :]
    manifest.write_bytes(data[:start] + xxhash.xxh3_128_hexdigest(blank).encode() + data[start + 32 :])
    for call in (
        sk.load,
        sk.verify,
        lambda source: sk.diff(source, source),
        lambda source: sk.convert(source, tmp_path / "b", dtype="float16"),
        lambda source: sk.average([source], tmp_path / "b"),
    ):
        with pytest.raises(sk.CorruptCheckpointError, match="does not hold the"):
            call(tmp_path / "a")


class Command:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_runs_nothing_and_its_weights_still_load(protocol, tmp_path):
    state = {"w": np.ones(2), "a": Command(os.mkdir, (str(tmp_path / "made"),)), "b": Command(eval, ("1",))}
    with pytest.warns(sk.CheckpointWarning, match=r"mkdir\n  builtins.eval") as caught:
        loaded = sk.load(io.BytesIO(pickle.dumps(state, protocol)))
    assert len(caught) == 1
    assert (loaded["w"].tolist(), loaded["b"]) == ([1, 1], "1")
    assert not list(tmp_path.iterdir())


def test_a_pickle_imports_nothing():
    with pytest.warns(sk.CheckpointWarning, match="this.s"):
        sk.load(io.BytesIO(b"\x80\x02cthis\ns\n)R."))
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "body",
    [
        b"}" + b")" + b"\x85" * 100_000 + b"Ns.",  # A key nested deep enough to overflow the C stack.
        b"})" + b"2\x86" * 100 + b"Ns.",  # A key whose hash takes 2**100 steps.
        b"\x96" + (1 << 45).to_bytes(8, "little"),
        b"\x8e" + (1 << 45).to_bytes(8, "little"),
        b"c__builtin__\nbytearray\n\x8a\x06\0\0\0\0\0\x10\x85R.",
        b"]" * 100_000 + b"a" * 99_999 + b".",
    ],
    ids=range(6),
)
def test_a_pickle_cannot_exhaust_the_stack_the_memory_or_the_clock(body):
    with pytest.raises(sk.CheckpointError):
        sk.load(io.BytesIO(b"\x80\x05" + body))


@pytest.mark.parametrize("name", ["../outside.safetensors", "{outside}", "model.safetensors.index.json"])
def test_an_index_leads_nowhere_outside_its_folder(name, tmp_path):
    sk.save({"w": np.ones(1)}, outside := tmp_path / "outside.safetensors", format="safetensors")
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"w": name.format(outside=outside)}})
    )
    with pytest.raises(sk.CheckpointError):
        sk.load(tmp_path / "in")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_saved_again_still_reads(encoding, tmp_path):
    index = shutil.copytree(corpus.SAMPLES / "safetensors" / "sharded", tmp_path / "s") / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("\n", "\r\n"), encoding)
    assert not sk.diff(tmp_path / "s", corpus.SAMPLES / "safetensors" / "sharded")


@pytest.mark.parametrize("trick", ["link", "storage", "virtual", "unwritten", "cycle"])
def test_an_hdf5_file_reaches_no_other_file_and_no_huge_size(trick, tmp_path):
    h5py = module("h5py")
    sk.save({"w": np.ones(1)}, other := tmp_path / "other.h5")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        if trick == "link":
            file["w"] = h5py.ExternalLink(other, "w")
        elif trick == "storage":
            file.create_dataset("w", (8,), "u1", external=[(other, 0, 8)])
        elif trick == "virtual":
            (layout := h5py.VirtualLayout((1,), "f8"))[:] = h5py.VirtualSource(other, "w", (1,))
            file.create_virtual_dataset("w", layout)
        elif trick == "unwritten":
            file.create_dataset("w", (10**12,), "f4", chunks=(10,))
        else:
            file["w"] = file["/"]
    with pytest.raises(sk.CheckpointError, match="does not follow|is declared over|contains itself"):
        sk.load(tmp_path / "a.h5")


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, b"x")
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (bytes(5000), "zeros only"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>Not found</html>", "HTML"),
        (b"\x08\x08\x12\x07pytorch\x1a\x032.1:\x02\x0a\x00", "ONNX"),
        (b"GGUF\x03\0\0\0" + bytes(20), "GGUF"),
        (struct.pack("<4Q", 0x112, 0, 0, 0), "MXNet.*mxnet.nd.load"),
        (struct.pack("<4i", 3, 1, 1, 2) + b"\2\0\0\0lr", "Torch7.*torchfile"),
        (zipped("m/archive_format", "m/data/weights/model.pt"), "torch.export.load"),
        (b"\x04\x22\x4d\x18" + bytes(20), "compressed.*Unpack"),
        (zipped("readme.txt"), "zip of something else"),
        (b"just some words, and not a checkpoint", "no format that statekeep reads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_cause(data, message, tmp_path):
    (tmp_path / "model.bin").write_bytes(data)
    with pytest.raises(sk.CheckpointError, match=f"model.bin .*{message}"):
        sk.load(tmp_path / "model.bin")


@pytest.mark.parametrize("path", [path for path in corpus.cases(corpus.SAMPLES) if path.is_file()], ids=corpus.label)
def test_a_cut_file_is_called_damaged(path):
    if corpus.extra_for(path):
        module(corpus.extra_for(path))
    data = path.read_bytes()
    with pytest.raises(sk.CorruptCheckpointError):
        sk.load(io.BytesIO(data[: len(data) * 2 // 3 | 1]), into="numpy", decryption_key=corpus.key(path))


@pytest.mark.parametrize(("name", "options"), [("a.pt", {}), ("a.npz", {}), ("a.npz", {"compression": True})])
def test_zip_crcs_are_checked(name, options, tmp_path):
    sk.save({"big": np.random.default_rng(0).random(600_000)}, tmp_path / name, **options)
    flip(tmp_path / name, 100_000)
    with pytest.raises(sk.CorruptCheckpointError, match="entries are:\n  big"):
        sk.verify(tmp_path / name)


def test_a_view_of_a_damaged_storage_is_caught_too(tmp_path):
    torch = module("torch")
    torch.save({"view": torch.ones(100_000)[50_000:50_010]}, tmp_path / "a.pt")
    flip(tmp_path / "a.pt", 300_000)
    with pytest.raises(sk.CorruptCheckpointError, match="CRC"):
        sk.load(tmp_path / "a.pt")


def test_mindspores_crc_is_checked_and_verify_says_when_there_is_none(tmp_path):
    flip(shutil.copy(corpus.SAMPLES / "mindspore" / "crc.ckpt", tmp_path), -20)
    with pytest.raises(sk.CorruptCheckpointError, match="CRC"):
        sk.load(tmp_path / "crc.ckpt")
    assert not sk.verify(corpus.SAMPLES / "mindspore" / "model_type.ckpt").checksummed


@pytest.mark.parametrize("name", ["aes_gcm.ckpt", "aes_cbc.ckpt"])
@pytest.mark.parametrize(
    ("key", "message"), [(None, "is encrypted"), (b"x" * 16, "key is wrong"), ("short", "has 5 bytes")]
)
def test_a_missing_or_wrong_key(name, key, message):
    module("cryptography")
    with pytest.raises(sk.FormatError, match=message):
        sk.load(corpus.SAMPLES / "mindspore" / name, decryption_key=key)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(sk.FormatError, match="`hdf5` extra"):
        sk.load(corpus.SAMPLES / "chainer" / "model.h5")


def test_a_missing_dcp_shard_is_named(tmp_path):
    (shutil.copytree(corpus.SAMPLES / "dcp" / "two_ranks", tmp_path / "d") / "__1_0.distcp").unlink()
    with pytest.raises(sk.CorruptCheckpointError, match="__1_0.distcp, which is missing"):
        sk.open(tmp_path / "d")
