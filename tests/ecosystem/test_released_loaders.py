"""Steps that the first release stored with Accelerate's and Grain's loaders go on exactly, or warn."""

import json
import shutil

import pytest

import statekeep as sk
from support import ROOT
from support.golden_loaders import PROGRAMS
from support.relaunching import Ticks, crash, launch

GOLDEN = ROOT / "tests" / "ecosystem" / "golden"
IN_MID_EPOCH = [(name, 6) for name in ("accelerate-stream", "accelerate-plain", "grain-dataset", "grain-stream")]
AT_A_LAST_BATCH = [("accelerate-stream", 4), ("accelerate-dispatched", 8), ("accelerate-counting", 4)]

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


def released(name, step, folder):
    shutil.copytree(GOLDEN / f"step-{name}-{step}", folder / f"step_{step:08d}")
    return PROGRAMS[name]


@pytest.mark.parametrize("more", [0, 1], ids=["to the end", "stopped again"])
@pytest.mark.parametrize(("name", "step"), IN_MID_EPOCH + AT_A_LAST_BATCH)
def test_a_released_step_goes_on_exactly(name, step, more, tmp_path):
    program, ticks = released(name, step, tmp_path), Ticks()
    if more:
        crash(program, tmp_path, more)
    assert launch(program, tmp_path, ticks) == json.loads((GOLDEN / "unbroken.json").read_text())[name]
    assert ticks.count == 12 - step - more


def test_a_released_step_that_lacks_its_shuffle_warns(tmp_path):
    with pytest.warns(sk.CheckpointWarning, match="without its order"):
        seen = launch(released("accelerate-shuffled", 6, tmp_path), tmp_path)
    assert [epoch for epoch, *_ in seen] == [0] * 4 + [1] * 4 + [2] * 4
