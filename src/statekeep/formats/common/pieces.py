"""Pieces that lie in files."""

import bisect
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from statekeep.errors import damaged, parsing
from statekeep.runtime import copying
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array, Piece, bytes_of, read_by_boxes
from statekeep.snapshot.boxes import Box, Shape
from statekeep.snapshot.dtypes import DType, NDArray
from statekeep.storage.files import Reader


class FilePiece(Piece):
    """Bytes that lie in a file just as they are wanted."""

    __slots__ = ("offset", "reader")

    def __init__(self, reader: Reader, offset: int) -> None:
        self.box = None
        self.reader = reader
        self.offset = offset

    def read_into(self, offset: int, out: memoryview) -> None:
        self.reader.read_into(self.offset + offset, out)

    @classmethod
    def read_many(cls, reads: list[tuple[Any, memoryview]]) -> None:
        by_reader: dict[Reader, list[tuple[int, memoryview]]] = {}
        for piece, out in reads:
            by_reader.setdefault(piece.reader, []).append((piece.offset, out))
        for reader, ranges in by_reader.items():
            reader.read_many(ranges)


class LazyPiece(Piece):
    """Values that must be decoded whole. They are held from the first read until the last byte is read."""

    __slots__ = ("_decode", "_lock", "_values", "_where")

    def __init__(self, decode: Callable[[], NDArray], where: str) -> None:
        self.box = None
        self._decode, self._where = decode, where
        self._values: memoryview | None = None
        self._lock = threading.Lock()

    @property
    def read_queue(self) -> object:
        return LazyPiece  # One queue for all, so that only one is in memory at a time.

    def read_into(self, offset: int, out: memoryview) -> None:
        with self._lock:
            if self._values is None:
                with parsing(self._where):
                    values = self._decode()
                    self._values = bytes_of(np.ascontiguousarray(values, dtypes.little(values.dtype)))
            copying.copy(out, self._values[offset : offset + len(out)])
            if offset + len(out) == len(self._values):
                self._values = None


class _StridedPiece(LazyPiece):
    __slots__ = ("_strides",)

    def __init__(self, decode: Callable[[], NDArray], where: str, strides: Shape) -> None:
        super().__init__(decode, where)
        self._strides = strides

    @property
    def stored_strides(self) -> Shape:
        return self._strides


class OffsetPiece(Piece):
    """Another piece's bytes from an offset on."""

    __slots__ = ("_inner", "_offset")

    def __init__(self, inner: Piece, offset: int, box: Box | None = None) -> None:
        self.box = box
        self._inner, self._offset = inner, offset

    @property
    def read_queue(self) -> object:
        return self._inner.read_queue

    def read_into(self, offset: int, out: memoryview) -> None:
        self._inner.read_into(self._offset + offset, out)


def c_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def view_of(
    raw: Piece,
    size: int,
    dtype: DType,
    shape: Shape,
    where: str,
    *,
    start: int = 0,
    strides: Shape | None = None,
    change: Callable[[NDArray], NDArray] | None = None,
    kind: str = "numpy",
) -> Array:
    """An array over `size` raw bytes, in either byte order. `start` and `strides` count elements."""
    packed = c_strides(shape)
    strides = packed if strides is None else strides
    if len(strides) != len(shape) or any(type(n) is not int or n < 0 for n in (start, *strides)):
        raise ValueError(f"an array has impossible strides {list(strides)} or offset {start}")
    plain = dtypes.little(dtype)
    if not math.prod(shape):
        return Array(plain, shape, (), kind)
    width = dtype.itemsize
    extent = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if (start + extent) * width > size:
        raise ValueError(f"an array of shape {shape} needs {(start + extent) * width:,} bytes and has {size:,}")
    piece = OffsetPiece(raw, start * width) if start else raw
    if any(n > 1 and a != b for n, a, b in zip(shape, strides, packed, strict=True)):
        check_expansion(math.prod(shape) * width, extent * width, where)
        flat = Array(dtype, (extent,), (piece,))
        byte_strides = [stride * width if n > 1 else 0 for n, stride in zip(shape, strides, strict=True)]
        piece = _StridedPiece(lambda: np.ndarray(shape, dtype, bytes_of(flat.numpy()), 0, byte_strides), where, strides)
    elif plain != dtype:
        piece = _Mapped(piece, plain, lambda values: values.view(dtype))
    return Array(plain, shape, (piece if change is None else _Mapped(piece, plain, change),), kind)


def check_expansion(size: int, stored: int, where: str) -> None:
    """Refuse an array that a few stored bytes would blow up to any size: expanded, sparse or unwritten."""
    if size > max(256 << 20, 1024 * stored):
        raise damaged(where, f"an array of {size:,} bytes is declared over only {stored:,} stored ones")


class _Mapped(Piece):
    """Another piece with a function applied to each element."""

    __slots__ = ("_change", "_dtype", "_inner")

    def __init__(self, inner: Piece, dtype: DType, change: Callable[[NDArray], NDArray]) -> None:
        self.box = None
        self._inner, self._dtype, self._change = inner, dtype, change

    @property
    def read_queue(self) -> object:
        return self._inner.read_queue

    def read_into(self, offset: int, out: memoryview) -> None:
        def read(box: Box, values: NDArray) -> None:
            self._inner.read_into(box.start[0] * self._dtype.itemsize, bytes_of(values))
            values[...] = self._change(values.copy())

        read_by_boxes(Box.whole((offset + len(out),)), self._dtype, offset, out, read)


class Window(Reader):
    """A range of a file, as a file."""

    def __init__(self, reader: Reader, start: int, size: int) -> None:
        reader.check_range(start, size)
        self._reader, self._start = reader, start
        self.name, self.size = reader.name, size

    def _read_into(self, offset: int, out: memoryview) -> int:
        self._reader.read_into(self._start + offset, out)
        return len(out)


class SegmentsPiece(Piece):
    """Bytes that lie in a file as several ranges, one after another."""

    __slots__ = ("_edges", "_offsets", "_reader")

    def __init__(self, reader: Reader, segments: list[tuple[int, int]]) -> None:
        self.box = None
        self._reader = reader
        self._offsets = [offset for offset, _ in segments]
        self._edges = [0, *itertools.accumulate(size for _, size in segments)]

    def read_into(self, offset: int, out: memoryview) -> None:
        while len(out):
            number = bisect.bisect_right(self._edges, offset) - 1
            size = min(len(out), self._edges[number + 1] - offset)
            self.read_segment(self._offsets[number], offset - self._edges[number], out[:size])
            offset, out = offset + size, out[size:]

    def read_segment(self, start: int, offset: int, out: memoryview) -> None:
        self._reader.read_into(start + offset, out)
