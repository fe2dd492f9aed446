"""Steps that the first release stored go on with the batches that it would have given."""

import json
import shutil

import pytest

from support import ROOT, golden_runs, module
from support.relaunching import Ticks, crash, launch

GOLDEN = ROOT / "tests" / "formats" / "golden" / "v1"


@pytest.mark.parametrize("more", [0, 1], ids=["to the end", "stopped again"])
@pytest.mark.parametrize(
    ("name", "step"), [("two_loops", 9), ("two_loops", 12), ("shuffled_loader", 10), ("stateful_stream", 10)]
)
def test_a_released_step_goes_on_as_that_releases_unbroken_run_did(name, step, more, tmp_path):
    if name == "shuffled_loader":
        module("torch")
    program, ticks = getattr(golden_runs, name), Ticks()
    shutil.copytree(GOLDEN / f"step-{name.replace('_', '-')}-{step}", tmp_path / f"step_{step:08d}")
    unbroken = json.loads((GOLDEN / "steps-unbroken.json").read_text())[name]
    if more:
        crash(program, tmp_path, more)
    assert launch(program, tmp_path, ticks) == unbroken
    assert ticks.count == len(unbroken) - step - more


def test_a_stream_goes_on_from_a_released_step_at_an_epochs_end(tmp_path):
    shutil.copytree(GOLDEN / "step-stream-between-epochs-7", tmp_path / "step_00000007")
    unbroken, ticks = json.loads((GOLDEN / "steps-unbroken.json").read_text())["stateful_stream"], Ticks()
    assert launch(golden_runs.stream_between_epochs, tmp_path, ticks) == unbroken
    assert ticks.count == len(unbroken) - 7
