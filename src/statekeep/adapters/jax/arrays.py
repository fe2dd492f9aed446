"""Save a JAX array, and make one from a checkpoint. A process touches only the shards that its own devices hold."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from statekeep.adapters import numpy
from statekeep.adapters.base import ArrayType, DoesNotFit, ReadTarget, Refused
from statekeep.adapters.jax import meshes, pieces
from statekeep.adapters.versions import JAX
from statekeep.errors import warn
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.boxes import Shape
from statekeep.snapshot.dtypes import DType, NDArray


class _JaxArray(ArrayType):
    needs_group_to_restore = False

    def capture(self, value: Any) -> Array:
        if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
            raise Refused("is an abstract JAX array, so it has no values")
        if value.is_deleted():
            raise Refused("is a JAX array that was donated or deleted. Put the step's result back in the state")
        if getattr(getattr(value.sharding, "spec", None), "unreduced", None):
            raise Refused("is a JAX array with a pending reduction. Reshard it first")
        dtype, shape = np.dtype(value.dtype), value.shape
        if not value.size:
            return Array.of(np.empty(shape, dtype), "jax")
        shards = {meshes.box_of(shard.index, shape): shard.data for shard in value.addressable_shards}
        return Array(dtype, shape, pieces.pieces_of(shards, dtype, shape, on_host=pieces.is_on_host(value)), "jax")

    def fills_in_place(self, value: Any) -> bool:
        return False

    def is_on_host(self, value: Any) -> bool:
        return isinstance(value, jax.Array) and pieces.is_on_host(value)

    def is_sharded_across_processes(self, value: Any) -> bool:
        return not isinstance(value, jax.core.Tracer) and meshes.is_sharded_across_processes(value.sharding)

    def target(self, value: Any, *, copy: bool) -> ReadTarget:
        with JAX.needed_for("Restoring a JAX array"):
            is_placed = isinstance(value, jax.ShapeDtypeStruct) or value.committed
        sharding = meshes.concrete(value.sharding) if is_placed else None
        is_weak = value.weak_type and not value.shape  # Weak scalars follow other rules of promotion.
        if _involves_other_processes(sharding):
            return _own_shards(value.shape, np.dtype(value.dtype), sharding, is_weak=is_weak)
        values = np.empty(value.shape, value.dtype)

        def finish() -> Any:
            return jax.device_put(values.item() if is_weak else values, sharding)

        return numpy.target_of(values, finish, replaces=True)


JAX_ARRAY = _JaxArray()


def new_array(array: Array, device: Any) -> ReadTarget | None:
    if array.dtype.kind in "USMm" or array.dtype.names:
        return None
    if _involves_other_processes(device):
        return _own_shards(array.shape, array.dtype, device, is_weak=False)
    values = np.empty(array.shape, array.dtype)

    def finish() -> Any:
        _warn_if_narrowed([values], array.dtype)
        return jax.device_put(values, device)

    return numpy.target_of(values, finish, replaces=True)


def _involves_other_processes(device: Any) -> bool:
    return isinstance(device, jax.sharding.Sharding) and not device.is_fully_addressable


def _own_shards(shape: Shape, dtype: DType, sharding: Any, *, is_weak: bool) -> ReadTarget:
    """`jax.device_put` would want the whole array here, and send it to the other processes to compare."""
    boxes = dict.fromkeys(
        meshes.box_of(index, shape) for index in sharding.addressable_devices_indices_map(shape).values()
    )
    values = {box: np.empty(box.shape, dtype) for box in boxes}
    if not values and "dtype" not in inspect.signature(jax.make_array_from_single_device_arrays).parameters:
        raise DoesNotFit("it lies on none of this process's devices, which needs a newer JAX")

    def finish() -> Any:
        _warn_if_narrowed(values.values(), dtype)
        if not values:
            narrow = jax.dtypes.canonicalize_dtype(dtype)
            return jax.make_array_from_single_device_arrays(shape, sharding, [], dtype=narrow)
        if is_weak:
            with meshes.without_current_mesh(), jax.transfer_guard("allow"):
                return jax.jit(_identity, out_shardings=sharding)(next(iter(values.values())).item())
        return jax.make_array_from_callback(shape, sharding, lambda index: values[meshes.box_of(index or (), shape)])

    if not math.prod(shape):
        return numpy.target_of(np.empty(shape, dtype), finish, replaces=True)
    held = pieces.host_pieces(values, dtype, shape)
    return ReadTarget(Array(dtype, shape, held, "jax"), held[0], finish, replaces=True)


def _identity(value: Any) -> Any:
    return value


def _warn_if_narrowed(parts: Iterable[NDArray], dtype: DType) -> None:
    if (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        with np.errstate(over="ignore"):
            is_exact = all(np.array_equal(part.astype(narrow), part, equal_nan=True) for part in parts)
        if not is_exact:
            warn(f"JAX narrowed a {dtypes.name_of(dtype)} array and changed its values. Set jax_enable_x64.")
