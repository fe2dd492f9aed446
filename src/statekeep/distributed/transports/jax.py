"""Messages between the processes of `jax.distributed`."""

import collections
import sys
from typing import Any

from statekeep.adapters.jax import private
from statekeep.distributed.transports.base import Transport

GROUP = "jax"

_PART = 2 << 20
"""JAX 0.4 receives no value over 4 MiB."""


def is_initialized() -> bool:
    return bool(sys.modules.get("jax")) and private.coordination_client() is not None


def connect(group: object) -> Transport | None:
    return JaxTransport() if isinstance(group, str) and group == GROUP else None


class JaxTransport(Transport):
    """Through the coordination service's key-value store, so no device takes part. One process needs no service."""

    def __init__(self) -> None:
        jax: Any = sys.modules.get("jax")
        if jax is None or (jax.process_count() > 1 and not is_initialized()):
            raise ValueError('group="jax" needs JAX\'s processes. Call jax.distributed.initialize first.')
        self.rank, self.size = jax.process_index(), jax.process_count()
        if self.size > 1:
            self._store = private.KeyValueStore(private.coordination_client())
        self._counts: collections.Counter[tuple[int, int, int]] = collections.Counter()

    def _folder(self, route: tuple[int, int, int], offset: int = 0) -> str:
        return "statekeep/{}-{}-{}-{}".format(*route, self._counts[route] + offset)

    def send(self, channel: int, to: int, data: bytes) -> None:
        route = (channel, self.rank, to)
        folder, parts = self._folder(route), [data[at : at + _PART] for at in range(0, len(data) or 1, _PART)]
        for number, part in enumerate(parts[1:], 1):
            self._store.put(f"{folder}/{number}", part)
        self._store.put(f"{folder}/0", len(parts).to_bytes(4, "little") + parts[0])
        self._counts[route] += 1

    def receive(self, channel: int, sender: int) -> bytes | None:
        route = (channel, sender, self.rank)
        folder = self._folder(route)
        if (first := self._store.get(f"{folder}/0")) is None:
            return None
        rest = [self._store.get(f"{folder}/{number}") for number in range(1, int.from_bytes(first[:4], "little"))]
        self._counts[route] += 1
        self._store.remove(folder)
        return b"".join([first[4:], *filter(None, rest)])

    def delivered(self, channel: int, to: int) -> bool:
        return self._store.get(f"{self._folder((channel, self.rank, to), -1)}/0") is None
