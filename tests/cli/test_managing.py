"""The commands for a run's folder."""

import shutil

import numpy as np
import pytest

import statekeep as sk
from statekeep.native import folder as folders
from statekeep.native.manifest import FolderManifest, StepRecord
from statekeep.storage.locating import locate
from support import flip
from support.command import run


@pytest.fixture
def folder(tmp_path):
    """Six steps, of which the second is the best."""
    state = {"model": {"w": np.zeros(400), "frozen": np.ones(3)}, "moment": np.zeros(2)}
    with sk.Run(tmp_path / "run", state, keep=sk.Keep(metric="loss")) as job:
        for epoch in job.epochs(6):
            state["model"]["w"] += 1
            job.report(loss=abs(epoch - 1))
    return tmp_path / "run"


def numbers(folder):
    return [step.step for step in sk.Run(folder).checkpoints]


def damage(folder, step):
    flip(next((folder / f"step_{step:08d}").glob("*.safetensors")), -1)


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_verify_checks_and_names_every_step_that_is_not_set_aside(folder):
    shown = run("verify", folder)
    assert all(f"step {number}" in shown for number in range(1, 7))
    damage(folder, 2)
    assert sk.verify(folder).step == 6
    rows = run("verify", folder, "--json", status=1)["steps"]
    assert [(row["step"], row["ok"]) for row in rows] == [(number, number != 2) for number in range(1, 7)]
    assert "step_00000002" in run("verify", folder, "--step", "best", status=1)
    assert run("verify", folder, "--step", "latest", "--json")["step"] == 6
    (folder / "step_00000002/SET-ASIDE.txt").touch()
    assert "set aside" in run("verify", folder)


@pytest.mark.parametrize("harm", [lambda manifest: manifest.unlink(), lambda manifest: flip(manifest, -9)])
def test_verify_and_copy_report_a_step_whose_manifest_is_lost(folder, tmp_path, harm):
    harm(folder / "step_00000003/manifest.json")
    assert "step_00000003" in run("verify", folder, status=1)
    assert "step_00000003" in run("copy", folder, tmp_path / "copy", status=1)
    assert numbers(tmp_path / "copy") == [1, 2, 4, 5, 6]


def test_inspect_shows_time_size_epoch_and_nan(tmp_path):
    state = {"w": np.zeros(250_000)}
    with pytest.warns(sk.CheckpointWarning), sk.Run(tmp_path, state, every=1) as job:
        for epoch in job.epochs(2):
            state["w"][0] = [0, np.nan][epoch]
    lines = run("inspect", tmp_path).splitlines()[2:4]
    for line, step in zip(lines, job.checkpoints, strict=True):
        number, epoch, date, time, size, unit = line.split()[:6]
        assert (int(number), int(epoch), f"{date} {time}") == (step.step, step.epoch, f"{step.time.astimezone():%F %T}")
        assert (round(float(size), 1), unit) == (2, "MB")  # The run's generators add a few kilobytes.
    assert ["NaN" in line for line in lines] == [False, True]


@pytest.mark.parametrize(("choice", "number"), [("best", 2), ("latest", 6), ("4", 4)])
def test_step_chooses_for_every_command(folder, tmp_path, choice, number):
    assert run("inspect", folder, "--step", choice, "--stats", "--json")["arrays"]["model/w"]["max"] == number
    assert run("verify", folder, "--step", choice, "--json")["step"] == number
    shown = run("convert", folder, tmp_path / "model.npz", "--step", choice, "--root", "model")
    assert f"npz, 2 arrays, 3.22 kB, 0 plain values, from step {number}" in " ".join(shown.split())
    assert sk.load(tmp_path / "model.npz")["w"][0] == number
    run("copy", folder, tmp_path / "copy", "--step", choice)
    assert numbers(tmp_path / "copy") == [number]


def test_a_step_that_cannot_be_chosen(folder):
    assert "1, 2, 3, 4, 5, 6" in " ".join(run("verify", folder, "--step", "9", status=2).split())
    assert "best" in run("verify", folder, "--step", "worst", status=2)


def test_diff_selects_and_renames(folder, path):
    sk.save({"net.w": np.full(400, 6.0), "net.frozen": np.zeros(3)}, path)
    options = ["--root", "model", "--rename", r"^net\.="]
    assert list(run("diff", folder, path, *options, "--json", status=1)["changed"]) == ["frozen"]
    assert run("diff", folder, path, *options, "--exclude", "*frozen", "--json")["same"]
    assert run("diff", folder / "step_00000001", folder, "--include", "moment", "--json")["same"]


def test_prune(folder):
    shutil.copytree(folder / "step_00000001", folder / "mine")
    before = files(folder)
    rules = ["--last", "1", "--best", "1", "--every", "4"]
    assert run("prune", folder, *rules, "--dry-run", "--json")["removed"] == [1, 3, 5]
    assert "--last" in run("prune", folder, status=2)
    assert "loss" in run("prune", folder, "--best", "1", "--metric", "accuracy", status=2)
    assert files(folder) == before
    assert run("prune", folder, *rules, "--json")["removed"] == [1, 3, 5]
    assert sorted(path.name for path in folder.iterdir()) == ["mine", *(f"step_0000000{n}" for n in (2, 4, 6))]


def test_prune_is_refused_while_a_job_is_live_or_the_latest_step_is_damaged(folder):
    with sk.Run(folder, sk.load(folder)):
        assert "live job" in " ".join(run("prune", folder, "--last", "1", status=2).split())
    damage(folder, 6)
    run("prune", folder, "--last", "1", status=1)
    assert numbers(folder) == [1, 2, 3, 4, 5, 6]


def outcomes(*args, **options):
    return [row["outcome"] for row in run("copy", *args, "--json", **options)["steps"]]


def test_copy_is_exact_and_skips_what_is_there(folder, tmp_path):
    copy = tmp_path / "copy"
    assert outcomes(folder, copy, "--step", "2") == ["copied"]
    assert outcomes(folder, copy) == ["copied", "skipped", *["copied"] * 4]
    next((copy / "step_00000003").glob("*.safetensors")).write_bytes(b"cut short")
    assert outcomes(folder, copy) == [*["skipped"] * 2, "copied", *["skipped"] * 3]
    assert files(copy) == files(folder)


def test_copy_links_only_the_files_that_were_linked(tmp_path):
    def link_counts(folder):
        return {path.relative_to(folder): path.stat().st_nlink for path in folder.glob("*/*")}

    with sk.Run(tmp_path / "run", {"frozen": np.ones(1 << 20)}, every=1, link_unchanged=True) as job:
        list(job.steps(4))
    run("copy", tmp_path / "run", tmp_path / "copy")
    assert link_counts(tmp_path / "copy") == link_counts(tmp_path / "run")
    assert max(link_counts(tmp_path / "copy").values()) > 1


def test_copy_commits_no_damaged_step(folder, tmp_path):
    damage(folder, 4)
    assert outcomes(folder, tmp_path / "copy", status=1) == [*["copied"] * 3, "damaged", *["copied"] * 2]
    assert not (tmp_path / "copy/step_00000004").exists()


def test_copy_replaces_no_other_checkpoint(folder, tmp_path):
    with sk.Run(tmp_path / "other", {}) as other:
        other.save(9)
    before = files(tmp_path / "other")
    assert "another run" in " ".join(run("copy", folder, tmp_path / "other", status=2).split())
    run("copy", folder / "step_00000001", tmp_path / "other/step_00000009", status=2)
    assert files(tmp_path / "other") == before


def test_copy_of_one_step_and_of_one_file(folder, tmp_path, path):
    run("copy", folder / "step_00000003", tmp_path / "three")
    assert files(tmp_path / "three") == files(folder / "step_00000003")
    sk.save({"w": np.arange(3_000_000.0)}, path, compression=True)
    run("copy", path, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == path.read_bytes()


def test_average(folder, path):
    steps = [folder / f"step_0000000{n}" for n in (2, 6)]
    assert "2 arrays" in run("average", *steps, path, "--weights", "3,1", "--root", "model")
    assert sk.load(path)["w"][0] == 3
    assert "--overwrite" in run("average", *steps, path, status=2)


@pytest.mark.parametrize("new_steps", [0, 2])
def test_a_copy_follows_its_run_back(folder, tmp_path, new_steps):
    run("copy", folder, tmp_path / "copy")
    with sk.Run(folder, sk.load(folder), resume=2, every=1) as job:
        list(job.steps(2 + new_steps))
    if new_steps:
        shutil.rmtree(folder / "step_00000006")
    assert "set aside" in outcomes(folder, tmp_path / "copy")
    assert numbers(tmp_path / "copy") == numbers(folder) == list(range(1, 3 + new_steps))
    assert not sk.diff(folder, tmp_path / "copy")
    sk.verify(tmp_path / "copy/step_00000006")


def test_prune_finds_the_newest_step_without_nan_among_steps_that_were_never_searched(tmp_path):
    state = {"w": np.zeros(1), "unset": np.full(1, np.nan)}
    with sk.Run(tmp_path, state, every=1, on_nan="ignore") as job:
        for step in job.steps(5):
            state["w"] += np.nan if step == 2 else 1
    assert run("prune", tmp_path, "--last", "1", "--json")["kept"] == [2, 5]


def test_steps_of_the_first_release_are_pruned_by_their_template(tmp_path):
    with sk.Run(tmp_path, every=1, name="ckpt-{step}") as job:
        list(job.steps(3))
    for step in job.checkpoints:
        contents = folders.read_manifest(locate(step.path), FolderManifest, None)
        contents.run = StepRecord(step.step, step.epoch, step.step)
        (step.path / "manifest.json").write_bytes(folders.encode(contents, locate(step.path), None))
    shutil.copytree(tmp_path / "ckpt-1", tmp_path / "mine")
    assert "--name" in run("prune", tmp_path, "--last", "1")
    assert run("prune", tmp_path, "--last", "1", "--name", "ckpt-{step}", "--json")["removed"] == [1, 2]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ckpt-3", "mine"]
