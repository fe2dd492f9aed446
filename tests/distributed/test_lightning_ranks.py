"""Lightning's strategies and Fabric resume exactly through statekeep's files, and on other ranks too."""

from support import SUPPORT, forking, module

module("lightning")


def job(ranks, folder, *names):
    done = forking.torchrun(ranks, SUPPORT / "lightning_jobs.py", folder, *names)
    assert done.returncode == 0, done.stderr[-6000:]


def test_ddp_on_three_ranks(tmp_path):
    job(3, tmp_path, "trainer_ddp", "fabric_ddp")
    job(2, tmp_path, "trainer_refuses_local_experts_of_other_ranks")


def test_a_sharded_model_resumes_exactly_and_on_fewer_ranks(tmp_path):
    job(3, tmp_path, "trainer_sharded", "fabric_sharded")
    job(2, tmp_path, "trainer_on_other_ranks", "fabric_on_other_ranks")


def test_fsdp2_over_tensor_parallelism(tmp_path):
    job(4, tmp_path, "trainer_sharded", "fabric_sharded")


def test_the_plugin_alone_a_slow_disk_and_fsdp1(tmp_path):
    job(2, tmp_path, "trainer_with_the_plugin_alone", "trainer_on_a_slow_disk", "trainer_fsdp1")


def test_lightnings_own_files_resume_and_give_way(tmp_path):
    job(2, tmp_path, "trainer_with_lightnings_files", "fabric_without_the_plugin_is_as_it_was")
