import contextlib

import numpy as np

import statekeep as sk
from statekeep.adapters import table as adapters
from statekeep.distributed.group import Group
from statekeep.run.history import History, Labels
from statekeep.run.record import Progress, RankRecord
from statekeep.run.step_checkpointer import StepCheckpointer
from statekeep.storage.locating import locate


def test_a_checkpointer_saves_prunes_and_resumes_with_no_loops(tmp_path):
    def job(steps):
        state = {"w": np.zeros(2)}
        history = History(locate(tmp_path), None, "checkpoint-{step}", sk.Keep(last=2))
        checkpointer = StepCheckpointer(history, state, Group(), sk.Run(tmp_path)._settings)
        with contextlib.ExitStack() as resources:
            resumed = checkpointer.open("latest", resources)
            for step in range(resumed.progress.step if resumed else 0, steps):
                state["w"] += 1
                checkpointer.save(Progress(step + 1), lambda: RankRecord(adapters.generator_states()), Labels())
        return state["w"][0]

    assert (job(3), job(5)) == (3, 5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-4", "checkpoint-5"]
