"""JAX's arrays, typed random keys and pytrees, and Flax's NNX objects."""

import sys
from typing import Any

import jax
import numpy as np

from statekeep.errors import warn
from statekeep.frameworks import ndarrays
from statekeep.frameworks.base import ArrayType, Opened, Refused, Target
from statekeep.state import dtypes
from statekeep.state.arrays import Array, NumpyPiece
from statekeep.state.boxes import Box
from statekeep.state.dtypes import NDArray


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def is_key(value: Any) -> bool:
    return bool(jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key))


def _capture(value: Any) -> Array:
    if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
        raise Refused("is an abstract JAX array, so it has no values")
    if value.is_deleted():
        raise Refused("is a JAX array that was donated or deleted. Put the step's result back in the state")
    if not value.is_fully_addressable and not value.is_fully_replicated:
        raise Refused("is a JAX array that spans several processes, which statekeep does not support")
    shards = {}
    for shard in value.addressable_shards:
        start = tuple(axis.indices(n)[0] for axis, n in zip(shard.index, value.shape, strict=True))
        shards[Box(start, shard.data.shape)] = shard.data
    pieces = [NumpyPiece(np.asarray(data), box if len(shards) > 1 else None) for box, data in shards.items()]
    return Array(np.dtype(value.dtype), value.shape, pieces, "jax")


def _target(template: Any, fresh: bool) -> Target:
    values = np.empty(template.shape, template.dtype)
    placed = isinstance(template, jax.ShapeDtypeStruct) or template.committed

    def finish() -> Any:
        weak = template.weak_type and not template.shape  # Weak scalars promote otherwise.
        return jax.device_put(values.item() if weak else values, template.sharding if placed else None)

    return ndarrays.target_of(values, finish, replaces=True)


def new(array: Array, device: Any = None) -> Target | None:
    if array.dtype.kind in "USMm" or array.dtype.names:
        return None
    values = np.empty(array.shape, array.dtype)
    return ndarrays.target_of(values, lambda: _put(values, device), replaces=True)


def _put(values: NDArray, device: Any) -> Any:
    placed = jax.device_put(values, device)
    if placed.dtype != values.dtype and not np.array_equal(placed, values, equal_nan=True):
        warn(f"JAX narrowed a {dtypes.name_of(values.dtype)} array and changed its values. Set jax_enable_x64.")
    return placed


ARRAY = ArrayType(id, _capture, _target)


def open_key(key: Any) -> Opened:
    data: Any
    if isinstance(key, jax.Array):
        data, impl = jax.random.key_data(key), str(jax.random.key_impl(key))
    else:
        data, impl = jax.eval_shape(jax.random.key_data, key), key.dtype._impl.name
        data = jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=key.sharding)  # type: ignore[no-untyped-call]
    return Opened("object", {"key_data": data}, attrs={"prng": impl}, rebuild=lambda new: build_key(new, impl))


def build_key(items: dict[Any, Any], impl: str) -> Any:
    return jax.random.wrap_key_data(items["key_data"], impl=impl)


def open_object(value: Any) -> Opened | None:
    nnx: Any = sys.modules.get("flax.nnx")
    if nnx and isinstance(value, getattr(nnx, "Pytree", None) or nnx.Object):
        state = nnx.state(value)

        def load(items: dict[Any, Any]) -> None:
            nnx.replace_by_pure_dict(state, items)
            nnx.update(value, state)

        return Opened("dict", nnx.to_pure_dict(state), "model", load)
    if isinstance(value, tuple):  # A named tuple is a pytree too, but needs nothing of JAX.
        return None
    structure: Any
    children, structure = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda node: node is not value)
    if children and not children[0][0]:
        return None
    items = {_key(path[0]): child for path, child in children}
    return Opened("object", items, rebuild=lambda new: structure.unflatten([new[key] for key in items]))


def _key(entry: Any) -> Any:
    return next((getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name)), str(entry))
