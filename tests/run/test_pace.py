"""`every="auto"`, and the warning of a run that mostly waits. The clock is the test's own, so nothing here is timed."""

import os
import threading
import time
import types
import warnings

import numpy as np
import pytest

import statekeep as sk
from statekeep.api.staging import StagingBuffer
from statekeep.native import file_writer
from statekeep.run import pace, step_checkpointer
from statekeep.runtime import cpu_time


@pytest.fixture
def clock(monkeypatch):
    """Training, the copy, a write's CPU and the wait for it take what the test says."""
    clock = types.SimpleNamespace(now=0.0, copy=0.0, cpu=0.0, wait=0.0, write=0.0, written=threading.Event())
    clock.written.set()
    fake = types.SimpleNamespace(monotonic=lambda: clock.now, perf_counter=time.perf_counter)
    copy, write, wait = StagingBuffer.copy, file_writer.write, step_checkpointer.StepCheckpointer.wait_without_raising
    spent = threading.local()

    def slow_copy(*args):
        clock.now += clock.copy
        return copy(*args)

    def slow_write(*args, **options):
        assert clock.written.wait(60)
        spent.seconds, clock.now = clock.cpu, clock.now + clock.write
        return write(*args, **options)

    def slow_wait(self):
        clock.now += clock.wait * (self._write is not None)
        wait(self)

    for owner in (pace, step_checkpointer):
        monkeypatch.setattr(owner, "time", fake)
    monkeypatch.setattr(cpu_time, "time", types.SimpleNamespace(thread_time=lambda: getattr(spent, "seconds", 0.0)))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setattr(StagingBuffer, "copy", slow_copy)
    monkeypatch.setattr(file_writer, "write", slow_write)
    monkeypatch.setattr(step_checkpointer.StepCheckpointer, "wait_without_raising", slow_wait)
    return clock


def saved_steps(folder):
    return [step.step for step in sk.Run(folder).checkpoints]


@pytest.mark.parametrize(("copy", "cpu"), [(0.1, 0), (0.5, 0), (0.1, 1.6)])
def test_auto_saves_as_often_as_stays_under_one_percent(copy, cpu, clock, tmp_path):
    clock.copy, clock.cpu = copy, cpu
    with sk.Run(tmp_path, {"w": np.zeros(3)}, every="auto") as run:
        for _ in run.steps(400):
            run.wait()
            clock.now += 1
    *steps, last = saved_steps(tmp_path)
    assert (steps[0], last) == (1, 400)
    first_gap, *gaps = np.diff(steps)
    assert all(0.007 < (copy + cpu / 4) / gap < 0.01 for gap in gaps)
    assert first_gap == pytest.approx(gaps[0] / 3, abs=1)


def test_auto_never_waits_for_a_write(clock, tmp_path):
    clock.written.clear()
    with sk.Run(tmp_path, {"w": np.zeros(3)}, every="auto") as run:
        for step in run.steps(60):
            clock.now += 1
            if step == 49:
                clock.written.set()
                run.wait()
    assert saved_steps(tmp_path)[:2] == [1, 50]


def test_auto_counts_a_whole_foreground_write(clock, tmp_path):
    clock.write = 0.4
    with sk.Run(tmp_path, {"w": np.zeros(3)}, every="auto", background=False) as run:
        for _ in run.steps(120):
            clock.now += 1
    assert 40 < min(np.diff(saved_steps(tmp_path)[1:-1])) < 55


@pytest.mark.parametrize(
    ("options", "wait", "way_out"),
    [
        ({"every": 1}, 0.2, r'every="auto" or a longer interval.*as local'),
        ({"every": 1, "background": False}, 0.2, "background=True"),
        ({}, 0.2, "Call run.report and run.save less often"),
        ({"every": 1}, 0.1, None),
        ({"every": "auto"}, 0.2, None),
    ],
)
def test_a_run_that_waits_over_a_tenth_of_its_time_says_so_once(options, wait, way_out, clock, tmp_path):
    setattr(clock, "wait" if options.get("background", True) else "write", wait)
    with warnings.catch_warnings(record=True) as caught, sk.Run(tmp_path, {"w": np.zeros(3)}, **options) as run:
        warnings.simplefilter("always")
        for _ in run.steps(20):
            clock.now += 1
            run.save()
    assert len(caught) == bool(way_out)
    if way_out:
        with pytest.warns(sk.CheckpointWarning, match=f"seconds waiting for checkpoints.*{way_out}"):
            warnings.warn(caught[0].message, stacklevel=1)


def test_any_other_word_is_refused(tmp_path):
    with pytest.raises(ValueError, match="a timedelta or \"auto\", not 'often'"):
        sk.Run(tmp_path, every="often")
