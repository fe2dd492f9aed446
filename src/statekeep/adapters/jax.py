"""JAX's arrays, typed random keys and pytrees, and Flax's NNX objects. Only public calls are used."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from statekeep.adapters import functions, numpy, static_fields
from statekeep.adapters.base import Adapter, ArrayType, Attrs, Items, LiveBranch, ReadTarget, Refused, Role
from statekeep.adapters.stand_ins import with_stand_ins
from statekeep.adapters.versions import FLAX, JAX
from statekeep.errors import warn
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array, NumpyPiece
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.dtypes import NDArray


class JaxAdapter(Adapter):
    def array_type(self, value: Any) -> ArrayType | None:
        return _JAX_ARRAY if _is_array(value) and not _is_random_key(value) else None

    def as_branch(self, value: Any) -> LiveBranch | None:
        if _is_array(value):
            return _random_key_branch(value)
        return _nnx_branch(value) or _pytree_branch(value)

    def new_array(self, array: Array, device: Any) -> ReadTarget | None:
        if array.dtype.kind in "USMm" or array.dtype.names:
            return None
        values = np.empty(array.shape, array.dtype)
        return numpy.target_of(values, lambda: _put(values, device), replaces=True)

    def from_branch(self, state: Any, attrs: Attrs) -> Callable[[], Any] | None:
        if "prng" in attrs and isinstance(state, dict) and "key_data" in state:
            return lambda: _random_key(state, attrs["prng"])
        return None


def _is_array(value: object) -> bool:
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def _is_random_key(value: Any) -> bool:
    return bool(jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key))


class _JaxArray(ArrayType):
    def capture(self, value: Any) -> Array:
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

    def fills_in_place(self, value: Any) -> bool:
        return False

    def is_on_host(self, value: Any) -> bool:
        return isinstance(value, jax.Array) and all(device.platform == "cpu" for device in value.devices())

    def target(self, value: Any, *, copy: bool) -> ReadTarget:
        values = np.empty(value.shape, value.dtype)
        with JAX.needed_for("Restoring a JAX array"):
            is_placed = isinstance(value, jax.ShapeDtypeStruct) or value.committed

        def finish() -> Any:
            is_weak = value.weak_type and not value.shape  # Weak scalars follow other rules of promotion.
            return jax.device_put(values.item() if is_weak else values, value.sharding if is_placed else None)

        return numpy.target_of(values, finish, replaces=True)


_JAX_ARRAY = _JaxArray()


def _put(values: NDArray, device: Any) -> Any:
    placed = jax.device_put(values, device)
    if placed.dtype != values.dtype and not np.array_equal(placed, values, equal_nan=True):
        warn(f"JAX narrowed a {dtypes.name_of(values.dtype)} array and changed its values. Set jax_enable_x64.")
    return placed


def _random_key_branch(key: Any) -> LiveBranch:
    JAX.require("A typed random key")  # Earlier versions give a name for its algorithm that they do not take back.
    algorithms: list[str] = []

    def take_apart(concrete_or_traced: Any) -> Any:
        algorithms.append(str(jax.random.key_impl(concrete_or_traced)))
        return jax.random.key_data(concrete_or_traced)

    if isinstance(key, jax.Array):
        data = take_apart(key)
    else:  # A template has no values, and `key_impl` takes it only as a tracer.
        data = jax.eval_shape(take_apart, key)
        data = jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=key.sharding)  # type: ignore[no-untyped-call]
    (algorithm,) = algorithms
    return LiveBranch(
        "object", {"key_data": data}, attrs={"prng": algorithm}, rebuild=lambda items: _random_key(items, algorithm)
    )


def _random_key(items: Items, algorithm: str) -> Any:
    return jax.random.wrap_key_data(items["key_data"], impl=algorithm)


def _nnx_branch(value: Any) -> LiveBranch | None:
    nnx: Any = sys.modules.get("flax.nnx")
    if not nnx or not isinstance(value, getattr(nnx, "Pytree", None) or nnx.Object):
        return None
    with FLAX.needed_for("An NNX object"):
        to_pure_dict = nnx.to_pure_dict
    state = nnx.state(value)

    def load(items: Items, _: Attrs) -> None:
        nnx.replace_by_pure_dict(state, items)
        nnx.update(value, state)

    return LiveBranch("dict", to_pure_dict(state), Role.MODEL, load=load)


def _pytree_branch(value: Any) -> LiveBranch | None:
    if isinstance(value, tuple):  # A named tuple is a pytree too, but needs nothing of JAX.
        return None
    structure: Any
    children, structure = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda node: node is not value)
    if children and not children[0][0]:  # It is a leaf to JAX.
        return None
    items = {_child_key(path[0]): child for path, child in children}
    attrs = static_fields.attrs_of(value, items)
    live = LiveBranch(
        "object", items, attrs=attrs, rebuild=lambda new: structure.unflatten([new[key] for key in items])
    )
    return with_stand_ins(live, _function_branch)


def _function_branch(value: Any) -> LiveBranch | None:
    """A callable that is a pytree itself, as a layer is, is taken apart as one."""
    return functions.as_branch(value) if callable(value) and jax.tree_util.all_leaves([value]) else None


def _child_key(step: Any) -> Any:
    return next((getattr(step, name) for name in ("key", "name", "idx") if hasattr(step, name)), str(step))
