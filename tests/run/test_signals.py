"""A run's child processes, started in every way."""

import sys

import pytest

import statekeep as sk
from support import SUPPORT, module, python

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="Children are shielded only on Linux"),
    pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"]),
]


def job(name, method, folder):
    return python(SUPPORT / "signal_jobs.py", name, method, folder, check=False, start_new_session=True, timeout=200)


def test_no_descendant_has_a_signal_blocked_or_ignored_and_each_can_be_stopped(tmp_path, method):
    done = job("children", method, tmp_path)
    assert done.stdout.splitlines() == [*["(0, '0 SIG_DFL') -15"] * 2, "[1]", "-15 0 SIG_DFL"], done.stderr
    assert done.returncode == 0


@pytest.mark.parametrize("name", ["pool", "loaders", "waits_for_its_child"])
def test_a_signal_to_the_whole_group_ends_in_a_save(tmp_path, name, method):
    if name == "loaders":
        module("torch")
    done = job(name, method, tmp_path)
    assert done.returncode == 143, done.stderr
    assert sk.Run(tmp_path).latest.step == 1
