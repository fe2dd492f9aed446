"""What a run does when its folder is not as it left it."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import statekeep as sk
from statekeep.storage.local.path import LocalPath
from support import flip, python


def train(folder, steps, **options):
    state = {"w": np.zeros(3)}
    with sk.Run(folder, state, every=1, **options) as run:
        start = run.step
        for _ in run.steps(steps):
            state["w"] += 1
    assert state["w"][0] == run.step
    return start


def numbers(folder):
    return [step.step for step in sk.Run(folder).checkpoints]


def test_a_link_to_another_runs_step_is_resumed_from_and_never_pruned(tmp_path):
    train(tmp_path / "base", 2, keep=sk.Keep(last=1))
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/step_00000002").symlink_to(tmp_path / "base/step_00000002")
    assert train(tmp_path / "tuned", 6, keep=sk.Keep(last=1)) == 2
    assert sorted(os.listdir(tmp_path / "tuned")) == ["step_00000002", "step_00000006"]
    assert sk.load(tmp_path / "base")["w"][0] == 2


@pytest.mark.parametrize("number", [1, 50])
def test_another_runs_step_under_its_own_name_is_neither_resumed_nor_pruned(tmp_path, number, recwarn):
    train(tmp_path / "other", number, keep=sk.Keep(last=1))
    train(tmp_path / "run", 3, keep=sk.Keep(last=1))
    name = f"step_{number:08d}"
    shutil.copytree(tmp_path / "other" / name, tmp_path / "run" / name)
    assert train(tmp_path / "run", 5, keep=sk.Keep(last=1)) == 3
    assert set(os.listdir(tmp_path / "run")) == {name, "step_00000005"}
    assert ["step 50 of another run" in str(warning.message) for warning in recwarn] == [True] * (number == 50)


def test_a_run_that_was_moved_whole_goes_on_pruning(tmp_path):
    train(tmp_path / "run", 2)
    (tmp_path / "run").rename(tmp_path / "moved")
    train(tmp_path / "moved", 3)
    train(tmp_path / "moved", 4, keep=sk.Keep(last=1))
    assert numbers(tmp_path / "moved") == [4]


def test_a_copy_of_a_later_step_does_not_undo_going_back(tmp_path):
    train(tmp_path, 5)
    shutil.copytree(tmp_path / "step_00000005", tmp_path / "gold")
    train(tmp_path, 2, resume=2)
    assert train(tmp_path, 6, keep=sk.Keep(last=1)) == 2
    assert numbers(tmp_path) == [6]
    sk.verify(tmp_path / "gold")


def test_a_mistyped_metric_does_not_cost_the_best_steps(tmp_path):
    with sk.Run(tmp_path, keep=sk.Keep(metric="val_loss")) as run:
        for step, loss in enumerate([3, 1, 4, 5], 1):
            run.save(step, {"val_loss": loss})
    mistyped = sk.Run(tmp_path, keep=sk.Keep(last=1, best=1, metric="val/loss"))
    with pytest.warns(sk.CheckpointWarning, match="never reported"), mistyped:
        mistyped.save(5, {"val_loss": 6})
    assert numbers(tmp_path) == [2, 5]


@pytest.mark.parametrize(("name", "message"), [("", "which this save hides"), ("step_00000001", "is a step of a run")])
def test_a_save_onto_a_run_or_a_step_warns(tmp_path, name, message):
    train(tmp_path, 1)
    with pytest.warns(sk.CheckpointWarning, match=message):
        sk.save({}, f"{tmp_path / name}/")


def test_a_copy_stands_in_for_a_damaged_step(tmp_path):
    train(tmp_path, 3)
    shutil.copytree(tmp_path / "step_00000003", tmp_path / "backup")
    flip(next((tmp_path / "step_00000003").glob("*.safetensors")), -1)
    assert train(tmp_path, 4) == 3


def test_a_step_whose_number_goes_backwards_is_saved_with_a_warning(tmp_path):
    with sk.Run(tmp_path, {}, keep=sk.Keep(last=1)) as run:
        run.save(100)
        with pytest.warns(sk.CheckpointWarning, match="Step 5 is being saved after step 100"):
            run.save(5)
    assert numbers(tmp_path) == [5, 100]


def lose_the_manifest(folder):
    train(folder, 1)
    (folder / "step_00000001/manifest.json").unlink()


EARLIER_WORK = {
    "step_00000001": lose_the_manifest,
    "last.safetensors": lambda folder: sk.save({"w": np.ones(3)}, folder / "last.safetensors"),
    "saved": lambda folder: sk.save({"w": np.ones(3)}, f"{folder}/saved/"),
    "epoch3.pt": lambda folder: sk.save({"w": np.ones(3)}, folder / "epoch3.pt"),
}


@pytest.mark.parametrize("name", EARLIER_WORK)
def test_earlier_work_is_named_before_a_start_from_zero_and_is_left_alone(tmp_path, name):
    EARLIER_WORK[name](tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.warns(sk.CheckpointWarning, match=f"(?s)starts from 0.*{name}"):
        assert train(tmp_path, 3, keep=sk.Keep(last=1)) == 0
    assert {path: path.read_bytes() for path in before} == before


def test_logs_and_settings_are_no_earlier_work(tmp_path):
    (tmp_path / "logs").mkdir()
    for name in ("config.json", "train.log", "logs/events.out.tfevents.1"):
        (tmp_path / name).write_text("{}")
    assert train(tmp_path, 1) == 0


def test_a_tighter_keep_prunes_once_the_resume_has_loaded_and_not_before(tmp_path):
    train(tmp_path, 4)
    with pytest.raises(sk.MismatchError), sk.Run(tmp_path, {"other": np.ones(1)}, keep=sk.Keep(last=1)):
        pass
    assert numbers(tmp_path) == [1, 2, 3, 4]
    flip(next((tmp_path / "step_00000004").glob("*.safetensors")), -1)
    with sk.Run(tmp_path, {"w": np.zeros(3)}, keep=sk.Keep(last=1)):
        assert numbers(tmp_path) == [3]


FILL_THE_DISK = """
import errno, sys, numpy as np, statekeep as sk
def train(last):
    with sk.Run(sys.argv[1], {"w": np.zeros(1 << 18)}, every=1, keep=sk.Keep(last=last)) as run:
        list(run.steps(9))
    return [step.step for step in run.checkpoints]
try:
    train(5)
except OSError as error:
    print(errno.errorcode[error.errno], train(1))
"""


def test_a_tighter_keep_frees_a_full_disk(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"]).returncode:
        pytest.skip("This user may not mount a small disk")
    done = subprocess.run([*mount, sys.executable, "-c", FILL_THE_DISK, tmp_path], capture_output=True, text=True)
    assert done.stdout == "ENOSPC [9]\n", done.stderr


def test_an_unreadable_folder_blocks_the_run_only_if_it_may_be_a_step(tmp_path, monkeypatch):
    """Permissions do not bind root, so the listing itself is made to refuse."""
    train(tmp_path, 2)
    (tmp_path / "lost+found").mkdir()
    unreadable, listdir = {"lost+found"}, os.listdir

    def refusing(path):
        if os.path.basename(path) in unreadable:
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return listdir(path)

    monkeypatch.setattr(os, "listdir", refusing)
    with pytest.raises(PermissionError):
        LocalPath(str(tmp_path / "lost+found")).names()
    assert train(tmp_path, 3) == 2
    unreadable.add("step_00000003")
    with pytest.raises(PermissionError, match="step_00000003"):
        train(tmp_path, 4)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_folder_moved_away_in_mid_run_is_an_error(tmp_path, is_replaced):
    with pytest.raises(sk.CheckpointError, match="was moved"), sk.Run(tmp_path / "run", {}) as run:
        run.save(1)
        run.wait()
        (tmp_path / "run").rename(tmp_path / "moved")
        if is_replaced:
            (tmp_path / "run").mkdir()
        run.save(2)
    assert (numbers(tmp_path / "moved"), numbers(tmp_path / "run")) == ([1], [])


ENTER = "import sys, statekeep as sk; sk.Run(sys.argv[1]).__enter__()"


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere a lock belongs to the process")
def test_the_lock_survives_the_job_copying_its_own_folder(tmp_path):
    with sk.Run(tmp_path / "run", {}) as run:
        run.save(1)
        run.wait()
        shutil.copytree(tmp_path / "run", tmp_path / "backup")
        assert "another live job" in python(ENTER, tmp_path / "run", check=False).stderr
        python(ENTER, tmp_path / "backup")


ORPHAN = """
import os, signal, sys, statekeep as sk
with sk.Run(sys.argv[1]):
    if os.fork():
        os.kill(os.getpid(), signal.SIGKILL)
    print("forked", flush=True)
    sys.stdin.read()
    os._exit(0)
"""


def test_a_killed_jobs_child_does_not_keep_the_lock(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ORPHAN, tmp_path], stdin=-1, stdout=-1) as job:
        assert job.stdout.readline() == b"forked\n"
        job.wait()
        assert train(tmp_path, 1) == 0
