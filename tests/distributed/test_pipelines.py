"""Real pipelines resume exactly, and move to other stages by the names of their parameters."""

import pytest

from support import ROOT, SUPPORT, forking, module

module("torch")


@pytest.mark.parametrize(
    "program",
    [
        "resumes_exactly",
        "moves_by_restore",
        "moves_in_a_run",
        "switches_follow_their_names",
        "gradients_stay_with_their_parameters",
        "entries_of_one_stage_follow_it",
        "a_stage_may_gain_a_group",
        "a_list_that_cannot_follow_is_named",
        "misfits_are_raised_on_all_ranks",
    ],
)
def test_a_pipeline(tmp_path, program):
    done = forking.torchrun(4, SUPPORT / "pipeline_jobs.py", tmp_path, program)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_example_resumes_with_another_number_of_stages(tmp_path):
    for stages, epochs in (2, 1), (3, 2):
        done = forking.torchrun(stages, ROOT / "examples" / "pipeline.py", tmp_path, epochs)
        assert f"Step {8 * epochs} has 8 tensors, from {stages} stages" in done.stdout, done.stderr
    assert "no longer bit-identical" in done.stderr
