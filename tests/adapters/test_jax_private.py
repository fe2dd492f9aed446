from support import module, python
from support.servers import free_port

module("jax")


def test_the_coordination_service_is_still_a_key_value_store():
    code = """
import sys, jax
from statekeep.adapters.jax import private

assert private.coordination_client() is None
address = f"127.0.0.1:{sys.argv[1]}"
jax.distributed.initialize(address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address)
store = private.KeyValueStore(private.coordination_client())
assert store.get("a/1/0") is None
store.put("a/1/0", b"\\xff\\0one")
store.put("a/10/0", b"ten")
assert store.get("a/1/0") == b"\\xff\\0one"
store.remove("a/1")
assert (store.get("a/1/0"), store.get("a/10/0")) == (None, b"ten")
"""
    python(code, free_port())
