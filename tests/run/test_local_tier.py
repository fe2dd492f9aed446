"""`Run(local=...)` in one process. The oracle is the arithmetic of a run that was never stopped."""

import contextlib
import os
import shutil
import signal
import threading
import types

import numpy as np
import pytest

import statekeep as sk
from statekeep.native import copying
from statekeep.storage.local.path import LocalPath
from statekeep.storage.local.writer import LocalWriter
from support import flip

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def job(tmp_path):
    job = types.SimpleNamespace(folder=tmp_path / "run", local=tmp_path / "fast")

    @contextlib.contextmanager
    def enter(**options):
        job.state = {"model": {"w": np.zeros(300_000)}, "frozen": {"w": np.ones(300_000)}, "n": 0}
        with sk.Run(job.folder, job.state, **{"every": 1, "local": job.local, **options}) as run:
            yield run

    def steps(run, last):
        for step in run.steps(last):
            assert job.state["n"] == step and (job.state["model"]["w"] == step * (step - 1) // 2).all()
            job.state["n"] += 1
            job.state["model"]["w"] += step
            yield step + 1

    def train(last, **options):
        """Returns the step that it resumed from."""
        with enter(**options) as run:
            list(steps(run, last))
        return run.resumed.step if run.resumed else None

    job.enter, job.steps, job.train = enter, steps, train
    job.drained = lambda: [step.step for step in sk.Run(job.folder).checkpoints]
    job.local_steps = lambda: sorted(int(path.parent.name[5:13]) for path in job.local.rglob("manifest.json"))
    return job


@pytest.fixture
def link(monkeypatch):
    """The way to the run's folder, which the test opens and shuts."""
    link = types.SimpleNamespace(open=threading.Event(), reached=threading.Event(), sent=[])
    send = copying._send

    def when_open(reader, file, dest):
        link.reached.set()
        assert link.open.wait(60)
        link.sent.append(dest.name)
        return send(reader, file, dest)

    monkeypatch.setattr(copying, "_send", when_open)
    yield link
    link.open.set()


def in_a_child(work):
    """Returns its exit status, or minus the signal that ended it."""
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        except SystemExit as exit:
            os._exit(exit.code)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def killed_with_undrained_steps(job, link, drained, last, **options):
    def work():
        link.open.set()
        with job.enter(**options) as run:
            for step in job.steps(run, 99):
                if step == drained + 1:
                    run.wait()
                    link.open.clear()
                if step == last + 1:
                    run._entered().checkpointer.wait()
                    os.kill(os.getpid(), signal.SIGKILL)

    assert in_a_child(work) == -signal.SIGKILL
    assert (job.drained()[-1:], job.local_steps()[-1]) == ([drained] * bool(drained), last)
    link.open.set()


def test_training_goes_on_while_the_drain_is_stuck_which_then_skips_all_but_what_keep_wants(job, link):
    announced, keep = [], sk.Keep(last=9, best=1, metric="loss", every=5)
    with job.enter(keep=keep, on_save=announced.append) as run:
        for step in job.steps(run, 13):
            run.report(loss=abs(step - 7))
            assert step == 1 or link.reached.wait(60)
        run._entered().checkpointer.wait()
        assert (job.drained(), job.local_steps(), announced) == ([], [1, 5, 7, 10, 13], [])
        link.open.set()
    assert job.drained() == [step.step for step in announced] == [1, 5, 7, 10, 13]
    assert [step.path for step in announced] == [job.folder / f"step_{number:08d}" for number in job.drained()]
    assert (run.best.step, job.local_steps(), sk.load(run.best)["n"]) == (7, [13], 7)
    assert sk.verify(job.folder)


def test_the_last_step_without_nan_is_drained_and_pruning_goes_on(job, link):
    with pytest.warns(sk.CheckpointWarning, match="Step 4 is the newest"), job.enter(keep=sk.Keep(last=1)) as run:
        for step in job.steps(run, 8):
            job.state["frozen"]["w"][0] = np.nan if step > 4 else 1
        link.open.set()
    assert job.drained() == [4, 8]


def test_a_long_backlog_is_a_warning(job, link):
    with (
        pytest.warns(sk.CheckpointWarning, match="5 steps wait.*Raise Keep's every"),
        job.enter(keep=sk.Keep(every=1)) as run,
    ):
        list(job.steps(run, 7))
        link.open.set()
    assert job.drained() == [*range(1, 8)]


def test_a_resume_takes_an_undrained_step_at_once_and_drains_it_behind(job, link):
    killed_with_undrained_steps(job, link, drained=2, last=5)
    link.open.clear()
    with job.enter() as run:
        assert (run.resumed.step, job.state["n"], job.drained()[-1]) == (5, 5, 2)
        link.open.set()
    assert job.drained()[-1] == 5
    assert job.train(7) == 5
    assert job.local_steps() == [7]


def test_an_undrained_step_outlasts_launches_that_die_before_they_save(job, link):
    killed_with_undrained_steps(job, link, drained=0, last=3)
    link.open.clear()
    for _ in range(2):
        assert in_a_child(lambda: (launch := job.enter(), launch.__enter__(), os._exit(9))) == 9
    link.open.set()
    assert job.train(4) == 3


def test_a_drained_step_is_read_locally_unless_that_copy_is_damaged(job, monkeypatch):
    job.train(3)
    opened, open_file = [], LocalPath.open
    monkeypatch.setattr(LocalPath, "open", lambda self: opened.append(str(self)) or open_file(self))
    assert job.train(3) == 3
    assert {path.startswith(str(job.local)) for path in opened if path.endswith(".safetensors")} == {True}
    flip(next(job.local.rglob("model-*")), -1)
    assert job.train(4) == 3
    assert not list(job.folder.rglob("SET-ASIDE.txt"))


@pytest.mark.parametrize("loss", ["the folder", "a file", "a bit", "the manifest's bit"])
def test_a_local_loss_costs_only_the_undrained_steps(loss, job, link, caplog):
    killed_with_undrained_steps(job, link, drained=2, last=3)
    (step,) = job.local.glob("*/step_00000003-*")
    {
        "the folder": lambda: shutil.rmtree(job.local),
        "a file": lambda: next(step.glob("model-*")).unlink(),
        "a bit": lambda: flip(next(step.glob("model-*")), -1),
        "the manifest's bit": lambda: flip(step / "manifest.json", 200),
    }[loss]()
    assert job.train(5) == 2
    assert job.local_steps() == [5]
    assert not step.exists()
    assert loss == "the folder" or step.name in caplog.text


def test_a_damaged_step_that_has_half_filled_the_state_is_no_fresh_start(job, link):
    killed_with_undrained_steps(job, link, drained=0, last=1)
    flip(next(job.local.rglob("model-*")), -1)
    with pytest.raises(sk.CorruptCheckpointError, match="none that was asked for loads"):
        job.train(2)


@pytest.mark.parametrize("is_last", [False, True])
def test_a_folder_that_is_lost_under_a_live_run_is_an_error_only_for_the_last_step(is_last, job, link, caplog):
    lost = pytest.raises(sk.CheckpointError, match="Step 1 was lost before it had been drained")
    with lost if is_last else contextlib.nullcontext(), job.enter(every=None) as run:
        run.save(1)
        assert link.reached.wait(60)
        shutil.rmtree(job.local)
        link.open.set()
        if not is_last:
            run.save(2)
    assert job.drained() == ([] if is_last else [2])
    assert "Step 1 was lost" in caplog.text


def test_a_drain_that_fails_stops_the_run_and_the_next_launch_makes_it_up(job, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(copying, "_send", full)
        job.train(10**6)
    last = job.local_steps()[-1]
    assert job.train(last) == last
    assert job.drained() == [last]


@pytest.mark.parametrize("how", ["wiped", "emptied", "elsewhere", "copied"])
def test_another_runs_local_steps_are_neither_resumed_nor_removed(how, job, link):
    killed_with_undrained_steps(job, link, drained=2, last=4)
    before, first = set(job.local.rglob("*.safetensors")), job.folder
    if how == "wiped":
        shutil.rmtree(first)
    elif how == "emptied":
        os.system(f"rm -r {first}/*")
    else:
        job.folder = first.with_name("other")
    if how == "copied":
        shutil.copytree(first, job.folder)
    assert job.train(3) == (2 if how == "copied" else None)
    assert before < set(job.local.rglob("*.safetensors"))


@pytest.mark.parametrize("how", ["went back", "no local", "other machine"])
def test_a_future_that_the_run_has_given_up_does_not_come_back(how, job, link):
    killed_with_undrained_steps(job, link, drained=2, last=9)
    options = {"went back": {"resume": 2}, "no local": {"local": None}, "other machine": {"local": f"{job.local}2"}}
    assert job.train(3, **options[how]) == 2
    assert job.train(4) == 3
    if how == "went back":
        assert sk.load(job.folder / "step_00000009")["n"] == 9  # It is set aside, as a drained one would be.


def test_undrained_steps_count_for_refusing_to_start_afresh(job, link):
    killed_with_undrained_steps(job, link, drained=0, last=2)
    with pytest.raises(sk.CheckpointError, match="steps in its local tier.*remove its local-tier.json"):
        job.train(3, resume=False)
    (job.folder / "local-tier.json").unlink()
    assert job.train(3, resume=False) is None


def test_a_signal_waits_for_the_drain(job, link):
    def work():
        with job.enter(every=None) as run:
            for step in job.steps(run, 9):
                if step == 3:
                    threading.Timer(0.3, link.open.set).start()
                    signal.raise_signal(signal.SIGTERM)

    assert in_a_child(work) == 128 + signal.SIGTERM
    assert job.drained() == [3]


def test_a_kill_at_any_write_or_removal_loses_no_step_that_was_committed_locally(job, monkeypatch, tmp_path):
    """The run is killed before and after each change to either tier, one at a time."""
    resumed_undrained = False
    for number in range(1000):
        job.folder, job.local = tmp_path / f"run{number}", tmp_path / f"fast{number}"

        def work(left=number):
            def counted(real):
                def call(*args):
                    nonlocal left
                    if (left := left - 1) < 0:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return real(*args)

                return call

            with job.enter(keep=sk.Keep(last=1)) as run:
                for step in job.steps(run, 2):
                    run.wait()
                    if step == 2:
                        monkeypatch.setattr(LocalWriter, "commit", counted(LocalWriter.commit))
                        for name in ("replace", "unlink", "rmdir"):
                            monkeypatch.setattr(os, name, counted(getattr(os, name)))

        status = in_a_child(work)
        newest = max(job.local_steps() + job.drained())
        resumed_undrained |= newest not in job.drained()
        assert all(sk.verify(step) for step in sk.Run(job.folder).checkpoints)
        assert job.train(3, keep=sk.Keep(last=1)) == newest
        assert {path.parent.name for path in job.folder.glob("*/*")} == {"step_00000003"}
        assert len(list(job.local.glob("*/*"))) == 1
        shutil.rmtree(job.folder), shutil.rmtree(job.local)
        if status == 0:
            break
    assert resumed_undrained
    assert number > 20


@pytest.mark.parametrize("is_drained_first", [False, True])
def test_metrics_and_the_mark_of_an_ending_reach_a_step_in_either_tier(is_drained_first, job, link):
    announced = []
    with job.enter(every=None, on_save=announced.append, name="epoch{epoch}") as run:
        list(job.steps(run, 2))
        if is_drained_first:
            link.open.set()
            run.wait()
        threading.Timer(0.2, link.open.set).start()
        run.report(loss=0.5)
        run.finish()
    assert [(step.path.name, step.metrics) for step in run.checkpoints] == [("epoch0", {"loss": 0.5})]
    assert (len(announced), len(link.sent)) == (1, len(set(link.sent)))
    shutil.rmtree(job.local)
    job.train(5)
    assert job.state["n"] == 2


@pytest.mark.parametrize("background", [False, True])
def test_unchanged_arrays_are_linked_in_both_tiers(background, job, link):
    link.open.set()
    with job.enter(link_unchanged=True, background=background) as run:
        for _ in job.steps(run, 5):
            run.wait()
    assert sum(not name.startswith(("model", "state")) for name in link.sent) == 1
    assert next((job.folder / "step_00000005").glob("unchanged*")).stat().st_nlink == 5
    assert sk.verify(job.folder)


def test_local_is_a_path():
    with pytest.raises(ValueError, match="each machine's own disk"):
        sk.Run("run", local="s3://bucket/fast")


@pytest.mark.parametrize(("resume", "expected"), [("best", 6), (6, 6), (3, 3), ("latest", 10)])
def test_a_launch_with_another_keep_drains_what_the_last_one_wanted(resume, expected, job, link):
    def work():
        link.open.set()
        with job.enter(keep=sk.Keep(last=1, best=1, metric="loss", every=4)) as run:
            for step in job.steps(run, 99):
                if step == 3:
                    run.wait()
                    link.open.clear()
                    link.reached.clear()
                assert step < 4 or link.reached.wait(60)
                run.report(loss=abs(step - 6))
                if step == 11:
                    run._entered().checkpointer.wait()
                    os._exit(9)

    assert in_a_child(work) == 9
    if resume == "latest":  # The promise outlasts a launch that never heard of it.
        assert in_a_child(lambda: (launch := job.enter(), launch.__enter__(), os._exit(9))) == 9
    link.open.set()
    assert job.train(12, resume=resume) == expected
    assert resume != "latest" or {4, 6, 8} < set(job.drained())


def test_no_step_is_pruned_before_on_save_has_had_it(job, link):
    loaded = []
    with job.enter(every=None, keep=sk.Keep(last=1), on_save=lambda step: loaded.append(sk.load(step)["n"])) as run:
        for job.state["n"] in (1, 2):
            run.save(job.state["n"])
            assert link.reached.wait(60)
        link.open.set()
    assert (loaded, job.drained()) == ([1, 2], [2])


def test_a_local_copy_mends_a_step_that_lacks_a_file_and_vouches_for_no_other(job):
    job.train(2, every=None), job.train(3)
    (model,) = (job.folder / "step_00000003").glob("model-*")
    model.unlink()
    assert job.train(3) == 3
    assert sk.verify(model.parent)
    flip(model, -1)
    assert job.train(3, keep=sk.Keep(last=1)) == 3
    assert job.drained() == [2, 3]


def test_a_step_that_the_user_has_set_aside_stays_so(job):
    job.train(2, every=None), job.train(3)
    (job.folder / "step_00000003" / "SET-ASIDE.txt").write_text("It went wrong here.")
    assert job.train(2) == 2
