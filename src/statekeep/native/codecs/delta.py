"""The `delta` codec: a block as its difference from the base's. Numbers are compared as integers, so nothing rounds."""

import enum
import struct
from collections.abc import Callable

import numpy as np

from statekeep.native.codecs.base import Codec
from statekeep.native.codecs.planes import Planes
from statekeep.runtime import buffers
from statekeep.snapshot.dtypes import NDArray


class Coding(enum.IntEnum):
    """A block's first byte."""

    SAME = 0
    SPARSE = 1
    DENSE = 2
    ALONE = 3


_SPARSE_HEADER = struct.Struct("<IBI")
"""How many numbers changed, the width of a gap from one to the next, and the stored length of the gaps."""

_CHUNK = 256 << 10
_SAMPLE_RUNS, _SAMPLE_RUN = 16, 512
_MOSTLY_UNCHANGED = 0.25
_NEAR_THE_BEST = 1.05


class Delta(Codec):
    """Wherever `needs_base` says so, `decode` must find the base's block in `out`."""

    name = "delta"

    def max_encoded_size(self, size: int) -> int:
        return size + 1

    @staticmethod
    def needs_base(encoded: memoryview) -> bool:
        return encoded[0] != Coding.ALONE

    def encode(self, block: memoryview, out: memoryview, base: memoryview | None = None) -> int:
        new = np.frombuffer(block, f"<u{self.width}")
        old = None if base is None else np.frombuffer(base, new.dtype)
        candidates = [(Coding.ALONE, _planes(new))] if old is None else _candidates(new, old)
        coding, data = min(candidates, key=lambda pair: len(pair[1]))
        if len(data) > len(block):
            coding, data = Coding.ALONE, _planes(new)
        out[0], out[1 : 1 + len(data)] = coding, data
        return 1 + len(data)

    def decode(self, encoded: memoryview, out: memoryview) -> int:
        coding, data, values = Coding(encoded[0]), encoded[1:], np.frombuffer(out, f"<u{self.width}")
        if coding is Coding.ALONE:
            Planes(self.width).decode(data, out)
        elif coding is Coding.DENSE:
            values += _from_zigzag(_from_planes(data, len(values), self.width))
        elif coding is Coding.SPARSE:
            count, gap_width, length = _SPARSE_HEADER.unpack_from(data)
            if not 0 < count <= len(values) or gap_width not in (1, 2, 4):
                raise ValueError("a block has an impossible count of changes")
            data = data[_SPARSE_HEADER.size :]
            places = _from_planes(data[:length], count, gap_width).astype(np.intp)
            places[0] -= 1
            np.add.at(
                values, np.cumsum(places, out=places), _from_zigzag(_from_planes(data[length:], count, self.width))
            )
        return len(out)


def _candidates(new: NDArray, old: NDArray) -> list[tuple[Coding, bytes]]:
    """Each coding that may be the smallest. For a large block, a sample tells which those are."""
    samples = _sample(new), _sample(old)
    share = np.count_nonzero(samples[0] != samples[1]) / len(samples[0])
    codings: dict[Coding, Callable[[NDArray, NDArray], bytes]] = {
        Coding.SPARSE: lambda a, b: _sparse(a, b, share),
        Coding.ALONE: lambda a, _: _planes(a),
    }
    if share > _MOSTLY_UNCHANGED:
        codings[Coding.DENSE] = lambda a, b: _planes(_zigzag(a - b))
    if len(samples[0]) == len(new):
        found = {coding: encode(new, old) for coding, encode in codings.items()}
    else:
        found = {Coding.SPARSE: _sparse(new, old, share)} if share <= _MOSTLY_UNCHANGED else {}
        sizes = {coding: len(data) / len(new) for coding, data in found.items()}
        sizes |= {coding: len(codings[coding](*samples)) / len(samples[0]) for coding in codings if coding not in found}
        near = [coding for coding in codings if sizes[coding] <= _NEAR_THE_BEST * min(sizes.values())]
        found |= {coding: codings[coding](new, old) for coding in near if coding not in found}
    return [(coding if data else Coding.SAME, data) for coding, data in found.items()]


def _sample(values: NDArray) -> NDArray:
    if len(values) <= 2 * _SAMPLE_RUNS * _SAMPLE_RUN:
        return values
    return values[: len(values) - len(values) % _SAMPLE_RUNS].reshape(_SAMPLE_RUNS, -1)[:, :_SAMPLE_RUN].ravel()


def _sparse(new: NDArray, old: NDArray, share: float) -> bytes:
    """Empty if nothing has changed. `share` is about how much has."""
    step, count, last = _CHUNK // new.itemsize, 0, -1
    # NumPy searches a mask in another way once a tenth of it is set, and from a thirtieth on that way is the quicker.
    padding = min(step, len(new)) // 9 + 1 if 1 / 30 < share < 1 / 8 else 0
    with buffers.scratch(padding + step) as memory:
        mask, gaps, changes = np.frombuffer(memory, bool), [], []
        for at in range(0, len(new), step):
            a, b = new[at : at + step], old[at : at + step]
            np.not_equal(a, b, out=mask[: len(a)])
            mask[len(a) : len(a) + padding] = True
            if len(places := mask[: len(a) + padding].nonzero()[0][: -padding or None]):
                gaps.append(np.empty(len(places), "<u4"))
                np.subtract(places[1:], places[:-1], out=gaps[-1][1:], casting="unsafe")
                gaps[-1][0], last, count = at + places[0] - last, at + places[-1], count + len(places)
                changes.append(a.take(places, mode="clip") - b.take(places, mode="clip"))
    if not count:
        return b""
    narrow = np.concatenate(gaps, dtype=np.min_scalar_type(max(each.max() for each in gaps)), casting="unsafe")
    stored_gaps, stored_changes = _planes(narrow), _planes(_zigzag(np.concatenate(changes)))
    return b"".join([_SPARSE_HEADER.pack(count, narrow.itemsize, len(stored_gaps)), stored_gaps, stored_changes])


def _zigzag(differences: NDArray) -> NDArray:
    """0, -1, 1, -2 become 0, 1, 2, 3, so that a small step either way leaves the high bytes zero."""
    signed = differences.view(f"<i{differences.itemsize}")
    return ((signed << 1) ^ (signed >> (8 * signed.itemsize - 1))).view(differences.dtype)  # type: ignore[no-any-return]


def _from_zigzag(values: NDArray) -> NDArray:
    return (values >> 1) ^ -(values & 1)


def _planes(values: NDArray) -> bytes:
    with buffers.scratch(values.nbytes) as out:
        return bytes(out[: Planes(values.itemsize).encode(values.view(np.uint8).data, out)])


def _from_planes(data: memoryview, count: int, width: int) -> NDArray:
    values = np.empty(count, f"<u{width}")
    Planes(width).decode(data, values.view(np.uint8).data)
    return values
