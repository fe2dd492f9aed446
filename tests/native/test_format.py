import base64
import io
import shutil
import struct

import numpy as np
import pytest
import xxhash
import zstandard

import statekeep as sk
from statekeep.native.codecs import planes
from statekeep.runtime.buffers import BLOCK
from support import ROOT, assert_same, flip, from_the_docs, golden, module

GOLDEN = ROOT / "tests" / "formats" / "golden"


def small(**options):
    state = {"first": np.arange(400, dtype="f4"), "second": np.arange(5, dtype="i2"), "n": 1}
    sk.save(state, file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.mark.parametrize("compression", [False, True])
def test_every_flipped_bit_and_every_cut_is_caught(compression):
    data = small(compression=compression)
    for offset in range(len(data)):
        for bit in range(8) if offset < 200 else [offset % 8]:
            damaged = bytearray(data)
            damaged[offset] ^= 1 << bit
            with pytest.raises(sk.CorruptCheckpointError, match="header" if offset < 4096 else "first|second"):
                sk.load(io.BytesIO(damaged))
        with pytest.raises(sk.CorruptCheckpointError):
            sk.load(io.BytesIO(data[:offset]))
    with pytest.raises(sk.CorruptCheckpointError, match="stray bytes"):
        sk.load(io.BytesIO(data + b"\0"))


def test_every_flipped_bit_in_a_folders_manifest_is_caught(tmp_path):
    sk.save({"w": np.ones(2)}, f"{tmp_path}/")
    for offset in range((tmp_path / "manifest.json").stat().st_size):
        flip(tmp_path / "manifest.json", offset, offset % 8)
        with pytest.raises(sk.CorruptCheckpointError, match="manifest.json"):
            sk.load(tmp_path)
        flip(tmp_path / "manifest.json", offset, offset % 8)


def test_verify_names_each_damaged_entry_and_the_others_still_load(path):
    sk.save({name: np.ones(BLOCK // 4) for name in ("aa", "bb", "cc")}, path)
    assert sk.verify(path) == sk.Verification("statekeep", True, 3, 6 * BLOCK)
    flip(path, -1)
    flip(path, 5000)
    with pytest.raises(sk.CorruptCheckpointError, match=r"entries are:\n  aa\n  cc$"):
        sk.verify(path)
    assert sk.load(path, include="bb")["bb"].all()


def test_a_restore_that_casts_checks_each_block_too(path):
    sk.save(values := np.arange(BLOCK // 4, dtype="f8"), path)
    sk.restore(target := np.zeros(BLOCK // 4, "f4"), path)
    assert np.array_equal(target, values)
    flip(path, 5000)
    with pytest.raises(sk.CorruptCheckpointError, match="does not match its checksum"):
        sk.restore(target, path)


def test_a_folder_notices_a_missing_or_swapped_file(tmp_path):
    for name, value in (("a", 1), ("b", 2)):
        sk.save({"w": np.full(2, value)}, f"{tmp_path}/{name}/")
    (ours,), (theirs,) = ((tmp_path / name).glob("*.safetensors") for name in "ab")
    shutil.copy(theirs, ours)
    with pytest.raises(sk.CorruptCheckpointError, match="not the file that the manifest names"):
        sk.load(tmp_path / "a")
    ours.unlink()
    with pytest.raises(sk.CorruptCheckpointError, match=f"{ours.name}, which is missing"):
        sk.verify(tmp_path / "a")


def forged(old, new, **options):
    data = small(**options)
    header = bytearray(data[:4096].replace(old, new).rstrip().ljust(4096))
    assert header != data[:4096]
    header[47:79] = b"0" * 32
    header[47:79] = xxhash.xxh3_128_hexdigest(header).encode()
    return io.BytesIO(header + data[4096:])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'version\\":1', b'version\\":2'),
        (b"planes", b"future"),
        (b"int16", b"int99"),
        (b"dict", b"trie"),
        (b"numpy", b"other"),
    ],
)
def test_what_is_newer_says_so_and_is_not_called_damage(old, new):
    with pytest.raises(sk.FormatError, match="Upgrade"):
        sk.load(forged(old, new, compression=True))


def test_a_declared_size_is_checked_before_memory_is_taken():
    with pytest.raises(sk.CorruptCheckpointError, match="does not hold the"):
        sk.open(forged(b'[5],\\"numpy', b'[5000000000000],\\"numpy'))


def test_other_safetensors_readers_read_our_files(path):
    reader = module("safetensors")
    state = {"a": {"w": np.arange(6, dtype="f2").reshape(2, 3)}, "b": np.ones(3), "e": np.ones((0, 2)), "n": 1}
    sk.save(state, path, metadata={"note": "hello"})
    with reader.safe_open(path, "np") as file:
        assert_same([file.get_tensor(name) for name in ("a/w", "b", "e")], [state["a"]["w"], state["b"], state["e"]])
        assert (file.metadata()["format"], file.metadata()["note"]) == ("pt", "hello")


def test_compression_shrinks_floats_and_leaves_noise_alone(path):
    chance = np.random.default_rng(0)
    for array, most in [
        (chance.normal(size=3_000_000).astype("f4"), 0.86),
        (chance.integers(256, size=BLOCK + 9, dtype="u1"), 1),
        (np.zeros(10**6), 0.001),
    ]:
        sk.save(array, path, compression=True)
        assert path.stat().st_size <= 4096 + most * array.nbytes
        assert_same(sk.load(path), array)


@pytest.mark.parametrize("size", [1023, 1025, 1 << 30])
def test_a_block_never_inflates_to_other_than_its_declared_size(size):
    frame = zstandard.compress(bytes(size), 1)
    with pytest.raises(ValueError, match="declared size"):
        planes.Planes(1).decode(memoryview(struct.pack("<I", len(frame)) + frame), memoryview(bytearray(1024)))


@pytest.mark.parametrize("name", ["file.safetensors", "compressed.safetensors", "folder"])
def test_golden_files_of_format_1_still_open(name):
    assert_same(sk.load(GOLDEN / "v1" / name), golden.state())
    assert sk.open(GOLDEN / "v1" / name).metadata == {"note": "format 1"}


def test_a_golden_run_of_format_1_still_resumes(tmp_path):
    shutil.copytree(GOLDEN / "v1" / "run", tmp_path / "old")
    assert sk.Run(tmp_path / "old").latest.step == 7
    assert_same(golden.train(tmp_path / "old", 12), golden.train(tmp_path / "new", 12))


def test_a_golden_save_from_two_ranks_still_opens():
    state = sk.load(GOLDEN / "v1" / "two-ranks", into="numpy")
    assert_same(state, {"w": np.arange(15, dtype="f4").reshape(3, 5), "own": {0: 0, 1: 1}})


@pytest.mark.parametrize("name", ["file.safetensors", "compressed.safetensors"])
def test_the_documented_format_is_the_real_one(name):
    arrays, (kind, keys, children) = from_the_docs.read(GOLDEN / "v1" / name)
    state = golden.state()
    assert arrays["model/weight"].tobytes() == state["model"]["weight"].tobytes()
    assert (kind, keys) == ("dict", list(state))
    assert children[keys.index("bytes")] == ["bytes", base64.b64encode(state["bytes"]).decode()]
