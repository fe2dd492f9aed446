"""Ways to pass bytes between ranks that any thread may use, and that never block.

Collectives would do neither: they belong to the training loop, and cannot say which rank is missing.
"""

import abc
import collections
import datetime
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np


def poll(ready: Callable[[], bool], deadline: float) -> bool:
    pause = 0.00005
    while not ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.3, 0.01)
    return True


class Transport(abc.ABC):
    """Messages between two ranks on one channel arrive in order."""

    rank: int
    size: int
    broken: str | None = None
    """Why the ranks can no longer be trusted to be at the same call."""
    ready = True
    allows_threads = True

    @abc.abstractmethod
    def send(self, channel: int, to: int, data: bytes) -> None: ...

    @abc.abstractmethod
    def receive(self, channel: int, sender: int) -> bytes | None: ...

    @abc.abstractmethod
    def delivered(self, channel: int, to: int) -> bool:
        """Whether this process may exit without the last message to that rank being lost."""

    @abc.abstractmethod
    def maximum(self, numbers: list[int], timeout: float) -> list[int]:
        """A real collective, for the training loop's thread alone: it is cheap enough for every step."""

    def isolate(self) -> None:  # noqa: B027
        """Once every rank is known to be here, move off the caller's own communicator."""


class TorchTransport(Transport):
    """Through the key-value store that the process group was set up with."""

    def __init__(self, group: Any) -> None:
        self._dist: Any = sys.modules["torch.distributed"]
        self._group = group
        self.rank, self.size = group.rank(), group.size()
        self._store = self._dist.distributed_c10d._get_process_group_store(group)
        # torchrun's store outlives the workers that it restarts.
        self._prefix = f"statekeep/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._counts: collections.Counter[tuple[int, int, int]] = collections.Counter()

    def _key(self, route: tuple[int, int, int], offset: int = 0) -> str:
        return f"{self._prefix}/{route}/{self._counts[route] + offset}"

    def send(self, channel: int, to: int, data: bytes) -> None:
        route = (channel, self.rank, to)
        key, limit = self._key(route), 4 << 20  # The store takes no value over 8 MB.
        parts = [data[at : at + limit] for at in range(0, len(data), limit)]
        for number, part in enumerate(parts[1:], 1):
            self._store.set(f"{key}/{number}", part)
        self._store.set(key, len(parts).to_bytes(4, "little") + parts[0])
        self._counts[route] += 1

    def receive(self, channel: int, sender: int) -> bytes | None:
        route = (channel, sender, self.rank)
        if not self._store.check([key := self._key(route)]):
            return None
        first = self._store.get(key)
        rest = [f"{key}/{number}" for number in range(1, int.from_bytes(first[:4], "little"))]
        data = b"".join([first[4:], *map(self._store.get, rest)])
        self._counts[route] += 1
        try:
            for used in (*rest, key):
                self._store.delete_key(used)
        except RuntimeError:  # The store's host saw the key go, and left before it answered.
            pass
        return data

    def delivered(self, channel: int, to: int) -> bool:
        return not self._store.check([self._key((channel, self.rank, to), -1)])

    def maximum(self, numbers: list[int], timeout: float) -> list[int]:
        device = self._dist.distributed_c10d._get_object_coll_device(self._group)
        values = sys.modules["torch"].tensor(numbers, device=device)
        work = self._dist.all_reduce(values, self._dist.ReduceOp.MAX, self._group, async_op=True)
        work.wait(datetime.timedelta(seconds=timeout))
        return list(values.tolist())


class MpiTransport(Transport):
    """Point to point, on a duplicate of the communicator."""

    _TAG = 32_000
    ready = False

    def __init__(self, communicator: Any) -> None:
        self._mpi: Any = sys.modules["mpi4py.MPI"]
        self._comm = communicator
        self.rank, self.size = communicator.Get_rank(), communicator.Get_size()
        self.allows_threads = self._mpi.Query_thread() == self._mpi.THREAD_MULTIPLE
        self._sending: dict[tuple[int, int], list[tuple[Any, bytes]]] = collections.defaultdict(list)

    def isolate(self) -> None:
        self._comm, self.ready = self._comm.Dup(), True

    def send(self, channel: int, to: int, data: bytes) -> None:
        self.delivered(channel, to)
        self._sending[channel, to].append((self._comm.Isend(data, to, self._TAG + channel), data))

    def receive(self, channel: int, sender: int) -> bytes | None:
        status = self._mpi.Status()
        message = self._comm.Improbe(sender, self._TAG + channel, status)
        if message is None:
            return None
        data = bytearray(status.Get_count(self._mpi.BYTE))
        message.Recv(data)
        return bytes(data)

    def delivered(self, channel: int, to: int) -> bool:
        pending = self._sending[channel, to]
        pending[:] = [item for item in pending if not item[0].Test()]
        return not pending

    def maximum(self, numbers: list[int], timeout: float) -> list[int]:
        values = np.array(numbers, np.int64)
        request = self._comm.Iallreduce(self._mpi.IN_PLACE, values, self._mpi.MAX)
        if not poll(request.Test, time.monotonic() + timeout):
            self._unfinished = request, values  # MPI may yet write to it.
            raise RuntimeError("A rank did not join the reduction.")
        return list(values.tolist())


_known: dict[int, tuple[object, Transport]] = {}


def transport_for(group: Any) -> Transport:
    if id(group) not in _known:
        if isinstance(group, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ())):
            _known[id(group)] = group, TorchTransport(group)
        elif isinstance(group, getattr(sys.modules.get("mpi4py.MPI"), "Intracomm", ())):
            _known[id(group)] = group, MpiTransport(group)
        else:
            raise TypeError(
                "group must be a torch process group, such as torch.distributed.group.WORLD, "
                f"or an mpi4py communicator, not a {type(group).__name__}."
            )
    return _known[id(group)][1]
