"""The Trainer and Accelerate resume bit-identically on three ranks, where the order of DDP's sums shows."""

from support import ROOT, forking, module

module("transformers"), module("accelerate"), module("peft")


def test_each_rank_ends_with_the_bytes_of_an_unbroken_run(tmp_path):
    done = forking.torchrun(3, ROOT / "tests" / "support" / "hugging_face_ranks.py", tmp_path)
    assert done.returncode == 0, done.stderr[-6000:]
