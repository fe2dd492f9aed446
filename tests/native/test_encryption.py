import base64
import io
import json
import logging
import shutil

import numpy as np
import pytest
import xxhash

import statekeep as sk
from statekeep.runtime.buffers import BLOCK
from support import assert_same, flip, module
from support.command import run

module("cryptography")

KEY, OTHER = b"a key of just thirty-two bytes..", bytes(32)


def state(seed=0):
    chance = np.random.default_rng(seed)
    return {"secret_model": {"w": chance.random(BLOCK // 4), "zeros": np.zeros(5000)}, "secret_note": "secret text"}


def all_bytes(folder):
    return b" ".join(
        str(path.relative_to(folder)).encode() + (path.read_bytes() if path.is_file() else b"")
        for path in folder.rglob("*")
    )


class OnlyAppends(io.RawIOBase):
    data = b""

    def write(self, data):
        self.data += bytes(data)
        return len(data)


@pytest.mark.parametrize("dest", ["file", "folder/", None])
@pytest.mark.parametrize("options", [{}, {"compression": True}, {"background": True}], ids=str)
def test_it_comes_back_and_shows_nothing(dest, options, tmp_path):
    stream, saved = OnlyAppends(), state()
    pending = sk.save(
        saved, f"{tmp_path}/{dest}" if dest else stream, encryption_key=KEY, metadata={"secret": "secret"}, **options
    )
    assert pending is None or pending.result() is None
    if dest is None:
        (tmp_path / (dest := "file")).write_bytes(stream.data)
    assert_same(sk.load(tmp_path / dest, decryption_key=KEY), saved)
    sk.restore(
        target := {"w": np.zeros(BLOCK // 4, "f4")},
        tmp_path / dest,
        decryption_key=KEY,
        root="secret_model",
        include="w",
    )
    assert np.array_equal(target["w"], saved["secret_model"]["w"].astype("f4"))
    zeros, stored = saved["secret_model"]["zeros"].tobytes(), all_bytes(tmp_path)
    for shown in (
        b"secret",
        zeros[:32],
        saved["secret_model"]["w"].tobytes()[:16],
        xxhash.xxh3_128_hexdigest(zeros).encode(),
        KEY,
    ):
        assert shown not in stored


def parts(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(json.loads(data[8:end])["__metadata__"]["statekeep.manifest"]), data[:end], data[end:]


def test_no_two_blocks_or_files_are_encrypted_alike():
    blocks = []
    for _ in range(2):
        sk.save({"a": np.zeros(BLOCK // 4), "b": np.zeros(4)}, file := io.BytesIO(), encryption_key=KEY)
        blocks += [parts(file.getvalue())[2][at : at + 32] for at in (0, BLOCK, 2 * BLOCK)]
    assert len(set(blocks)) == 6


def forged(header, body, old=b"", new=b""):
    """With every checksum that needs no key put right."""
    shown, position = parts(header)[0], 0
    spans = [body[position : (position := position + length)] for length in shown["lengths"]]
    hashes = "".join(map(xxhash.xxh3_128_hexdigest, spans))
    header = header.replace(shown["hashes"].encode(), hashes.encode()).replace(old, new)
    checksum = xxhash.xxh3_128_hexdigest(header[:47] + b"0" * 32 + header[79:])
    return io.BytesIO(header[:47] + checksum.encode() + header[79:] + body)


def test_no_block_can_be_changed_moved_or_taken_from_another_file():
    files = [io.BytesIO(), io.BytesIO()]
    for file in files:
        sk.save(values := np.arange(BLOCK // 4), file, encryption_key=KEY)
    (shown, header, body), (_, _, other) = (parts(file.getvalue()) for file in files)
    assert_same(sk.load(forged(header, body), decryption_key=KEY), values)
    data = shown["encrypted"]["data"].encode()
    flipped = base64.b64encode(bytes([(raw := base64.b64decode(data))[0] ^ 1]) + raw[1:])
    for file in [
        forged(header, body[BLOCK:] + body[:BLOCK]),
        forged(header, body[:BLOCK] * 2),
        forged(header, body[:BLOCK] + other[BLOCK:]),
        forged(header, body[:-1] + bytes([body[-1] ^ 1])),
        forged(header, body[:BLOCK]),
        forged(header, body, data, flipped),
        forged(header, body, b'blocks\\":2', b'blocks\\":1'),
    ]:
        with pytest.raises(sk.CorruptCheckpointError):
            sk.load(file, decryption_key=KEY, verify=False)


@pytest.mark.parametrize("other_key", [KEY, OTHER, None])
def test_no_file_of_a_folder_can_be_swapped(other_key, tmp_path):
    sk.save(state(0), f"{tmp_path}/a/", encryption_key=KEY)
    sk.save(state(1), f"{tmp_path}/b/", encryption_key=other_key)
    shutil.copy(*(max((tmp_path / name).glob("*.safetensors"), key=lambda path: path.stat().st_size) for name in "ba"))
    with pytest.raises(sk.CorruptCheckpointError, match="not the file that the manifest names"):
        sk.load(tmp_path / "a", decryption_key=KEY)


@pytest.mark.parametrize("dest", ["file", "folder/"])
@pytest.mark.parametrize(
    ("key", "message"), [(None, "Pass its key"), (OTHER, "another key"), (b"short", "another key")]
)
def test_a_wrong_or_missing_key_is_no_damage(dest, key, message, tmp_path):
    sk.save(state(), f"{tmp_path}/{dest}", encryption_key=KEY)
    with pytest.raises(sk.FormatError, match=message):
        sk.verify(tmp_path / dest, decryption_key=key)


@pytest.mark.parametrize("key", [b"", KEY[:16], KEY.hex(), 32, False])
def test_a_key_of_another_size_is_refused_and_not_shown(key, path):
    with pytest.raises((ValueError, TypeError), match="must be 32") as caught:
        sk.save(state(), path, encryption_key=key)
    assert not path.exists()
    assert "a key of" not in str(caught.value)
    assert KEY.hex()[:8] not in str(caught.value)


def test_nothing_is_written_in_the_clear_where_a_key_was_given(tmp_path):
    sk.save(state(), tmp_path / "plain")
    for name, options in [("a.npz", {}), ("a", {"shard_size": 100}), ("a", {"base": "plain"})]:
        with pytest.raises(sk.FormatError):
            sk.save(state(), tmp_path / name, encryption_key=KEY, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["plain"]
    with pytest.warns(sk.CheckpointWarning, match="is not encrypted"):
        sk.load(tmp_path / "plain", decryption_key=KEY)


def train(folder, until, key=KEY, **options):
    values = {"secret_w": np.zeros(3), "secret_frozen": np.arange(9000.0)}
    keep = sk.Keep(last=2, best=1, metric="secret_loss")
    with sk.Run(folder, values, encryption_key=key, keep=keep, link_unchanged=True, **options) as each:
        for step in each.steps(until):
            values["secret_w"] = 0.5 * values["secret_w"] + step
            each.report(secret_loss=abs(step - 1))
    return values


@pytest.mark.parametrize("has_tier", [False, True])
def test_a_run_resumes_ranks_and_falls_back_with_nothing_in_the_clear(has_tier, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    options = {"local": tmp_path / "fast"} if has_tier else {}
    train(folder := tmp_path / "run", 6, **options)
    for file in tmp_path.rglob("step_00000006*/state-*"):
        flip(file, -1)
    assert_same(train(folder, 8, **options), train(tmp_path / "whole", 8))
    assert "falling back" in caplog.text
    assert sk.Run(folder, encryption_key=KEY).best.metrics == {"secret_loss": 0}
    assert sk.load(folder, decryption_key=KEY)["secret_w"][0] > 12
    assert b"secret" not in all_bytes(tmp_path)
    assert KEY.decode() not in caplog.text + repr(vars(sk.Run(folder, encryption_key=KEY)))


@pytest.mark.parametrize("has_tier", [False, True])
@pytest.mark.parametrize(("first", "second"), [(KEY, OTHER), (KEY, None), (None, KEY)])
def test_a_run_with_other_keys_than_its_steps_changes_nothing(has_tier, first, second, tmp_path):
    options = {"local": tmp_path / "fast"} if has_tier else {}
    train(folder := tmp_path / "run", 3, first, **options)
    for step in folder.glob("step_*") if has_tier else ():  # As if none had been drained.
        shutil.rmtree(step)
    before = all_bytes(tmp_path)
    with pytest.raises(sk.FormatError, match="encrypted"):
        train(folder, 5, second, **options)
    assert all_bytes(tmp_path) == before


def test_a_plain_run_goes_on_under_a_key_as_a_fork(tmp_path):
    train(tmp_path / "plain", 3, None)
    assert_same(train(tmp_path / "run", 5, start_from=tmp_path / "plain"), train(tmp_path / "whole", 5, None))
    assert b"secret" not in all_bytes(tmp_path / "run")


def test_the_command_encrypts_only_when_told_and_copies_without_the_key(tmp_path, monkeypatch):
    train(tmp_path / "run", 5)
    run("copy", tmp_path / "run", tmp_path / "copy")
    assert "Pass its key" in run("prune", tmp_path / "copy", "--last", 1, status=2)
    assert "needs a key" in run("convert", tmp_path / "copy", tmp_path / "a", "--encrypt", status=2)
    monkeypatch.setenv("STATEKEEP_KEY_HEX", KEY.hex())
    assert run("prune", tmp_path / "copy", "--best", 1, "--json")["kept"] == [2, 5]
    assert run("verify", tmp_path / "copy", "--json")["ok"]
    run("convert", tmp_path / "copy", tmp_path / "a", "--encrypt", "--step", "best")
    run("convert", tmp_path / "a", tmp_path / "b")
    assert [run("inspect", tmp_path / name, "--json")["encrypted"] for name in "ab"] == [True, False]
    monkeypatch.delenv("STATEKEEP_KEY_HEX")
    flip(tmp_path / "a", -1)
    assert "does not match" in run("copy", tmp_path / "a", tmp_path / "c", status=1)


def test_a_key_from_the_environment_keeps_its_bytes(path, monkeypatch):
    raw = bytes(range(200, 232))
    monkeypatch.setenv("STATEKEEP_KEY", text := raw.decode(errors="surrogateescape"))
    sk.save({"n": 1}, path, encryption_key=text)
    assert sk.load(path, decryption_key=raw) == sk.load(path, decryption_key=text) == {"n": 1}
    assert run("verify", path, "--json")["ok"]


def test_a_plain_file_does_not_pass_for_an_encrypted_one(path, tmp_path):
    sk.save({"n": 1}, path)
    with sk.Run(tmp_path / "run", {"n": 1}) as plain:
        plain.save(1)
    for call in (
        lambda: sk.Run(tmp_path / "run", encryption_key=KEY).latest,
        lambda: next(sk.Run(tmp_path / "run", encryption_key=KEY).follow()),
        lambda: sk.verify(path, decryption_key=KEY),
        lambda: sk.open(path, decryption_key=KEY).close(),
        lambda: sk.convert(path, tmp_path / "copy", decryption_key=KEY, encryption_key=KEY),
    ):
        with pytest.warns(sk.CheckpointWarning, match="is not encrypted"):
            call()


def test_a_patch_of_an_encrypted_base_is_told_which_key_to_pass(tmp_path):
    sk.save({"n": 1}, tmp_path / "0", encryption_key=KEY)
    with pytest.raises(sk.FormatError, match="or a patch as encryption_key"):
        sk.save({"n": 2}, tmp_path / "1", base="0")
    assert "STATEKEEP_KEY. For a base, also pass --encrypt." in run("verify", tmp_path / "0", status=2)


def test_a_key_in_hex_or_in_the_place_of_its_file_is_not_shown(path):
    sk.save({"n": 1}, path, encryption_key=KEY)
    with pytest.raises(sk.FormatError, match="has 64 bytes, not 32; is it in hex"):
        sk.load(path, decryption_key=KEY.hex())
    said = run("verify", path, "--key-file", KEY.hex(), status=2)
    assert "--key-file names: No such file" in said
    assert KEY.hex() not in said
