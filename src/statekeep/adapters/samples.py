"""A quick hash of a sample of a value, to tell two batches or two sets of weights apart."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64

from statekeep.adapters import table as adapters
from statekeep.adapters.base import ArrayType, Refused
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.values import SCALARS

_MOST_PARTS = 64
_WINDOWS, _WINDOW_BYTES = 4, 512


def sample_hash(value: object, *, waits_for_devices: bool = False) -> int:
    """It is the same in any process. Of an object that is neither an array nor a container, only the class counts."""
    hasher = xxh3_64()
    waiting = collections.deque([value])
    for _ in range(_MOST_PARTS):
        if not waiting:
            break
        part = waiting.popleft()
        if type(part) in SCALARS or isinstance(part, str | bytes | np.generic):
            hasher.update(ascii(part[:_WINDOW_BYTES] if isinstance(part, str | bytes) else part).encode())
        elif (array_type := adapters.array_type(part)) is not None:
            if waits_for_devices or array_type.is_on_host(part):
                hasher.update(_sample_of_array(array_type, part))
        else:
            hasher.update(type(part).__name__.encode())
            waiting.extend(itertools.islice(_children(part), _MOST_PARTS // 4))
    return hasher.intdigest()


def spread_hash(sequence: Any, first: int = 0, *, waits_for_devices: bool = False) -> int:
    """Of items that are spread evenly over a sequence, from `first` on."""
    last = len(sequence) - 1
    indices = sorted(set(np.linspace(first, last, _MOST_PARTS, dtype=np.int64).tolist())) if first <= last else []
    hashes = [sample_hash(sequence[index], waits_for_devices=waits_for_devices) for index in indices]
    return xxh3_64(str(hashes).encode()).intdigest()


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if dataclasses.is_dataclass(value):
        return (getattr(value, field.name, None) for field in dataclasses.fields(value))
    return value if isinstance(value, list | tuple) else ()


def _sample_of_array(array_type: ArrayType, value: object) -> bytes:
    try:
        node = array_type.capture_node(value)
    except Refused:
        return b""
    arrays = [node] if type(node) is Array else trees.arrays(node)
    return b"".join(_windows_of(part) for array in arrays for part in array.local_parts())


def _windows_of(array: Array) -> bytes:
    is_small = array.nbytes <= _WINDOWS * _WINDOW_BYTES
    starts = [0] if is_small else [(array.nbytes - _WINDOW_BYTES) * i // (_WINDOWS - 1) for i in range(_WINDOWS)]
    windows = [bytearray(array.nbytes if is_small else _WINDOW_BYTES) for _ in starts]
    for start, window in zip(starts, windows, strict=True):
        array.read_into(start, memoryview(window))
    return b"".join([str(array.shape).encode(), *windows])
