"""Read the shards that this process holds of a JAX array."""

import math
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from statekeep.adapters.jax import fingerprints
from statekeep.adapters.jax.meshes import without_current_mesh
from statekeep.snapshot.arrays import Array, LivePiece, NumpyPiece
from statekeep.snapshot.boxes import Box, Index, Shape
from statekeep.snapshot.dtypes import DType, NDArray

_SAMPLE_BYTES = 1024
_LARGE_BYTES = 1 << 20


def is_on_host(array: Any) -> bool:
    return all(device.platform == "cpu" for device in array.sharding.device_set)


def pieces_of(shards: Mapping[Box, Any], dtype: DType, shape: Shape, *, on_host: bool) -> list[LivePiece]:
    """`shards` has a single-device array for each distinct box."""
    if on_host or not shards:
        return host_pieces({box: np.asarray(data) for box, data in shards.items()}, dtype, shape)
    if sum(box.size for box in shards) == math.prod(shape):
        return [DevicePiece(shards, dtype, shape, None)]
    return [DevicePiece({Box.whole(box.shape): data}, dtype, box.shape, box) for box, data in shards.items()]


def host_pieces(values: Mapping[Box, NDArray], dtype: DType, shape: Shape) -> list[LivePiece]:
    if not values:
        nothing = Box.whole((0,) * max(1, len(shape)))
        return [NumpyPiece(np.empty(nothing.shape, dtype), nothing)]
    return [NumpyPiece(part, None if box.shape == shape else box) for box, part in values.items()]


class DevicePiece(LivePiece):
    """Nothing leaves the device until it is read. It must be read before the array is donated."""

    __slots__ = ("_fetched", "_lock", "_shards")

    def __init__(self, shards: Mapping[Box, Any], dtype: DType, shape: Shape, box: Box | None) -> None:
        """The boxes of `shards` are within the piece, and fill it."""
        self._shards, self.dtype, self.shape, self.box = shards, dtype, shape, box
        self._lock = threading.Lock()
        self._fetched: list[Array] = []
        """A list, so that the piece's copies share it."""

    @property
    def is_on_device(self) -> bool:
        return True

    def start_fingerprint(self) -> Callable[[], bytes]:
        return fingerprints.start(self._shards, self.shape)

    def read_into(self, offset: int, out: memoryview) -> None:
        is_large = math.prod(self.shape) * self.dtype.itemsize >= _LARGE_BYTES
        if is_large and len(out) <= _SAMPLE_BYTES and not self._fetched:
            super().read_into(offset, out)
        else:
            self._fetch().read_into(offset, out)

    def _fetch(self) -> Array:
        """All at once, since JAX compiles a program for each shape of slice."""
        with self._lock:
            if not self._fetched:
                values = dict(zip(self._shards, jax.device_get([*self._shards.values()]), strict=True))
                self._fetched.append(Array(self.dtype, self.shape, host_pieces(values, self.dtype, self.shape)))
        return self._fetched[0]

    def get(self, index: Index, out: NDArray) -> None:
        wanted = Box(tuple(axis.start for axis in index[: out.ndim]), out.shape)
        with without_current_mesh(), jax.transfer_guard("allow"):
            for box, data in self._shards.items():
                if (shared := box.overlap(wanted)) is not None:
                    start = [axis.start for axis in shared.index_in(box)[: out.ndim]]
                    out[shared.index_in(wanted)] = jax.lax.dynamic_slice(data, start, shared.shape)
