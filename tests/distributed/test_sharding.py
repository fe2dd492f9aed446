"""Strided shards, hand-cut tensors, FSDP1 and ZeRO move between layouts, judged by the plain model and optimizer."""

from support import SUPPORT, forking, module

module("torch")


def job(ranks, folder, *programs):
    done = forking.torchrun(ranks, SUPPORT / "shard_jobs.py", folder, *programs)
    assert done.returncode == 0, done.stdout + done.stderr


def test_strided_and_hand_cut_shards_get_their_own_elements(tmp_path):
    job(4, tmp_path, "strided", "sharded_tensors", "by_hand")


def test_fsdp1_and_zero_move_to_any_layout_and_size_with_nothing_gathered(tmp_path):
    job(3, tmp_path, "relay new fsdp1 zero fsdp1-orig-kept fsdp2 fsdp1-whole fsdp1 zero")
    job(4, tmp_path, "relay zero3 zero fsdp1-orig-hybrid fsdp1-hybrid fsdp1-orig fsdp1-orig-whole fsdp1-orig")


def test_fsdp1_and_zero_resume_exactly_and_can_be_saved_rank_by_rank(tmp_path):
    job(2, tmp_path, "resumes fsdp1 fsdp1-orig-mixed zero", "as_each_rank_has_it", "steps_that_differ")
