"""DDP resumes bit-identically on more than two ranks, where the order of a sum shows."""

import pytest

from support import ROOT, forking, module

module("torch")


@pytest.mark.parametrize(("job", "ranks"), [("three", 3), ("four", 4), ("compiled", 3)])
def test_a_resumed_run_has_the_bytes_of_a_loop_without_statekeep(job, ranks, tmp_path):
    done = forking.torchrun(ranks, ROOT / "tests" / "support" / "ddp_jobs.py", job, tmp_path)
    assert done.returncode == 0, done.stderr[-6000:]
