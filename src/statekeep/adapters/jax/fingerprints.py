"""Hash an array's bits on the devices that hold them.

Each element is mixed with its position, and the results are summed. So the hash is the same in whatever order the
device adds, and however the array is cut among devices.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from statekeep.adapters.jax.meshes import without_current_mesh
from statekeep.snapshot import dtypes
from statekeep.snapshot.boxes import Box, Shape

_SEEDS = 0x243F6A88, 0x85A308D3
"""One for each 32 bits of the hash."""


def start(shards: Mapping[Box, Any], shape: Shape) -> Callable[[], bytes]:
    """`shards` are the single-device arrays that make up one of this shape. Call the result to wait for the hash."""
    strides = tuple(math.prod(shape[axis + 1 :]) % 2**32 for axis in range(len(shape)))
    with without_current_mesh(), jax.transfer_guard("allow"):
        sums = [
            _sums(data, np.uint32(sum(map(math.prod, zip(box.start, strides, strict=True))) % 2**32), strides)
            for box, data in shards.items()
        ]
    return lambda: np.sum(jax.device_get(sums), axis=0, dtype=np.uint32).tobytes()


@functools.partial(jax.jit, static_argnames="strides")
def _sums(data: Any, first: Any, strides: Shape) -> Any:
    position = jnp.broadcast_to(first, data.shape)
    for axis, stride in enumerate(strides):
        position += jax.lax.broadcasted_iota(np.uint32, data.shape, axis) * np.uint32(stride)
    sums = []
    for seed in _SEEDS:
        mixed = _mix(position + np.uint32(seed))
        for word in _words(data):
            mixed = _mix(mixed ^ word)
        sums.append(jnp.sum(mixed, dtype=np.uint32))
    return jnp.stack(sums)


def _mix(word: Any) -> Any:
    """MurmurHash3's finaliser. It is one to one, so a change to a single word always shows."""
    word = (word ^ (word >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return word ^ (word >> np.uint32(16))


def _words(data: Any) -> list[Any]:
    """Arrays of 32-bit words, of the same shape, that hold all of the elements' bits."""
    dtype = np.dtype(data.dtype)
    if dtype.kind == "c":
        return [*_words(data.real), *_words(data.imag)]
    if dtype.itemsize == 8:
        halves = jax.lax.bitcast_convert_type(data, np.uint32)
        return [halves[..., 0], halves[..., 1]]
    finfo: Any = ml_dtypes.finfo
    if dtype.itemsize == 1 and not (dtypes.is_float(dtype) and finfo(dtype).bits == 8):
        return _words(data.astype(np.float32))  # Some have fewer than 8 bits. This is exact for all.
    return [jax.lax.bitcast_convert_type(data, np.dtype(f"u{dtype.itemsize}")).astype(np.uint32)]
