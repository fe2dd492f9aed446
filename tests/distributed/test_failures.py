import os
import signal
import sys

import pytest

import statekeep as sk
from support import module
from support.servers import Minio

torch = module("torch")
from support import failing_ranks as jobs  # noqa: E402
from support.failing_ranks import RANKS, launch, output, side_by_side  # noqa: E402

KILLED, TERMINATED = -signal.SIGKILL, 128 + signal.SIGTERM

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux shows a rank its machine's other processes.")


def outputs(folder):
    return "\n".join([str(folder), *(path.read_text() for path in sorted(folder.glob("output*")))])


def is_named_by_the_others(victim, folder):
    return all(f"rank {victim}" in output(folder, rank) for rank in range(RANKS) if rank != victim)


def assert_holds_the_pipeline(step):
    stored, stages = sk.load(step, exclude="noise"), [jobs.unbroken(rank, step.step) for rank in range(RANKS)]
    weights = {name: value for stage in stages for name, value in stage["model"].state_dict().items()}
    moments = [slots["exp_avg_sq"] for stage in stages for slots in stage["optimizer"].state.values()]
    torch.testing.assert_close(dict(stored["model"]), weights, rtol=0, atol=0)
    found = [slots["exp_avg_sq"] for _, slots in sorted(stored["optimizer"]["state"].items())]
    torch.testing.assert_close(found, moments, rtol=0, atol=0)


@on_linux
def test_a_rank_killed_at_any_phase_of_a_pipelines_save_is_named_and_the_next_launch_resumes_exactly(tmp_path):
    assert launch(jobs.count_rounds, tmp_path) == [0] * RANKS, outputs(tmp_path)
    *planning, report = range(int((tmp_path / "rounds0").read_text()))
    assert len(planning) >= 4
    stands = {(victim, phase): {1} for victim in (0, 2) for phase in ("arrival", *planning, "writing", "written")}
    stands |= {(0, "commit"): {1}, (0, "committed"): {2}, (0, "pruning"): {2}}
    stands[2, report] = {1, 2}  # Rank 0 commits if it has every report before it learns of the loss.
    folders = {case: tmp_path / "-".join(map(str, case)) for case in stands}

    ended = side_by_side(lambda case: launch(jobs.die_in_a_save, folders[case], *case, store="tcp"), stands)
    for case, folder in folders.items():
        assert ended[case] == [KILLED * (rank == case[0]) for rank in range(RANKS)], outputs(folder)
        assert is_named_by_the_others(case[0], folder), outputs(folder)
        latest = sk.Run(folder / "run").latest
        assert latest.step in stands[case], case
        assert_holds_the_pipeline(latest)

    again = tmp_path / "again"
    assert launch(jobs.resume_pipelines, again, [*folders.values()]) == [0] * RANKS, outputs(again)
    for folder in folders.values():
        assert os.listdir(folder / "run") == ["step_00000004"], folder


@on_linux
def test_when_a_rank_dies_the_others_obey_sigterm_wherever_they_wait(tmp_path):
    places = "entering", "waiting", "foreground", "agreement", "exception", "leaving"
    cases = [(2, "collective"), (2, "another machine"), (0, "left"), *((v, where) for v in (0, 2) for where in places)]

    ended = side_by_side(lambda case: launch(jobs.lose_a_rank_and_get_sigterm, tmp_path / str(case), *case), cases)
    for (victim, where), codes in ended.items():
        folder = tmp_path / str((victim, where))
        assert codes == [KILLED if rank == victim else TERMINATED for rank in range(RANKS)], outputs(folder)
        if where != "entering":
            assert is_named_by_the_others(victim, folder), outputs(folder)
            assert sk.Run(folder / "run").latest.step == 1


@on_linux
def test_a_plain_save_does_not_keep_a_program_that_handles_sigterm_itself_waiting_for_a_dead_rank(tmp_path):
    cases = {(0, "exit"): TERMINATED, (2, "exit"): TERMINATED, (0, "note"): 1, (2, "note"): 1}
    ended = side_by_side(lambda case: launch(jobs.lose_a_rank_in_a_plain_save, tmp_path / str(case), *case), cases)
    for case, code in cases.items():
        folder = tmp_path / str(case)
        assert ended[case] == [KILLED if rank == case[0] else code for rank in range(RANKS)], outputs(folder)
        assert code == TERMINATED or is_named_by_the_others(case[0], folder), outputs(folder)


@on_linux
def test_a_rank_that_is_slow_is_waited_for_even_after_sigterm_and_one_that_is_stuck_is_named(tmp_path):
    cases = {
        "rank 0 writes": (TERMINATED, 1, jobs.write_slowly_and_get_sigterm, 0),
        "rank 2 writes": (TERMINATED, 1, jobs.write_slowly_and_get_sigterm, 2),
        "rank 2 holds the GIL": (TERMINATED, 1, jobs.hold_the_gil_after_sigterm),
        "rank 1 syncs": (0, 1, jobs.sync_slowly),
        "rank 1 writes another file": (0, None, jobs.write_another_file_slowly),
        "rank 1 reads": (0, 1, jobs.read_slowly),
        "rank 0 prunes": (0, 3, jobs.prune_slowly),
        "rank 2 is stuck in a write": (0, None, jobs.get_stuck, "writing"),
        "rank 2 is stuck elsewhere": (0, None, jobs.get_stuck, "elsewhere"),
    }
    ended = side_by_side(lambda name: launch(cases[name][2], tmp_path / name, *cases[name][3:]), cases)
    for name, (code, step, *_) in cases.items():
        assert (ended[name], "Error" in outputs(tmp_path / name)) == ([code] * RANKS, False), outputs(tmp_path / name)
        assert step is None or sk.Run(tmp_path / name / "run").latest.step == step


def test_ranks_must_see_one_folder_though_it_may_be_late_or_full(tmp_path):
    assert launch(jobs.see_folders, tmp_path) == [0] * RANKS, outputs(tmp_path)
    left = [path for disk in ("disk", "other") for path in (tmp_path / disk).rglob("*")]
    assert left == [tmp_path / "disk" / "run"]
    assert os.listdir(tmp_path / "shared") == ["step_00000001"]


def test_ranks_must_see_one_folder_in_a_bucket(tmp_path):
    module("obstore")
    with Minio(tmp_path / "server") as server:
        assert launch(jobs.see_buckets, tmp_path, server.bucket, server.environment) == [0] * RANKS, outputs(tmp_path)
        listing = server.client().list_objects_v2(Bucket=server.bucket.removeprefix("s3://"))
    assert {each["Key"].rpartition("/")[0] for each in listing["Contents"]} == {"shared/step_00000001"}


def test_ranks_agree_on_the_host_whatever_their_backend_and_after_a_new_init(tmp_path):
    assert launch(jobs.agree_with_no_cpu_collectives, tmp_path, store="tcp") == [0] * RANKS, outputs(tmp_path)
    names = "meta", "nothing", "cuda:gloo", "pair", "no-gloo"
    assert [sk.Run(tmp_path / name).latest.step for name in names] == [4] * len(names)
