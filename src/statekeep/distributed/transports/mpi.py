"""Messages between the ranks of an mpi4py communicator."""

import collections
import sys
import time
from typing import Any

import numpy as np

from statekeep.distributed.transports.base import Reducer, Transport, poll


def connect(group: object) -> Transport | None:
    return MpiTransport(group) if isinstance(group, getattr(sys.modules.get("mpi4py.MPI"), "Intracomm", ())) else None


class MpiTransport(Transport):
    """Point to point, on a duplicate of the communicator."""

    _TAG = 32_000

    def __init__(self, communicator: Any) -> None:
        self._mpi: Any = sys.modules["mpi4py.MPI"]
        self._comm = self._given = communicator  # Held, so that the ranks never differ on whether they have met.
        self.rank, self.size = communicator.Get_rank(), communicator.Get_size()
        self.allows_threads = self._mpi.Query_thread() == self._mpi.THREAD_MULTIPLE
        self._sending: dict[tuple[int, int], list[tuple[Any, bytes]]] = collections.defaultdict(list)

    def isolate(self, name: str) -> None:
        self._comm = self._comm.Dup()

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

    def open_reducer(self, timeout: float) -> Reducer:
        return _MpiReducer(self._mpi, self._comm)


class _MpiReducer(Reducer):
    def __init__(self, mpi: Any, communicator: Any) -> None:
        self._mpi, self._comm = mpi, communicator
        self._started: list[tuple[Any, Any]] = []
        """Requests and their values. MPI may yet write to those of one that was abandoned."""

    def start(self, numbers: list[int]) -> None:
        values = np.array(numbers, np.int64)
        self._started.append((self._comm.Iallreduce(self._mpi.IN_PLACE, values, self._mpi.MAX), values))

    def wait(self, seconds: float) -> list[int] | None:
        deadline = time.monotonic() + seconds
        if not poll(self._started[-1][0].Test, lambda: time.monotonic() > deadline):
            return None
        return list(self._started.pop()[1].tolist())
