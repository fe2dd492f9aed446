"""Memory copies that let other threads run."""

import numpy as np

CHUNK = 512 << 10
"""Bytes that are handled twice, such as copied and then hashed, go in chunks of this size, which fit the L2 cache."""


def copy(out: memoryview, data: memoryview | bytes) -> None:
    if len(out) < 1 << 16:
        out[:] = data
    else:
        np.copyto(np.frombuffer(out, np.uint8), np.frombuffer(data, np.uint8))  # Releases the GIL.


def copy_in_chunks(out: memoryview, data: memoryview) -> None:
    """From memory to memory, the C library's way of copying short chunks is about a tenth faster."""
    if len(out) <= CHUNK:
        copy(out, data)
        return
    to, source, step = np.frombuffer(out, np.uint8), np.frombuffer(data, np.uint8), CHUNK // 2
    for at in range(0, len(to), step):
        to[at : at + step] = source[at : at + step]
