"""`Step`, `on_save` and `follow`."""

import datetime
import os
import random
import threading

import numpy as np
import pytest

import statekeep as sk


def test_a_step_has_its_facts_and_is_a_source(tmp_path):
    state, started = {"w": np.zeros(1000)}, datetime.datetime.now(datetime.timezone.utc)
    with sk.Run(tmp_path / "run", state, keep=sk.Keep(metric="loss")) as run:
        for epoch in run.epochs(3):
            state["w"] += 1
            run.report(loss=abs(epoch - 1))
    best = run.best
    assert (best.step, best.epoch, best.has_nan) == (2, 2, False)
    assert 8000 <= best.nbytes <= sum(path.stat().st_size for path in best.path.iterdir())
    assert started <= best.time <= run.latest.time
    sk.restore(state, best)
    sk.convert(best, tmp_path / "best.npz")
    assert state["w"][0] == sk.load(best)["w"][0] == sk.load(tmp_path / "best.npz")["w"][0] == 2
    assert list(sk.diff(best, run.latest).changed)[:1] == ["w"]
    assert (sk.verify(best).step, sk.verify(tmp_path / "run").step) == (2, 3)


@pytest.mark.parametrize("background", [True, False])
def test_on_save_gets_each_durable_step_in_the_training_thread(tmp_path, background):
    state, seen = {"w": np.zeros(1)}, []

    def on_save(step):
        seen.append((step.step, sk.load(step)["w"][0], threading.current_thread()))

    with sk.Run(tmp_path, state, every=2, keep=sk.Keep(last=1), on_save=on_save, background=background) as run:
        for _ in run.steps(7):
            state["w"] += 1
    assert seen == [(step, step, threading.main_thread()) for step in (2, 4, 6, 7)]


def test_what_on_save_draws_does_not_reach_training(tmp_path):
    def draws(folder, on_save):
        random.seed(0)
        with sk.Run(folder, every=1, on_save=on_save) as run:
            return [random.random() for _ in run.steps(5)]

    assert draws(tmp_path / "a", lambda _: random.random()) == draws(tmp_path / "b", None)


def test_an_error_in_on_save_is_raised_and_loses_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError), sk.Run(tmp_path, on_save=lambda _: 1 / 0) as run:
        run.save(1)
    with sk.Run(tmp_path) as run:
        assert run.step == 1


def test_follow_yields_old_and_new_steps_once_and_writes_nothing(tmp_path):
    assert list(sk.Run(tmp_path / "run").follow(timeout=0)) == []
    assert not os.listdir(tmp_path)
    seen = []
    with sk.Run(tmp_path / "run", background=False) as run:
        run.save(1)
        run.save(2)
        later = threading.Timer(0.3, run.save, [3])
        for step in sk.Run(tmp_path / "run").follow(timeout=60):
            seen.append(step.step)
            if step.step == 2:
                run.save(2, {"loss": 1})
                later.start()
            if step.step == 3:
                break
        later.join()
    assert seen == [1, 2, 3]
    assert len(list(run.follow(timeout=datetime.timedelta(seconds=0.1)))) == 3


def test_a_step_whose_name_a_later_one_has_taken_is_gone(tmp_path):
    seen = []
    with sk.Run(tmp_path, every=1, name="last", keep=sk.Keep(last=1), on_save=seen.append) as run:
        list(run.steps(3))
    assert seen[0].path == seen[2].path
    for read in (sk.load, sk.open, sk.verify, lambda step: sk.average([step], tmp_path / "mean")):
        with pytest.raises(FileNotFoundError, match="Step 1 is gone"):
            read(seen[0])
    assert sk.verify(seen[2]).step == 3
