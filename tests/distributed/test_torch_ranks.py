import re
import signal

import pytest

import statekeep as sk
from support import SUPPORT, forking, module, python, raw_bytes
from support.servers import free_port, torchrun

module("torch")


def job(ranks, *args, check=True, fresh=False):
    """With `fresh`, each rank is a new interpreter, with its own hash seed and an ordinary exit. That takes seconds."""
    command = ranks, SUPPORT / "torch_jobs.py", *args
    done = torchrun(*command, capture_output=True) if fresh else forking.torchrun(*command)
    assert (done.returncode == 0) == check, done.stdout + done.stderr
    return done.stdout


def unwatched(ranks, *args):
    """The ranks' exit codes, with no launcher to stop the others when one dies."""
    from support import torch_jobs

    port = free_port()
    processes = [forking.start(torch_jobs.spawned, rank, ranks, port, *args) for rank in range(ranks)]
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_tensors_stay_exact_through_any_world_size_and_layout(tmp_path):
    job(2, "reshard", tmp_path, "new", "tensor", "ddp", "meta", fresh=True)
    job(3, "reshard", tmp_path, "tensor2", "fsdp")
    job(1, "reshard", tmp_path, "fsdp3", "plain")
    job(4, "reshard", tmp_path, "plain1", "2d", "hybrid")
    code = """
import sys; sys.modules["torch"] = None
import statekeep as sk
folder = sys.argv[1]
sk.convert(f"{folder}/2d4", f"{folder}/one")
print([bool(sk.diff(f"{folder}/one", f"{folder}/{name}")) for name in ("new", "ddp2", "meta2", "fsdp3", "hybrid4")])
print(sk.verify(f"{folder}/2d4").nbytes, sk.open(f"{folder}/fsdp3")["model/0.weight"].shape)
"""
    assert python(code, tmp_path).stdout == f"{[False] * 5}\n{167 * 12 + 6 * 4} (12, 7)\n"


def test_patches_and_encryption_from_sharded_ranks(tmp_path):
    module("cryptography")
    job(2, "patches", tmp_path)


def test_who_writes_and_reads_what_and_who_is_blamed(tmp_path):
    job(2, "rules", tmp_path, fresh=True)


@pytest.mark.parametrize("layout", ["fsdp", "ddp"])
def test_a_job_resumes_bit_identical_and_its_ranks_agree(layout, tmp_path):
    job(2, "train", tmp_path / "whole", layout)
    assert [step.step for step in sk.Run(tmp_path / "whole").checkpoints] == [0, 2, 4, 6, 8, 10, 12]
    job(2, "train", tmp_path / "broken", layout, "SIGKILL 1 3", check=False)
    assert unwatched(2, "train", tmp_path / "broken", layout, "SIGTERM 1 8") == [128 + signal.SIGTERM] * 2
    assert sk.Run(tmp_path / "broken").latest.step == 10
    started = job(2, "train", tmp_path / "broken", layout, "", "step_00000010", fresh=True)
    assert re.findall(r"starts at (\d+)", started) == ["8", "8"]
    for rank in range(2):
        assert raw_bytes.read(tmp_path / f"whole.rank{rank}") == raw_bytes.read(tmp_path / f"broken.rank{rank}")


def test_fsdp2_gradients_that_are_zeroed_in_place_still_hold_a_save_back(tmp_path):
    job(2, "accumulate_into_zeros", tmp_path)


def test_another_world_size_goes_on_from_the_same_place_and_warns_once(tmp_path):
    unwatched(2, "train", tmp_path / "run", "ddp", "SIGTERM 0 3")
    started = job(1, "train", tmp_path / "run", "ddp")
    assert started.count("no longer bit-identical") == 1
    seen = sk.load(tmp_path / "run.result")["seen"][0]
    assert sum(sample < 48 for sample in seen) == 4 + (48 - 4 * 8) // 4
    assert unwatched(1, "train", tmp_path / "small", "ddp", "SIGTERM 0 5") == [128 + signal.SIGTERM]
    assert job(3, "train", tmp_path / "small", "ddp").count("no longer bit-identical") == 1
    assert [len(seen) for seen in sk.load(tmp_path / "small.result")["seen"].values()] == [6 + 2 + 4, 2 + 4, 2 + 4]


def test_a_nan_in_one_ranks_shard_stops_them_all(tmp_path):
    job(2, "diverge", tmp_path)
    assert [(step.step, step.has_nan) for step in sk.Run(tmp_path).checkpoints] == [(2, False), (3, True)]
