import json
import os
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest

import statekeep as sk
from support import SUPPORT, module, needs
from support.command import run
from support.servers import free_port, torchrun_options

SCRIPTS = SUPPORT / "drill_scripts.py"


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    """The folder that the command runs in. Afterwards, the scratch folder must be gone."""
    work, temporary = tmp_path / "work", tmp_path / "temporary"
    work.mkdir()
    temporary.mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    yield work
    wait_until(lambda: not list(temporary.glob("statekeep-drill-*")))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def drill(script, *options, status):
    return run("drill", "--json", "--stops", 1, *options, "--", sys.executable, SCRIPTS, script, status=status)


def save_a_step(folder, value):
    with sk.Run(folder, {"model": {"w": np.full(3, value), "frozen": np.ones(2)}}) as real:
        real.save(1)


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_a_sound_script_passes_every_kind_of_stop_and_leaves_real_output_alone(work):
    save_a_step(work / "real", 5.0)
    before = contents(work / "real")
    shell = f'"{sys.executable}" "{SCRIPTS}" sound; touch shell'
    report = run("drill", "--json", "--", "sh", "-c", shell)
    assert (report["ok"], report["steps"], report["cause"], report["entries"]) == (True, 20, None, [])
    assert {(stop["signal"], stop["place"]) for stop in report["stops"]} == {
        ("SIGKILL", "mid-epoch"),
        ("SIGKILL", "epoch end"),
        ("SIGTERM", "mid-epoch"),
        ("SIGTERM", "epoch end"),
        ("SIGTERM", "last batch"),
    }
    assert contents(work / "real") == before
    assert sorted(os.listdir(work)) == ["real", "trained"]
    # By the script's own log, each kill has lost a step, and nothing else was done twice.
    lost = [stop["step"] for stop in report["stops"] if stop["signal"] == "SIGKILL"]
    trained = list(map(int, (work / "trained").read_text().split()))
    assert trained == [*range(1, 21), *range(1, 21), *sorted([*range(1, 21), *lost])]


def test_a_launch_ends_at_the_step_given_and_a_run_with_no_signals_is_only_killed(work, monkeypatch):
    endpoint = f"http://127.0.0.1:{free_port()}"
    for name, value in {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    shown = run("drill", "--steps", 12, "--stops", 2, sys.executable, SCRIPTS, "in_a_bucket_with_no_signals")
    assert "Bit-identical for 12 steps, through 2 stops." in shown
    assert shown.count("ok SIGKILL") == 2
    assert "Launch 5" in shown
    assert "resume=False" in shown
    assert max(map(int, (work / "trained").read_text().split())) == 12
    assert os.listdir(work) == ["trained"]


def test_a_loop_of_ones_own_is_stopped_at_its_saves_by_its_own_signal():
    stops = drill("own_loop", "--stops", 2, "--steps", 20, status=0)["stops"]
    lost = {stop["signal"]: stop["step"] - stop["resumed_from"] for stop in stops}
    assert lost == {"SIGUSR1": 0, "SIGKILL": 3}


def test_a_script_sees_the_steps_of_other_runs_and_not_the_real_ones_of_its_own(work):
    save_a_step(work / "pretrained", 2.0)
    save_a_step(work / "real", 5.0)
    before = contents(work)
    report = drill("looks_at_runs", status=0)
    assert "Nothing after its with block was run" in report["notes"][0]
    assert contents(work) == before


def test_pytorch_with_workers_is_stopped_only_after_an_update():
    module("torch")
    report = run("drill", "--json", "--stops", 1, "--steps", 16, "--", sys.executable, SUPPORT / "drill_torch.py")
    [stop] = report["stops"]
    assert stop["resumed_from"] % 2 == 0


def test_gradients_that_are_never_cleared_are_caught():
    module("torch")
    command = [sys.executable, SUPPORT / "drill_torch.py", "never clears"]
    report = run("drill", "--json", "--stops", 1, "--steps", 16, "--", *command, status=1)
    assert report["cause"] == "resume"
    assert "model/1.weight" in report["entries"]
    assert "clear them" in report["fix"]


def test_two_ranks_under_torchrun(monkeypatch):
    module("torch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", *torchrun_options(2), "--max-restarts=1"]
    forking = ["--start-method=fork", "--run-path"]  # This spares each rank the import of PyTorch.
    shown = run("drill", "--stops", 1, "--steps", 12, "--", *torchrun, *forking, SUPPORT / "drill_ranks.py")
    assert "Bit-identical for 12 steps on 2 ranks, through 1 stop." in shown


@pytest.mark.parametrize(
    ("script", "entry", "advice"),
    [
        ("count_of_enumerate", "model/w", "enumerate"),
        ("scheduler_left_out", "model/w", "scheduler"),
        ("generator_left_out", "model/w", "generator"),
        ("prefetcher", "model/w", "prefetcher"),
        ("shared_iterator", "model/w", "shared between loops"),
        ("dataset_with_hidden_state", "model/w", "dataset"),
        ("hook_from_a_finished_epoch", "model/w", "hook"),
        ("change_before_an_own_loop", "model/w", "move it before the with statement"),
        ("own_epochs_that_skip", "model/w", "run.epochs"),
        ("changes_float_type_on_resuming", "half", "warned: half was saved in another float type"),
    ],
)
def test_what_a_run_cannot_see_is_caught_at_the_first_step_after_the_resume(script, entry, advice):
    report = drill(script, status=1)
    assert (report["ok"], report["cause"]) == (False, "resume")
    assert report["step"] == report["stops"][0]["resumed_from"] + 1
    assert entry in report["entries"]
    assert "model/frozen" not in report["entries"]
    assert advice in report["fix"]


def test_a_difference_in_the_last_epochs_tail_is_caught():
    shown = run("drill", "--stops", 1, "--", sys.executable, SCRIPTS, "sum_used_in_the_last_tail", status=1)
    assert "at step 5, once its epoch has ended.\nThe entries that differ there:\n  mean\nThe likely fix:" in shown


@pytest.mark.parametrize(("script", "step", "advice"), [("unseeded", 1, "numpy.random.seed"), ("clock", 7, "clock")])
def test_nondeterminism_is_told_from_a_bad_resume(script, step, advice):
    report = drill(script, status=1)
    assert (report["cause"], report["step"], report["entries"]) == ("nondeterministic", step, ["model/w"])
    assert advice in report["fix"]


@pytest.mark.parametrize(
    ("script", "key", "text"),
    [("has_more_state_on_resuming", "output", "MismatchError"), ("folder_named_by_the_clock", "fix", "same folder")],
)
def test_a_launch_that_cannot_resume_is_a_finding(script, key, text):
    report = drill(script, status=1)
    assert (report["cause"], report["entries"]) == ("resume", [])
    assert text in report[key]


def test_a_failure_shows_the_end_of_the_output_as_text_and_runs_no_more_of_the_script(work):
    shown = run("drill", "--", sys.executable, SCRIPTS, "raises", status=2)
    assert "\\x1b[2Jlast words" in shown
    assert "The command raised RuntimeError: out of memory." in shown
    assert len(shown) < 20_000
    assert os.listdir(work) == []


@pytest.mark.parametrize(
    ("command", "message", "printed"),
    [
        (["sh", "-c", "echo hello"], "entered no run", "hello"),
        (["sh", "-c", "echo sorry >&2; exit 3"], "exited with status 3", "sorry"),
        (["no-such-program"], "status 127", "No such file"),
        ([sys.executable, SCRIPTS, "saves_seldom"], "Pass --steps 5000", ""),
        ([sys.executable, SCRIPTS, "dies_once_and_is_restarted"], "started again by its launcher", ""),
    ],
    ids=["no run", "status", "missing", "no save point", "restart"],
)
def test_a_command_that_cannot_be_drilled_is_no_success(command, message, printed):
    report = run("drill", "--json", "--stops", 1, "--", *command, status=2)
    assert report["ok"] is False
    assert message in report["message"]
    assert printed in report["output"]


def test_a_drill_in_which_no_stop_took_place_is_no_success():
    assert "nothing was tested" in drill("takes_the_signal_itself", "--stops", 2, status=2)["message"]


def test_a_command_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setenv("STATEKEEP_DRILL_TIMEOUT", "0.2")
    assert "STATEKEEP_DRILL_TIMEOUT" in run("drill", "--", "sleep", 600, status=2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_drill_that_is_ended_takes_every_process_with_it(work, number, monkeypatch):
    monkeypatch.setenv("TMPDIR", tempfile.gettempdir())
    needs(sys.platform == "linux", "Linux")
    command = [
        sys.executable,
        "-m",
        "statekeep",
        "drill",
        "--json",
        sys.executable,
        SCRIPTS,
        "starts_a_daemon_and_hangs",
    ]
    # A shell has its background jobs ignore SIGINT, and these tests may be one.
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        try:
            wait_until((work / "pids").exists)
            paths = [f"/proc/{pid}" for pid in (work / "pids").read_text().split()]
            assert all(map(os.path.exists, paths))
        finally:
            process.send_signal(number)
        printed = process.stdout.read()
    if number == signal.SIGKILL:
        wait_until(lambda: not any(map(os.path.exists, paths)))
    else:
        assert not any(map(os.path.exists, paths))
        assert (process.returncode, json.loads(printed)["ok"]) == (128 + number, False)


def test_a_run_that_outlives_its_drill_does_not_turn_to_the_real_folder(work, monkeypatch):
    monkeypatch.setenv("STATEKEEP_DRILL", str(work / "gone.json"))
    with pytest.raises(sk.CheckpointError, match="no drill is under way"):
        sk.Run("real", {})
