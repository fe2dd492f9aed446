import os
import signal

import statekeep as sk
from support import module

torch = module("torch")
from support import failing_ranks as jobs  # noqa: E402
from support.failing_ranks import RANKS, launch, output, side_by_side  # noqa: E402

KILLED, TERMINATED = -signal.SIGKILL, 128 + signal.SIGTERM


def outputs(folder):
    return "\n".join(path.read_text() for path in sorted(folder.glob("output*")))


def assert_holds_the_pipeline(checkpoint, steps):
    stored = sk.load(checkpoint, exclude="seen")
    stages = [jobs.stage(rank, steps) for rank in range(RANKS)]
    weights = {name: value for stage in stages for name, value in stage["model"].state_dict().items()}
    moments = [slots["exp_avg_sq"] for stage in stages for slots in stage["optimizer"].state.values()]
    assert stored["steps"] == steps
    torch.testing.assert_close(dict(stored["model"]), weights, rtol=0, atol=0)
    found = [slots["exp_avg_sq"] for _, slots in sorted(stored["optimizer"]["state"].items())]
    torch.testing.assert_close(found, moments, rtol=0, atol=0)


def test_a_rank_lost_at_any_phase_of_a_pipelines_save_is_named_and_a_whole_checkpoint_stands(tmp_path):
    assert launch(jobs.count_rounds, tmp_path) == [0] * RANKS, outputs(tmp_path)
    *planning, report = range(int((tmp_path / "rounds0").read_text()))
    assert len(planning) >= 4
    stands = {(victim, phase): 1 for victim in (0, 2) for phase in ("arrival", *planning, "writing", "written")}
    stands |= {(2, "stuck"): 1, (0, "commit"): 1, (0, "committed"): 2, (0, "tidying"): 2, (2, report): 2}

    def run(case):
        return launch(jobs.die_in_a_save, tmp_path / str(case), *case, store="tcp")

    for case, codes in side_by_side(run, stands).items():
        (victim, phase), folder = case, tmp_path / str(case)
        assert codes == [KILLED * (rank == victim and phase != "stuck") for rank in range(RANKS)], outputs(folder)
        if case not in ((0, "tidying"), (2, report)):  # There, the others may have been told of the commit.
            assert all(f"rank {victim}" in output(folder, rank) for rank in {*range(RANKS)} - {victim}), case
        assert_holds_the_pipeline(folder / "checkpoint", stands[case])
        sk.save({"w": torch.ones(1)}, folder / "checkpoint")
        assert len(os.listdir(folder / "checkpoint")) == 2, case


def test_when_a_rank_dies_the_others_obey_sigterm_wherever_they_wait(tmp_path):
    cases = [(victim, where) for victim in (0, 2) for where in ("waiting", "foreground", "agreement", "exception")]

    def run(case):
        return launch(jobs.lose_a_rank_and_get_sigterm, tmp_path / str(case), *case)

    for case, codes in side_by_side(run, [*cases, (2, "collective")]).items():
        victim, folder = case[0], tmp_path / str(case)
        assert codes == [KILLED if rank == victim else TERMINATED for rank in range(RANKS)], (case, outputs(folder))
        assert all(f"rank {victim} has died" in output(folder, rank) for rank in {*range(RANKS)} - {victim}), case
        assert sk.Run(folder / "run").latest.step == 1


def test_a_rank_that_is_slow_but_at_work_is_waited_for_even_after_sigterm(tmp_path):
    cases = {
        "rank 0 writes": (TERMINATED, 1, jobs.write_slowly_and_get_sigterm, 0),
        "rank 2 writes": (TERMINATED, 1, jobs.write_slowly_and_get_sigterm, 2),
        "rank 1 reads": (0, 1, jobs.read_slowly),
        "rank 0 prunes": (0, 8, jobs.prune_slowly),
    }
    ended = side_by_side(lambda name: launch(cases[name][2], tmp_path / name, *cases[name][3:]), cases)
    for name, (code, step, *_) in cases.items():
        assert (ended[name], "Error" in outputs(tmp_path / name)) == ([code] * RANKS, False), outputs(tmp_path / name)
        assert sk.Run(tmp_path / name / "run").latest.step == step


def test_ranks_must_see_one_folder_though_it_may_be_late_or_full(tmp_path):
    assert launch(jobs.see_folders, tmp_path) == [0] * RANKS, outputs(tmp_path)
    assert [str(path.relative_to(tmp_path)) for disk in ("disk", "other") for path in (tmp_path / disk).rglob("*")] == [
        "disk/run"
    ]
    assert os.listdir(tmp_path / "shared") == ["step_00000001"]


def test_ranks_agree_on_the_host_when_their_group_has_no_cpu_collectives(tmp_path):
    assert launch(jobs.agree_with_no_cpu_collectives, tmp_path, backend="cuda:gloo") == [0] * RANKS, outputs(tmp_path)
    assert [sk.Run(tmp_path / name).latest.step for name in ("all", "pair", "no-gloo")] == [4] * 3
