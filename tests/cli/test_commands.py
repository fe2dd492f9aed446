import os
import pty
import subprocess
import sys

import numpy as np
import pytest

import statekeep as sk
from support import corpus, flip, module
from support.command import run


def test_a_thousand_tensors_fit_on_a_screen(path):
    sk.save({**{f"h.{i}.{part}": np.ones((2, 3), "f4") for i in range(500) for part in "wb"}, "epoch": 3}, path)
    assert run("inspect", path).splitlines()[1:] == [
        "1,000 arrays, 6,000 elements, 24 kB, 1 plain value",
        "├─ h            24 kB",
        "│  └─ {0..499}  48 B  each of 500",
        "│     ├─ w      float32 [2, 3]  24 B",
        "│     └─ b      float32 [2, 3]  24 B",
        "└─ epoch        = 3",
    ]
    assert len(run("inspect", path, "--all").splitlines()) > 1000


def test_stats_and_json(path):
    sk.save({"w": np.array([1, np.nan, 3], "f2"), "best": float("inf")}, path)
    assert "min 1  max 3  mean 2  NaN 1" in run("inspect", path, "--stats")
    facts = run("inspect", path, "--stats", "--json")
    assert facts["arrays"] == {
        "w": {"dtype": "float16", "shape": [3], "nbytes": 6, "min": 1, "max": 3, "mean": 2, "nan": 1}
    }
    assert (facts["format"], facts["values"]) == ("statekeep", {"best": "inf"})


@pytest.mark.parametrize("sample", [p for p in corpus.cases() if not corpus.extra_for(p)], ids=corpus.label)
def test_inspect_shows_every_sample(sample):
    assert "array" in run("inspect", sample, "--stats")
    listed = corpus.listed_part(sample, run("inspect", sample, "--json")["arrays"])
    assert set(listed) == set(corpus.expected_arrays(sample))


def test_a_run_shows_its_steps_a_sparkline_and_the_best(tmp_path):
    with sk.Run(tmp_path, {}, keep=sk.Keep(metric="loss")) as job:
        for step, loss in enumerate([8, 1, 4], 1):
            job.save(step, {"loss": loss})
    shown = run("inspect", tmp_path)
    assert "  step_00000002  1     best\n" in shown
    assert "loss  █▁▄  best (min) at step 2" in shown
    assert run("inspect", tmp_path, "--json")["latest"] == 3


def test_exit_codes(path, tmp_path):
    sk.save({"w": np.ones(9), "n": 1}, path)
    sk.save({"w": np.ones(9) + 0.5, "m": 1}, other := tmp_path / "other")
    assert "every checksum matches" in run("verify", path)
    assert run("diff", path, path, "--json")["same"]
    assert (
        run("diff", path, other, status=1)
        == "+  m\n-  n\n~  w  9 elements changed, by up to 0.5\n1 added, 1 removed, 1 changed\n"
    )
    assert "No such file" in run("verify", tmp_path / "absent", status=2)
    assert "--overwrite" in run("convert", path, other, status=2)
    assert "floating-point" in run("convert", path, tmp_path / "new", "--dtype", "nope", status=2)
    assert "regular expression" in run("convert", path, tmp_path / "new", "--rename", "(=x", status=2)
    run("inspect", status=2)
    flip(path, -1)
    assert run("verify", path, "--json", status=1)["message"].endswith("  w")


def test_convert_takes_the_librarys_options(path, tmp_path):
    sk.save({"model": {"a.w": np.ones(2, "f4"), "b": np.ones(1)}, "n": 1}, path)
    options = ["--root", "model", "--dtype", "bfloat16", "--exclude", "b", "--rename", r"^a\.=", "--shard-size", "1GB"]
    assert run("convert", path, tmp_path / "out", *options, "--json")["ok"]
    assert {name: str(info.dtype) for name, info in sk.open(tmp_path / "out").arrays.items()} == {"w": "bfloat16"}


def test_names_print_as_text(path, tmp_path):
    name = "[red]x\x1b[2J\x07\n:smile:\u202e"
    sk.save({}, empty := tmp_path / "empty")
    sk.save({name: np.ones(1), "value": name}, path, metadata={name: name})
    shown = [run("inspect", path), run("diff", empty, path, status=1)]
    flip(path, -1)
    for text in [*shown, run("verify", path, status=1)]:
        assert r"[red]x\x1b[2J\x07\n:smile:\u202e" in text
        assert all(line.isprintable() for line in text.split("\n"))


def test_a_key_comes_from_a_file_or_the_environment(tmp_path):
    module("cryptography")
    sample = corpus.SAMPLES / "mindspore" / "aes_gcm.ckpt"
    assert "--key-file" in run("verify", sample, status=2)
    (tmp_path / "key").write_bytes(corpus.key(sample) + b"\r\n")
    run("verify", sample, "--key-file", tmp_path / "key")
    run("verify", sample, env={"STATEKEEP_KEY_HEX": corpus.key(sample).hex()})


def test_long_work_shows_a_bar_in_a_terminal_only(path):
    sk.save(np.zeros(10_000_000), path)
    command, (ours, theirs) = [sys.executable, "-m", "statekeep", "verify", path], pty.openpty()
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    subprocess.run(command, stderr=theirs, check=True, env={**os.environ, "TERM": "xterm"})
    assert b"Verifying" in os.read(ours, 4096)
