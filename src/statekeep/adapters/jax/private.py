"""Everything of JAX's that statekeep uses and JAX does not document. Any release may take one away.

tests/adapters/test_jax_private.py fails when that happens. This file imports JAX only inside its functions.
"""

from typing import Any

from statekeep.adapters.versions import JAX

_PURPOSE = "A checkpoint from several JAX processes"


def coordination_client() -> Any:
    """None unless `jax.distributed` has been initialised. Asking starts no backend."""
    with JAX.needed_for(_PURPOSE):
        from jax._src.distributed import global_state

        return global_state.client


class KeyValueStore:
    """The coordination service's, which process 0 hosts. No call waits for a key. A failure is a RuntimeError."""

    def __init__(self, client: Any) -> None:
        with JAX.needed_for(_PURPOSE):
            self._set, self._delete = client.key_value_set_bytes, client.key_value_delete
            self._list = client.key_value_dir_get_bytes

    def put(self, key: str, value: bytes) -> None:
        self._set(f"{key}/value", value, allow_overwrite=True)

    def get(self, key: str) -> bytes | None:
        """Each key is a directory to the service, since in JAX 0.4 only a listing does not wait."""
        return next((value for _, value in self._list(f"{key}/")), None)

    def remove(self, prefix: str) -> None:
        """Every key under `prefix/`."""
        self._delete(f"{prefix}/")
