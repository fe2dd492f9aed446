"""What a large job asks of the store. The ranks' messages go through a real one, in one process."""

import collections
import types

import msgspec
import pytest

from statekeep.distributed.exchange import Exchange
from statekeep.distributed.messages import Envelope
from statekeep.distributed.pulse import SECONDS_TO_ANSWER, Doubt, Listener, Pulse
from statekeep.distributed.transports.torch import TorchTransport
from statekeep.runtime import progress
from support import module

dist = module("torch").distributed

RANKS = 300


@pytest.fixture
def job(monkeypatch):
    """Each rank's transport, and how many calls of each kind each rank has made."""
    store, calls = dist.HashStore(), [collections.Counter() for _ in range(RANKS)]

    class Counting:
        def __init__(self, group):
            self._calls = calls[group.rank()]

        def __getattr__(self, name):
            self._calls[name] += 1
            return getattr(store, name)

    monkeypatch.setattr("statekeep.adapters.torch.private.store_of", Counting)
    groups = [types.SimpleNamespace(rank=lambda rank=rank: rank, size=lambda: RANKS) for rank in range(RANKS)]
    return list(map(TorchTransport, groups)), calls


def test_a_round_costs_rank_0_a_few_calls_for_each_rank(job):
    (leader, *others), calls = job
    leader.allows_threads, send = False, leader.send
    leader.send = lambda channel, to, data: (send(channel, to, data), others[to - 1].receive(channel, 0))
    for other in others:
        other.send(0, 0, msgspec.msgpack.encode(Envelope("add", msgspec.Raw(msgspec.msgpack.encode(other.rank)))))
    with Exchange(leader, "add", 0, 60) as exchange:
        assert exchange.gather(0, int) == list(range(RANKS))
    assert calls[0].total() <= 5 * RANKS


class Doubting(Listener):
    def doubt(self):
        return Doubt.MUCH


def pulses_of(transports):
    pulses = list(map(Pulse, transports))
    for pulse in pulses:
        pulse.listeners = [Listener(600)]
    return pulses


def beat(pulses, times):
    for _ in range(times):
        for pulse in pulses:
            pulse.beat()


def test_a_quiet_job_sends_nothing_and_news_of_work_reaches_every_rank(job):
    transports, calls = job
    pulses = pulses_of(transports)
    beat(pulses, 1)
    assert {name for own in calls for name in own} == {"check"}
    assert (max(own.total() for own in calls), sum(own.total() for own in calls)) == (17, 2 * (RANKS - 1))

    with progress.awaited():
        progress.note_work()
    pulses[:-1] = pulses_of(transports[:-1])  # These begin after the work, so it is the last rank's alone.
    assert all(pulse.is_in_vain(60, -1e9) for pulse in pulses)
    beat(pulses, 5)
    assert not any(pulse.is_in_vain(60, -1e9) for pulse in pulses)
    assert sum(own["set"] for own in calls) == RANKS - 1


@pytest.mark.parametrize("dead", [None, 0, 2, 100])
def test_one_ranks_doubt_finds_a_dead_rank_anywhere_in_the_tree_and_no_live_one(dead, job, monkeypatch):
    monkeypatch.setitem(SECONDS_TO_ANSWER, Doubt.MUCH, 0.5)
    pulses = pulses_of(job[0])
    pulses[-1].listeners = [Doubting(600)]
    beat([pulse for rank, pulse in enumerate(pulses) if rank != dead], 15)
    assert pulses[-1].lost is None if dead is None else pulses[-1].lost.startswith(f"rank {dead} has died")
