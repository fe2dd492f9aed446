import datetime
import errno
import logging
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import statekeep as sk
from statekeep.storage.local import system
from support import flip, python


def train(folder, steps, losses=None, **options):
    state = {"w": np.zeros(3)}
    with sk.Run(folder, state, **{"every": 1, **options}) as run:
        start = run.step
        for step in run.steps(steps):
            state["w"] += 1
            if losses:
                run.report(loss=losses[step])
    assert state["w"][0] == run.step
    return start


def steps_in(folder):
    return [step.step for step in sk.Run(folder).checkpoints]


def data_file(folder, step):
    return next((folder / f"step_{step:08d}").glob("*.safetensors"))


def test_constructing_touches_nothing(tmp_path):
    run = sk.Run(tmp_path / "new", {})
    assert (run.step, run.checkpoints, run.latest, run.best) == (0, [], None, None)
    assert not list(tmp_path.iterdir())


def test_a_step_is_a_few_files_and_can_be_copied_away(tmp_path):
    flat = {f"t{index}": np.zeros(10_000) for index in range(400)}
    with sk.Run(tmp_path / "run", {"model": {"w": np.ones(500_000)}, **flat}) as run:
        run.save(5)
    assert sorted(p.name.split("-")[0] for p in run.latest.path.iterdir()) == ["manifest.json", "model", "state"]
    shutil.move(run.latest.path, tmp_path / "away")
    assert list(sk.load(tmp_path / "away")) == ["model", *flat]
    assert sk.open(tmp_path / "away").values["__run__/step"] == 5


def test_names_follow_the_template_and_steps_are_found_by_manifest(tmp_path):
    with sk.Run(tmp_path, {}, every=2, name="snapshot.ep.{epoch}") as run:
        for _ in run.epochs(2):
            list(run.batches(range(4)))
            run.report()
    names = {step.step: step.path.name for step in run.checkpoints}
    assert names == {2: "snapshot.ep.0", 4: "snapshot.ep.1", 6: "snapshot.ep.1-6", 8: "snapshot.ep.2"}
    assert len(list(tmp_path.iterdir())) == 4
    (tmp_path / "snapshot.ep.2").rename(tmp_path / "a")
    assert run.latest.path.name == "a"


def test_keep_holds_across_restarts_and_spares_other_files(tmp_path):
    losses, keep = [5, 1, float("nan"), 4, 3, 6, 7, 8, 9], sk.Keep(last=2, best=1, metric="loss", every=4)
    train(tmp_path, 5, losses, keep=keep)
    assert steps_in(tmp_path) == [2, 4, 5]
    (tmp_path / "step_00000005" / "sample.png").touch()
    train(tmp_path, 9, losses, keep=keep)
    assert steps_in(tmp_path) == [2, 4, 8, 9]
    assert [p.name for p in (tmp_path / "step_00000005").iterdir()] == ["sample.png"]
    assert (sk.Run(tmp_path).best.step, sk.Run(tmp_path).best.metrics) == (2, {"loss": 1})
    assert sk.Run(tmp_path, keep=sk.Keep(metric="loss", mode="max")).best.step == 9
    assert sk.load(tmp_path)["w"][0] == 9


def test_a_metric_that_is_never_reported_is_flagged(tmp_path):
    with pytest.warns(sk.CheckpointWarning, match=r'"val_loss", which was never reported \(reported: loss\)'):
        train(tmp_path, 2, [1, 2], keep=sk.Keep(best=1, metric="val_loss"))


@pytest.mark.parametrize("victim", ["data", "manifest", "missing"])
def test_a_damaged_step_is_reported_passed_over_and_marked(victim, tmp_path, caplog):
    train(tmp_path, 3)
    file = tmp_path / "step_00000003" / "manifest.json" if victim == "manifest" else data_file(tmp_path, 3)
    file.unlink() if victim == "missing" else flip(file, -1)
    assert train(tmp_path, 4) == 2
    assert "step_00000003" in caplog.text
    assert {"SET-ASIDE.txt", "manifest.json"} <= {p.name for p in (tmp_path / "step_00000003").iterdir()}
    assert [step.path.name[-4:] for step in sk.Run(tmp_path).checkpoints] == ["0001", "0002", "03-3", "0004"]


def test_if_no_step_loads_every_launch_raises(tmp_path):
    train(tmp_path, 2)
    flip(data_file(tmp_path, 1), -1)
    flip(tmp_path / "step_00000002" / "manifest.json", 70)
    for _ in range(2):
        with pytest.raises(sk.CorruptCheckpointError, match="none that was asked for loads"):
            train(tmp_path, 3)
    assert not list(tmp_path.rglob("SET-ASIDE.txt"))


def test_an_io_error_or_a_misfit_is_raised_and_sets_nothing_aside(tmp_path, monkeypatch):
    train(tmp_path, 2)
    with pytest.raises(sk.MismatchError), sk.Run(tmp_path, {"w": np.zeros(4)}):
        pass
    real = system.read_at

    def failing(fd, out, offset):
        if "00002/state" in os.readlink(f"/proc/self/fd/{fd}"):
            raise OSError(errno.EIO, "Input/output error")
        return real(fd, out, offset)

    monkeypatch.setattr(system, "read_at", failing)
    with pytest.raises(OSError, match="Input/output"):
        train(tmp_path, 3)
    assert steps_in(tmp_path) == [1, 2]


def test_an_unfinished_step_is_ignored_and_cleared(tmp_path):
    train(tmp_path, 1)
    code = """
import os, sys, numpy, statekeep as sk
os.replace = lambda *_: os.kill(os.getpid(), 9)
with sk.Run(sys.argv[1], {"w": numpy.zeros(3)}) as run:
    run.save(7)
"""
    assert python(code, tmp_path, check=False).returncode == -9
    assert list((tmp_path / "step_00000007").iterdir())
    assert train(tmp_path, 1) == 1
    assert [p.name for p in tmp_path.iterdir()] == ["step_00000001"]


def test_going_back_sets_later_steps_aside(tmp_path):
    train(tmp_path, 6, [3, 1, 2, 4, 5, 6], keep=sk.Keep(metric="loss"))
    with pytest.raises(sk.CheckpointError, match="resume is False"):
        train(tmp_path, 9, resume=False)
    with pytest.raises(sk.CheckpointError, match="no step 9"):
        train(tmp_path, 9, resume=9)
    assert train(tmp_path, 4, resume=4) == 4
    assert train(tmp_path, 3, resume="best", keep=sk.Keep(last=1)) == 2
    assert steps_in(tmp_path) == [3]
    assert sk.load(tmp_path / "step_00000006")["w"][0] == 6


def test_a_live_job_blocks_a_second_and_a_dead_ones_children_do_not(tmp_path):
    code = """
import os, sys, numpy, statekeep as sk
with sk.Run(sys.argv[1], {"w": numpy.zeros(3)}):
    if os.fork():
        print("in", flush=True)
    sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        with pytest.raises(sk.CheckpointError, match="another live job"):
            train(tmp_path, 1)
        job.kill()
        job.wait()
        with sk.Run(tmp_path, {}), pytest.raises(sk.CheckpointError, match="another live job"):
            train(tmp_path, 1)


def test_an_exception_never_saves_a_half_done_step_and_handlers_come_back(tmp_path):
    state, before = {"n": 0}, signal.getsignal(signal.SIGTERM)
    with (
        pytest.raises(ZeroDivisionError),
        pytest.warns(sk.CheckpointWarning, match="half done"),
        sk.Run(tmp_path, state, every=1) as run,
    ):
        assert signal.getsignal(signal.SIGTERM) is not before
        try:
            for step in run.steps(5):
                state["n"] += 1
                run.report(loss=1 / (2 - step))
        finally:
            run.save()
    assert (steps_in(tmp_path), sk.load(tmp_path)) == ([1, 2], {"n": 2})
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_report_before_an_early_stop_is_kept(tmp_path):
    with sk.Run(tmp_path, {}) as run:
        for epoch in run.epochs(9):
            list(run.batches("abc"))
            run.report(loss=epoch)
            if epoch == 1:
                break
    assert [(step.step, step.metrics) for step in run.checkpoints] == [(3, {"loss": 0}), (6, {"loss": 1})]
    with sk.Run(tmp_path, {}) as run:
        assert list(run.epochs(4)) == [2, 3]


def test_saving_a_step_again_replaces_it(tmp_path):
    state = {"n": 1}
    with sk.Run(tmp_path, state) as run:
        run.save(3, {"a": 1})
        state["n"] = 2
        run.save(3, {"b": np.float32(2)})
    assert [(step.step, step.metrics) for step in run.checkpoints] == [(3, {"a": 1, "b": 2})]
    assert (sk.load(tmp_path), len(list(run.latest.path.iterdir()))) == ({"n": 2}, 2)


def test_a_failed_write_is_raised_and_prunes_nothing(tmp_path, monkeypatch):
    train(tmp_path, 1)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(system, "write_at", full)
    for last in (2, 50):
        with pytest.raises(OSError, match="No space"):
            train(tmp_path, last, keep=sk.Keep(last=1))
    assert [p.name for p in tmp_path.iterdir()] == ["step_00000001"]


def test_timed_saves(tmp_path):
    with sk.Run(tmp_path, {}, every=datetime.timedelta(seconds=1)) as run:
        for step in run.steps(6):
            time.sleep(1.05 if step == 2 else 0)
    assert steps_in(tmp_path) == [3, 6]


def test_phases_of_different_loops_resume_in_the_right_one(tmp_path):
    def program(folder, crash_at=None):
        state = {"seen": []}
        with sk.Run(tmp_path / folder, state, every=1, background=False) as run:

            def use(items):
                for item in items:
                    if run.step == crash_at:
                        raise KeyboardInterrupt
                    state["seen"].append(item)
                state["seen"].append("end")

            use(run.batches("ab"))
            use(run.steps(4))
            for _ in run.epochs(2):
                use(run.batches("cd"))
                use(run.batches(iter("ef")))
            use(run.batches(letters := "ghi", until=14))
            use(run.batches(letters, until=18))
        return state["seen"]

    whole = program("whole")
    for step in range(18):
        with pytest.raises(KeyboardInterrupt):
            program(f"broken{step}", step)
        assert program(f"broken{step}") == whole


def test_each_event_logs_a_line_and_a_resume_shows_with_no_set_up(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "statekeep"):
        train(tmp_path, 2, keep=sk.Keep(last=1))
    assert [message.split()[1:4] for message in caplog.messages] == [
        ["saved", "step", "1"],
        ["saved", "step", "2"],
        ["pruned", "step", "1"],
    ]
    assert all(word in caplog.messages[0] for word in ("MB", "stall", "time"))
    code = """
import sys, numpy, statekeep as sk
with sk.Run(sys.argv[1], {"w": numpy.zeros(3)}) as run:
    print(list(run.batches([7, 8], until=4)), "torch" in sys.modules)
"""
    done = python(code, tmp_path)
    assert (done.stdout, done.stderr) == (
        "[7, 8] False\n",
        f"statekeep: resumed from step 2 in {tmp_path}/step_00000002\n",
    )


@pytest.mark.parametrize("compression", [False, True])
def test_unchanged_arrays_are_linked_by_content_across_restarts(compression, tmp_path):
    def train_head(steps):
        frozen = np.random.default_rng(0).random(200_000)
        state = {"model": {"frozen": frozen, "head": np.zeros(4000)}}
        with sk.Run(tmp_path, state, every=1, link_unchanged=True, compression=compression) as run:
            for step in run.steps(steps):
                state["model"]["head"] += 1
                frozen[-1] += step == 10
                run.report() if step % 2 else None
        return frozen

    train_head(5)
    frozen = train_head(10)
    sizes = {p.stat().st_ino: p.stat().st_size for p in tmp_path.rglob("*.safetensors")}
    assert sum(sizes.values()) < 2.4 * frozen.nbytes
    changed = train_head(12)
    for step in range(1, 10):
        shutil.rmtree(tmp_path / f"step_{step:08d}")
    assert np.array_equal(sk.load(tmp_path / "step_00000010")["model"]["frozen"], frozen)
    assert np.array_equal(sk.load(tmp_path)["model"]["frozen"], changed)
    assert changed[-1] != frozen[-1]


def test_without_hard_links_unchanged_arrays_are_written(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    with sk.Run(tmp_path, {"w": np.ones(10_000)}, every=1, link_unchanged=True, keep=sk.Keep(last=1)) as run:
        list(run.steps(4))
    assert sk.load(tmp_path)["w"].all()
