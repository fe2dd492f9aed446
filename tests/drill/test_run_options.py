"""What a drill makes of a run's `start_from`, `time_limit` and `keep`."""

import sys

import pytest

from statekeep.drill import driver
from statekeep.drill.report import DrillError

SCRIPT = """
from datetime import timedelta
import numpy as np
import statekeep as sk

np.random.seed(0)
state = {{"w": np.ones(3)}}
with sk.Run({arguments}, state=state, every=1, background=False) as run:
    for epoch in run.epochs({epochs}):
        for batch in run.batches(np.random.permutation(4)):
            state["w"] += np.sin(state["w"] * batch + np.random.rand(3))
            {in_each_step}
"""


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(arguments, epochs=99, in_each_step=""):
    return SCRIPT.format(arguments=arguments, epochs=epochs, in_each_step=in_each_step)


def drill(text, progress=lambda _label, _done: None):
    return driver.drill([sys.executable, "-c", text], 10, 1, progress)


def test_a_fork_is_drilled_from_its_first_step_and_its_source_is_left_alone(tmp_path):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    exec(script("'base'", epochs=3), {})
    before, shown = contents(), set()
    report = drill(script("'fork', start_from='base'"), lambda _label, done: shown.add(done))
    assert (report.finding, report.steps) == (None, 10)
    assert 12 < report.resumes[0].resumed_from < 22
    assert (min(shown), max(shown)) == (0, 10)
    with pytest.raises(DrillError, match="from step 12 of start_from, and its loops had no step left"):
        drill(script("'fork', start_from='base'", epochs=3))
    assert contents() == before


def test_a_time_limit_ends_no_launch_and_few_steps_are_stored_at_a_time():
    report = drill(
        script("'real', time_limit=timedelta(microseconds=1)", in_each_step="assert len(run.checkpoints) <= 3")
    )
    assert (report.finding, report.steps, len(report.resumes)) == (None, 10, 1)
