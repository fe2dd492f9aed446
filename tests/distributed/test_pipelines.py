"""Real pipelines resume exactly, and move to other stages by the names of their parameters."""

import pytest

from support import SUPPORT, forking, module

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
