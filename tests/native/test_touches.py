"""Each byte is handled as few times as possible. These count bytes and calls, and time nothing."""

import collections
import io
import json
import os
import tempfile
import types

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import statekeep as sk
from statekeep.native import encoder, hashing, layout, spool
from statekeep.native.codecs import planes
from statekeep.runtime import buffers, copying
from statekeep.runtime.buffers import BLOCK
from statekeep.storage.base import Place
from statekeep.storage.fileobject import FileObject
from statekeep.storage.local import reader, system
from support import assert_same, flip, module, needs


def state(seed=0):
    chance = np.random.default_rng(seed)
    weights = {f"layer{n}": chance.random(size, "f4") for n, size in enumerate([BLOCK // 2, 7, 128, 300_001])}
    return {"model": weights, "optimizer": {"moment": chance.random(BLOCK // 4), "step": np.array(3)}, "n": 1}


NBYTES = sum(array.nbytes for part in ("model", "optimizer") for array in state()[part].values())


@pytest.fixture
def counts(monkeypatch):
    """The bytes that have been hashed, encoded, and copied by the library's own code."""
    sizes = collections.defaultdict(list)

    def counting(what, real, place=0):
        return lambda *args: (sizes[what].append(len(args[place])), real(*args))[1]

    class Hasher:
        def __init__(self):
            real = xxhash.xxh3_128()
            self.update, self.digest = counting("hashed", real.update), real.digest

    monkeypatch.setattr(hashing, "xxh3_128", Hasher)
    for user in (encoder, hashing):
        monkeypatch.setattr(user, "xxh3_128_digest", counting("hashed", xxhash.xxh3_128_digest))
    monkeypatch.setattr(planes.Planes, "encode", counting("encoded", planes.Planes.encode, 1))
    monkeypatch.setattr(copying, "copy", counting("copied", copying.copy))
    return lambda what: sum(sizes.pop(what, ()))


@pytest.mark.parametrize("name", ["file", "folder/"])
def test_a_background_write_hashes_the_copy_once_and_makes_no_other(name, tmp_path, counts):
    sk.save(state(), f"{tmp_path}/{name}", background=True).result()
    assert counts("hashed") == NBYTES
    assert counts("copied") < NBYTES / 10  # Headers, the pages that two writes share, and the ends of arrays.
    assert_same(sk.load(tmp_path / name), state())


def test_the_plan_is_made_again_only_when_the_outline_changes(path, monkeypatch):
    plans, plan = [], layout.Layout._cut_into_batches
    monkeypatch.setattr(layout.Layout, "_cut_into_batches", lambda self: plans.append(self) or plan(self))
    for seed, name, expected in [(0, "once", 1), (1, "once", 1), (2, "twice", 2), (3, "twice", 2)]:
        sk.save(saved := {name: state(seed), "seed": seed}, path, background=True).result()
        assert_same(sk.load(path), saved)
        assert len(plans) == expected


FORMS = st.tuples(st.sampled_from(["u1", "i2", "f4", "i4", "f8", "c16"]), st.sampled_from([0, 1, 64, 513, 600_000]))


@settings(max_examples=25)
@given(st.lists(st.dictionaries(st.sampled_from("abcd"), FORMS), min_size=2, max_size=4), st.booleans())
def test_a_background_save_writes_what_a_foreground_one_does_whatever_came_before(tmp_path_factory, outlines, ties):
    path, chance = tmp_path_factory.mktemp("image") / "file", np.random.default_rng(0)
    for outline in outlines * 2:
        saved = {name: chance.integers(100, size=size).astype(dtype) for name, (dtype, size) in outline.items()}
        saved |= {"tied": saved["a"]} if ties and "a" in saved else {}
        sk.save(saved, expected := io.BytesIO())
        sk.save(saved, path, background=True).result()
        sk.save(saved, stream := io.BytesIO(), background=True).result()
        assert path.read_bytes() == stream.getvalue() == expected.getvalue()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("compression", [False, True])
def test_a_place_that_takes_the_header_first_has_each_block_made_once(
    background, compression, counts, monkeypatch, path
):
    sk.save(state(), path, compression=compression)
    once = counts("hashed"), counts("encoded")
    monkeypatch.setattr(FileObject, "is_remote", True)
    if background:  # It needs no temporary file.
        monkeypatch.setattr(spool, "MOST", 0)
    monkeypatch.setattr(spool, "_IN_MEMORY", 0)
    if pending := sk.save(state(), stream := io.BytesIO(), compression=compression, background=background):
        pending.result()
    assert (counts("hashed"), counts("encoded")) == once
    assert stream.getvalue() == path.read_bytes()


@pytest.mark.parametrize("trouble", ["no room", "no folder", "fills up"])
def test_what_the_spool_cannot_keep_is_made_again(trouble, monkeypatch, path, counts):
    sk.save(state(), path, compression=True)
    once = counts("encoded")
    monkeypatch.setattr(spool, "_IN_MEMORY", 0)
    if trouble == "no room":
        monkeypatch.setattr(spool, "MOST", 2 * BLOCK)
    elif trouble == "no folder":
        monkeypatch.setattr(tempfile, "tempdir", str(path.parent / "gone"))
    else:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda buffering: open("/dev/full", "r+b", buffering))  # noqa: SIM115
    sk.save(state(), stream := io.BytesIO(), compression=True)
    assert once < counts("encoded") <= 2 * once
    assert stream.getvalue() == path.read_bytes()


def header_of(path):
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return 8 + length, json.loads(file.read(length))


def evict(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        has_direct_io = system.set_direct(file.fileno(), True) and not system.is_cached(file.fileno(), BLOCK, BLOCK)
    needs(has_direct_io, "a temporary folder with direct I/O")


def test_whole_sectors_come_first_in_step_with_tensors_and_safetensors_reads_them(path):
    torch, safetensors = module("torch"), module("safetensors.torch")
    saved = {"odd": torch.arange(3), "half": torch.randn(BLOCK, dtype=torch.bfloat16), "full": torch.randn(999, 128)}
    sk.save(saved, path)
    start, table = header_of(path)
    assert [(start + table[name]["data_offsets"][0]) % 512 for name in ("half", "full")] == [64, 64]
    assert_same(dict(sorted(safetensors.load_file(path).items())), dict(sorted(saved.items())))


@pytest.mark.parametrize("shift", [0, 512, 3584, 1, 64])
@pytest.mark.parametrize("size", [2 * BLOCK, BLOCK + 300_001])
def test_a_cold_restore_has_the_disk_fill_an_array_that_lies_in_step(shift, size, path, counts):
    sk.save(values := np.random.default_rng(0).integers(256, size=size, dtype="u1"), path)
    memory = np.frombuffer(buffers.allocate(size + 8192), "u1")
    start = header_of(path)[0] % 4096 + shift
    evict(path)
    counts("copied")
    sk.restore(memory[start : start + size], path)
    assert counts("copied") == (size if shift % 512 else 0)
    assert np.array_equal(memory[start : start + size], values)
    assert not memory[:start].any() and not memory[start + size :].any()

    flip(path, -size + 3)
    with open(path, "rb") as file:
        os.fsync(file.fileno())
    evict(path)
    with pytest.raises(sk.CorruptCheckpointError, match="checksum"):
        sk.restore(memory[start : start + size], path)


@pytest.mark.parametrize(("straight_seconds", "copied_blocks"), [(1.2, 10), (3, 25)])
def test_a_disk_that_is_slow_to_fill_arrays_fills_buffers(straight_seconds, copied_blocks, path, counts, monkeypatch):
    sk.save(values := np.arange(35 * BLOCK // 8), path)
    target = np.frombuffer(buffers.allocate(36 * BLOCK), values.dtype, len(values), header_of(path)[0] % 4096)
    read, seconds = system.read_at, []

    def timed(fd, outs, offset):
        seconds.append(straight_seconds if len(outs) > 1 else 1)
        return read(fd, outs, offset)

    monkeypatch.setattr(system, "read_at", timed)
    monkeypatch.setattr(reader, "time", types.SimpleNamespace(perf_counter=lambda: sum(seconds)))
    monkeypatch.setattr(Place, "parallel_requests", 1)
    evict(path)
    counts("copied")
    sk.restore(target, path)
    assert counts("copied") == copied_blocks * BLOCK
    assert np.array_equal(target, values)


def test_a_disk_with_larger_sectors_gets_whole_pages(path, monkeypatch):
    sk.save(values := np.arange(BLOCK), path)
    read = system.read_at

    def only_whole_pages(fd, outs, offset):
        if len(outs) > 1 and any(len(out) % 4096 for out in outs):
            raise OSError(22, "Invalid argument")
        return read(fd, outs, offset)

    monkeypatch.setattr(system, "read_at", only_whole_pages)
    for shift in (512, 0):
        target = np.frombuffer(buffers.allocate(9 * BLOCK), values.dtype, BLOCK, header_of(path)[0] % 4096 + shift)
        evict(path)
        sk.restore(target, path)
        assert np.array_equal(target, values)


def test_small_arrays_are_read_into_their_places_by_few_calls(monkeypatch, path):
    sk.save(saved := {str(number): np.full(512, number) for number in range(2000)}, path)
    path.read_bytes()
    calls, read = [], system.read_at
    monkeypatch.setattr(system, "read_at", lambda fd, outs, at: calls.append(len(outs)) or read(fd, outs, at))
    assert_same(sk.load(path), saved)
    assert len(calls) < 10
    assert max(calls) > 900


@pytest.mark.parametrize("dtype", ["f2", "f4", "c8"])
def test_a_nan_among_small_neighbours_is_pinned_on_its_own_array(dtype, tmp_path):
    arrays = {str(number): np.zeros(256, dtype) for number in range(50)}
    with (
        pytest.raises(sk.CheckpointError, match=r"NaN in 17, 49, which"),
        sk.Run(tmp_path, arrays, on_nan="raise") as run,
    ):
        run.save(1)
        arrays["17"][0] = arrays["49"][-1] = np.nan
        run.save(2)
