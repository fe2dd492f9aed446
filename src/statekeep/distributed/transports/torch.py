"""Messages between the ranks of a PyTorch process group."""

import collections
import contextlib
import ctypes
import datetime
import os
import sys
from typing import Any

from statekeep.adapters.torch import private
from statekeep.distributed.transports.base import Reducer, Transport


def connect(group: object) -> Transport | None:
    is_ours = isinstance(group, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ()))
    return TorchTransport(group) if is_ours else None


def default_group() -> Any:
    """PyTorch's default process group, if the program has one."""
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist and dist.is_available() and dist.is_initialized() else None


class TorchTransport(Transport):
    """Through the key-value store that the process group was set up with."""

    def __init__(self, group: Any) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._store = private.store_of(group)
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

    def isolate(self, name: str) -> None:
        """The store may have messages that a destroyed group of the same name never read."""
        self._prefix = f"statekeep/{name}"

    def open_reducer(self, timeout: float) -> Reducer:
        """A gloo group of its own, whatever the group's backend is. Only the group's ranks take part in making it."""
        try:
            prefix, limit = f"{self._prefix}/gloo", datetime.timedelta(seconds=timeout)
            return _GlooReducer(private.gloo_group(self._store, prefix, self.rank, self.size, limit))
        except (RuntimeError, ValueError) as error:
            raise RuntimeError(
                f"could not join a gloo group ({str(error).strip().partition(chr(10))[0]}). Set GLOO_SOCKET_IFNAME to "
                "a network interface by which the machines reach each other."
            ) from error


class _GlooReducer(Reducer):
    _NO_LIMIT = datetime.timedelta(days=20)
    """Whoever waits decides when to give up."""

    def __init__(self, group: Any) -> None:
        self._torch: Any = sys.modules["torch"]
        self._group = group
        self._work: Any = None
        self._values: Any = None

    def start(self, numbers: list[int]) -> None:
        self._values = self._torch.tensor(numbers, device="cpu")
        self._work = private.start_maximum(self._group, self._values, self._NO_LIMIT)

    def wait(self, seconds: float) -> list[int] | None:
        with contextlib.suppress(RuntimeError):  # Running out of time raises too, and leaves the work under way.
            self._work.wait(datetime.timedelta(seconds=seconds))
        if not self._work.is_completed():
            return None
        self._work.wait()
        return list(self._values.tolist())

    def abandon(self) -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))  # Its destructor would wait for the work.
