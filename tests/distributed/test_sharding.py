"""Strided shards, hand-cut tensors, FSDP1 and ZeRO move between layouts, judged by the plain model and optimizer."""

from support import SUPPORT, forking, module

module("torch")


def job(ranks, folder, *programs):
    done = forking.torchrun(ranks, SUPPORT / "shard_jobs.py", folder, *programs)
    assert done.returncode == 0, done.stdout + done.stderr


def test_strided_and_hand_cut_shards_get_their_own_elements(tmp_path):
    job(4, tmp_path, "strided", "sharded_tensors", "by_hand")


def test_fsdp2_over_tensor_parallelism_with_uneven_sizes(tmp_path):
    job(6, tmp_path, "over_tensor_parallel 12 13 7 3")


def test_fsdp1_and_zero_move_to_any_layout_and_size_with_nothing_gathered(tmp_path):
    job(
        3,
        tmp_path,
        "relay new fsdp1 zero fsdp1-orig-kept fsdp2 fsdp1-whole fsdp1-recomputed-ignoring zero-views",
        "relay new zero-groups fsdp1-orig-groups",
        "relay new zero-few zero-few-views",
        "relay new fsdp1-frozen fsdp1-orig-frozen",
    )
    job(
        4,
        tmp_path,
        "relay zero-views3 zero fsdp1-orig-hybrid fsdp1-hybrid fsdp1-orig fsdp1-orig-whole",
        "relay fsdp1-orig-groups3 zero-groups-views",
    )


def test_fsdp1_and_zero_resume_exactly(tmp_path):
    resumes = "resumes fsdp1 fsdp1-orig-mixed zero-groups-views zero-few"
    job(2, tmp_path, resumes, "gains_groups zero-few zero-few-views fsdp1-orig-few", "reported fsdp1 fsdp1-orig")


def test_fsdp1s_pending_gradients_are_saved_or_warned_of(tmp_path):
    job(2, tmp_path, "pending fsdp1 fsdp1-orig")


def test_fsdp1_and_zero_in_other_forms_than_a_live_pair(tmp_path):
    apart, own = "without_the_model fsdp1 fsdp1-orig zero", "own_state_dicts fsdp1 fsdp1-orig-mesh"
    job(2, tmp_path, apart, own, "as_each_rank_has_it", "steps_that_differ")
