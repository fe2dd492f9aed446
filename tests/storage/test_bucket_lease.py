"""One job at a time in a bucket's folder."""

import time

import numpy as np
import pytest

import statekeep as sk
from statekeep.storage import owner
from statekeep.storage.bucket import lease
from statekeep.storage.locating import locate
from support import python

LEASE = ".statekeep-run.lock"

KILLED_JOB = """
import os, sys, statekeep as sk
state = {"n": 0}
with sk.Run(sys.argv[1], state, every=1, background=False) as run:
    for _ in run.steps(9):
        state["n"] += 1
        if state["n"] == 3:
            os._exit(9)
"""


@pytest.fixture
def short_term(monkeypatch):
    monkeypatch.setattr(lease, "TERM", 0.8)


def test_a_second_live_job_is_refused_and_the_first_goes_on(url, monkeypatch):
    monkeypatch.setattr(lease, "TERM", 4.0)
    with sk.Run(url, {}, every=1) as run:
        with pytest.raises(sk.CheckpointError, match="in use by another live job"), sk.Run(url, {}, every=1):
            pass
        for _ in run.steps(1):
            pass
    assert locate(url).names() == ["step_00000001"]


@pytest.mark.parametrize("is_on_another_machine", [False, True])
def test_a_killed_jobs_lease_is_waited_out_unless_it_ran_here(
    is_on_another_machine, url, short_term, caplog, monkeypatch
):
    assert python(KILLED_JOB, url, check=False).returncode == 9
    if is_on_another_machine:
        monkeypatch.setattr(owner, "machine", lambda: "0" * 8)
    with sk.Run(url, state := {"n": 0}, every=1):
        assert state["n"] == 2
    assert ("for the lease" in caplog.text) == is_on_another_machine
    assert LEASE not in locate(url).names()


def test_of_two_successors_one_wins(url, short_term, proxy):
    place, rivals = locate(url) / LEASE, []
    place.write_bytes(b"a dead job's")
    proxy.on(f"^PUT .*{LEASE}", lambda: rivals.append(place.lock()))
    assert place.lock() is None
    rivals[0].check()
    rivals[0].release()


@pytest.mark.parametrize("moment", ["step_0+2/state", "step_0+2/manifest"])
def test_a_holder_whose_lease_was_taken_commits_and_prunes_nothing_more(moment, url, proxy):
    place = locate(url) / LEASE

    def take_over():
        """The request that is under way is lost, as in an outage that is long enough for another job to come."""
        place.write_bytes(b"another job's")
        proxy.go_down(0.1)

    proxy.on(f"^PUT .*{moment}", take_over)
    with (
        pytest.raises(sk.CheckpointError, match="taken over by another job"),
        sk.Run(url, {"w": np.ones(3)}, every=1, keep=sk.Keep(last=1)) as run,
    ):
        for _ in run.steps(3):
            pass
    assert "manifest.json" not in locate(f"{url}/step_00000002").names()
    assert "step_00000003" not in locate(url).names()
    assert place.read_bytes() == b"another job's"
    assert sk.verify(f"{url}/step_00000001").arrays


def test_a_lease_that_lapsed_in_an_outage_is_renewed(url, short_term, proxy):
    place = locate(url) / LEASE
    with sk.Run(url, {}, every=1, background=False) as run:
        proxy.go_down()
        time.sleep(1.5 * lease.TERM)
        proxy.come_back()
        lapsed = place.read_bytes()
        while place.read_bytes() == lapsed:  # With no save to prompt it.
            time.sleep(0.05)
        for _ in run.steps(1):
            pass
    assert locate(url).names() == ["step_00000001"]


def test_a_renewal_that_hangs_does_not_hold_up_the_next(url, proxy, monkeypatch):
    monkeypatch.setattr(lease, "TERM", 3.0)
    place = locate(url) / LEASE
    held = place.lock()
    fault = proxy.on(f"^PUT .*{LEASE}", "hang")
    assert place.lock() is None
    assert fault.hits == 1
    held.release()


def test_a_lease_whose_answer_is_lost_is_held(url, proxy):
    proxy.on(f"^PUT .*{LEASE}", "lose answer")
    held = (locate(url) / LEASE).lock()
    held.check()
    held.release()
    assert locate(url).names() == []
