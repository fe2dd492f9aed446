import gc
import io
import os
import threading
import time
import weakref

import numpy as np
import pytest

import statekeep as sk
from support import python


class Gated(io.BytesIO):
    """A destination that holds its writer until told to go on."""

    def __init__(self):
        super().__init__()
        self.gate = threading.Event()

    def write(self, data):
        assert self.gate.wait(60)
        return super().write(data)


def test_later_changes_never_reach_the_file():
    state, dest = {"w": np.ones((2000, 2000)).T, "log": [1]}, Gated()
    future = sk.save(state, dest, background=True)
    state["w"][:] = 0
    state["log"].append(2)
    assert not future.done()
    dest.gate.set()
    future.result()
    saved = sk.load(io.BytesIO(dest.getvalue()))
    assert saved["w"].all()
    assert saved["log"] == [1]


def test_saves_land_in_the_order_of_their_calls(path):
    for number in range(6):
        sk.save({"n": number, "w": np.zeros(1_000_000 * (number < 5))}, path, background=number < 5)
    assert sk.load(path)["n"] == 5


def test_memory_stays_at_one_copy_over_two_hundred_saves(path):
    code = """
import resource, sys, numpy as np, statekeep as sk
state = {"w": np.ones(4_000_000)}
peaks = []
for number in range(200):
    future = sk.save(state, sys.argv[1], background=True)
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
future.result()
print((peaks[-1] - peaks[5]) * 1024)
"""
    assert int(python(code, path).stdout) < 16_000_000  # Half a copy.


def test_a_failed_write_is_raised_by_the_next_save_once(tmp_path, path):
    (tmp_path / "file").touch()
    sk.save({}, tmp_path / "file" / "under", background=True)
    with pytest.raises(NotADirectoryError):
        sk.save({}, path, background=True)
    sk.save({}, path, background=True).result()


@pytest.mark.parametrize(("dest", "status"), [("file/under", 1), ("fine", 0)])
def test_the_program_waits_for_its_write_and_fails_with_it(dest, status, tmp_path):
    (tmp_path / "file").touch()
    code = "import sys, numpy, statekeep; statekeep.save(numpy.ones(9_000_000), sys.argv[1], background=True)"
    done = python(code, tmp_path / dest, check=False)
    assert done.returncode == status
    assert "background save failed" in done.stderr if status else sk.load(tmp_path / dest).all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_in_mid_write_can_save_and_harms_nothing(tmp_path):
    dest = Gated()
    future = sk.save({"w": np.ones(3_000_000)}, dest, background=True)
    if (child := os.fork()) == 0:
        try:
            sk.save({"w": np.full(3_000_000, 2.0)}, tmp_path / "child", background=True).result()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    dest.gate.set()
    future.result()
    assert (sk.load(tmp_path / "child")["w"] == 2).all()
    assert (sk.load(io.BytesIO(dest.getvalue()))["w"] == 1).all()


def test_a_slow_destination_holds_up_no_other(path):
    slow = Gated()
    held = sk.save({"w": np.ones(9)}, slow, background=True)
    sk.save({"n": 1}, path, background=True).result(30)
    sk.save({"n": 2}, io.BytesIO(), background=True).result(30)
    with sk.Run(path.parent / "run") as run:
        run.save(1)
    assert not held.done()
    slow.gate.set()
    held.result()
    assert sk.load(io.BytesIO(slow.getvalue()))["w"].tolist() == [1] * 9


def test_saves_to_one_disk_keep_their_order(tmp_path, monkeypatch):
    committed, replace = [], os.replace

    def replace_the_first_slowly(source, dest):
        time.sleep(0.3 * dest.endswith("weights"))
        replace(source, dest)
        committed.append(os.path.basename(dest))

    monkeypatch.setattr(os, "replace", replace_the_first_slowly)
    sk.save({"w": np.ones(9)}, tmp_path / "a/weights", background=True)
    sk.save({"is_done": True}, tmp_path / "b/marker", background=True).result()
    assert committed == ["weights", "marker"]


def in_a_run(state, folder):
    with sk.Run(folder, state) as run:
        run.save(1)


SAVES = {
    **{
        name: lambda state, folder, name=name: sk.save(state, f"{folder}/{name}")
        for name in ("a", "a/", "a.npz", "a.pt")
    },
    "compressed": lambda state, folder: sk.save(state, folder / "a", compression=True),
    "background": lambda state, folder: sk.save(state, folder / "a", background=True).result(),
    "background folder": lambda state, folder: sk.save(state, f"{folder}/a/", background=True).result(),
    "run": in_a_run,
}


@pytest.mark.parametrize("name", SAVES)
def test_a_finished_save_keeps_no_array_alive_without_the_cycle_collector(tmp_path, name):
    state = {"model": {"large": np.ones(3_000_000), "small": np.ones(3)}}
    references = [weakref.ref(array) for array in state["model"].values()]
    gc.disable()
    try:
        SAVES[name](state, tmp_path)
        del state
        assert [reference() is None for reference in references] == [True, True]
    finally:
        gc.enable()
