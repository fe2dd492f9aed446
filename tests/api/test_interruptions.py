"""Ctrl-C, at seeded moments. Each program runs in a process of its own, where a hang is a time-out."""

import sys

import pytest

from support import python

PRELUDE = """
import os, random, signal, sys, threading, time
import numpy as np, statekeep as sk

folder = sys.argv[1]
signal.signal(signal.SIGALRM, signal.default_int_handler)
sys.unraisablehook = lambda _: None  # An interrupt inside a finalizer is dropped by Python.

def interrupted(work, within):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, within))
        work()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        return True
    return False

def duration(work):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)

random.seed(0)
"""

RESTORE = """
state = {f"w{n}": np.ones(1 << 20) for n in range(6)}
sk.save(state, path := f"{folder}/state")
within, count = duration(lambda: sk.restore(state, path)), 0
for _ in range(40):
    count += interrupted(lambda: sk.restore(state, path), within)
    for array in state.values():
        array[::512] = 0
    time.sleep(0.01)
    assert not any(array[::512].any() for array in state.values())
print(count)
"""

SAVE = """
state = {f"w{n}": np.zeros(1 << 19) for n in range(3)}
path, background = folder + sys.argv[2], sys.argv[3] == "True"
def save():
    if future := sk.save(state, path, background=background):
        future.result()
within, count = duration(save), 0
for number in range(40):
    for array in state.values():
        array[:] = number
    count += interrupted(save, within)
    sk.save({}, f"{folder}/other", background=True).result()
    assert len(np.unique([array[::512] for array in sk.load(path).values()])) == 1
save()
assert sk.load(path)["w0"][0] == 39
print(count)
"""

RUN = """
def train():
    state = {"w": np.zeros(1000)}
    with sk.Run(folder, state, every=1, keep=sk.Keep(last=1)) as run:
        assert (state["w"] == run.step).all()
        for _ in run.steps(run.step + 2):
            state["w"] += 1
within = duration(train)
count = sum(interrupted(train, within) for _ in range(100))
train()
print(count)
"""


@pytest.mark.parametrize(
    "arguments",
    [[RESTORE], [RUN], *([SAVE, name, background] for name in ("/file", "/folder/") for background in (False, True))],
    ids=["restore", "run", "file", "file in background", "folder", "folder in background"],
)
def test_after_an_interrupt_nothing_is_still_written_and_the_next_call_works(tmp_path, arguments):
    interrupts = python(PRELUDE + arguments[0], tmp_path, *arguments[1:], timeout=200).stdout
    assert int(interrupts) > 0


CUT_RELEASE = """
import gc
from statekeep.run.history import History
gc.disable()
def train():
    with sk.Run(folder) as run:
        run.save(run.step + 1)
unlock, History.unlock = History.unlock, lambda _: signal.default_int_handler(signal.SIGINT, None)
assert interrupted(train, 1e6)
History.unlock = unlock
train()
"""


def test_a_run_that_was_interrupted_as_it_unlocked_does_not_keep_the_next_out(tmp_path):
    python(PRELUDE + CUT_RELEASE, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step_00000001", "step_00000002"]


LOCK = """
import subprocess
gate, sync = threading.Event(), os.fsync
def is_locked():
    return subprocess.run([sys.executable, "-c", f"import statekeep as sk; sk.Run({folder!r}).__enter__()"]).returncode
try:
    with sk.Run(folder) as run:
        os.fsync = lambda fd: (threading.current_thread().name == "statekeep-write" and gate.wait(), sync(fd))
        run.save(1)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
except KeyboardInterrupt:
    print(is_locked())
gate.set()
with sk.Run(folder) as run:
    print(run.step)
"""


def test_the_lock_is_held_until_an_interrupted_runs_write_has_ended(tmp_path):
    done = python(PRELUDE + LOCK, tmp_path, timeout=200)
    assert (done.stdout.split(), "another live job" in done.stderr) == (["1", "1"], True)


WAKE_UP = """
set_wakeup_fd, calls = signal.set_wakeup_fd, 0
def interrupt_at_one_call(fd):
    global calls
    if (calls := calls + 1) == moment:
        raise KeyboardInterrupt
    earlier = set_wakeup_fd(fd)
    if (calls := calls + 1) == moment:
        raise KeyboardInterrupt
    return earlier
signal.set_wakeup_fd = interrupt_at_one_call
for moment in range(1, 7):
    calls = 0
    try:
        with sk.Run(folder, {}):
            pass
    except KeyboardInterrupt:
        print("interrupted")
    if (fd := set_wakeup_fd(-1)) != -1:
        os.fstat(fd)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only there does a run take the wake-up descriptor")
def test_an_interrupt_never_leaves_signals_being_written_to_a_closed_file(tmp_path):
    assert "interrupted" in python(PRELUDE + WAKE_UP, tmp_path).stdout
