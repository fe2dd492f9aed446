"""What a large job asks of the store. The ranks' messages go through a real one, in one process."""

import collections
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import statekeep as sk
from statekeep.distributed import processes
from statekeep.distributed.pulse import Listener, Pulse
from statekeep.distributed.transports.base import PULSE_CHANNEL
from statekeep.distributed.transports.torch import TorchTransport
from statekeep.runtime import progress
from support import module

dist = module("torch").distributed

RANKS = 300


class CountingStore:
    def __init__(self, store):
        self._store, self.calls, self.bytes = store, collections.Counter(), 0
        self.messages = 0
        """Without the signs of life, whose number depends on time."""

    def _count(self, name, key, value=b""):
        self.calls[name] += 1
        if value and f"({PULSE_CHANNEL}," not in key:
            self.messages, self.bytes = self.messages + 1, self.bytes + len(value)
        return value

    def set(self, key, value):
        self._store.set(key, self._count("set", key, value))

    def get(self, key):
        return self._count("get", key, self._store.get(key))

    def check(self, keys):
        self._count("check", keys)
        return self._store.check(keys)

    def delete_key(self, key):
        self._count("delete_key", key)
        self._store.delete_key(key)


def groups_and_stores(size, monkeypatch):
    store = dist.HashStore()
    stores = [CountingStore(store) for _ in range(size)]
    monkeypatch.setattr("statekeep.adapters.torch.private.store_of", lambda group: stores[group.rank()])
    return [dist.ProcessGroup(rank, size) for rank in range(size)], stores


@pytest.fixture
def job(monkeypatch):
    """Each rank's transport, and how many calls of each kind each rank has made."""
    groups, stores = groups_and_stores(RANKS, monkeypatch)
    return list(map(TorchTransport, groups)), [store.calls for store in stores]


def traffic_of_a_save_and_a_restore(size, folder, monkeypatch):
    """Two pipeline stages, each with a replica, an array that is sharded over its ranks, and a rank's own state."""
    groups, stores = groups_and_stores(size, monkeypatch)

    def rank_main(group):
        stage, place = divmod(group.rank(), size // 2)
        rows = sk.Shard(np.full((1, 4), place), shape=(size // 2, 4), start=(place, 0))
        state = {f"stage{stage}": {"rows": rows, "norm": np.ones(4)}, "own": sk.PerRank(np.full(2, place))}
        sk.save(state, folder, group=group)
        rows.value[:] = -1
        sk.restore(state, folder, group=group)
        assert (rows.value == place).all()

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(rank_main, groups))
    leader, *others = stores
    most = max(store.messages for store in others), max(store.bytes for store in others)
    return np.array([*most, leader.messages / (size - 1), leader.bytes / (size - 1)])


def test_a_ranks_messages_and_bytes_do_not_grow_with_the_job_and_rank_0s_grow_only_in_step(tmp_path, monkeypatch):
    small, large = (traffic_of_a_save_and_a_restore(size, tmp_path / f"{size:03}", monkeypatch) for size in (16, 64))
    assert (large <= 1.05 * small).all(), (small, large)


def test_a_rank_watches_only_a_few_processes_and_only_of_its_own_machine():
    everyone = [processes.Process(f"machine{rank % 3}", rank, 1) for rank in range(RANKS)]
    for rank, watched in enumerate(processes.to_watch(everyone)):
        assert rank in watched
        assert 2 <= len(watched) <= 16
        assert {other % 3 for other in watched} == {rank % 3}


class Doubting(Listener):
    def has_doubt(self):
        return True


def pulses_of(transports):
    pulses = list(map(Pulse, transports))
    for pulse in pulses:
        pulse.listeners = [Listener(600)]
        pulse.note_meeting({})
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
    monkeypatch.setattr("statekeep.distributed.pulse.SECONDS_TO_ANSWER", 0.5)
    pulses = pulses_of(job[0])
    pulses[-1].listeners = [Doubting(600)]
    beat([pulse for rank, pulse in enumerate(pulses) if rank != dead], 15)
    assert pulses[-1].lost is None if dead is None else pulses[-1].lost.startswith(f"rank {dead} has died")
