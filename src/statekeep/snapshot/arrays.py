"""Lazy arrays: a dtype, a shape, and pieces that know where the bytes are."""

import abc
import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from statekeep.runtime import buffers, copying, progress
from statekeep.runtime.buffers import BLOCK
from statekeep.runtime.devices import Device
from statekeep.snapshot import dtypes
from statekeep.snapshot.boxes import Box, Index, Shape
from statekeep.snapshot.dtypes import DType, NDArray

MAX_DIMENSIONS = 32


class Piece:
    """A box of an array, read as C-order little-endian bytes. `box` is None when it is the whole array."""

    __slots__ = ("box",)
    box: Box | None
    device: Device | None = None
    """Set for a `LivePiece` that is reached by `queue_get` and `queue_put`."""

    @property
    def read_queue(self) -> object:
        """None if any thread may read any part. Pieces with an equal queue are read by one thread, front to back."""
        return None

    @property
    def stored_strides(self) -> Shape | None:
        """In elements, where a file holds the array in another order than C's."""
        return None

    def read_into(self, offset: int, out: memoryview) -> None:
        raise NotImplementedError

    def read_temporary(self, offset: int, size: int) -> contextlib.AbstractContextManager[memoryview]:
        """Read up to a block into memory that is valid until the `with` block ends, for a caller with no buffer."""
        return _read_into_scratch(self.read_into, offset, size)

    def check(self) -> None:
        """Raise if the bytes are known not to be there. Called before much memory is taken for them."""

    @classmethod
    def read_many(cls, reads: "list[tuple[Any, memoryview]]") -> None:
        """Read many small pieces of this class whole. Pieces in files override it to join their reads."""
        for piece, out in reads:
            piece.read_into(0, out)


@contextlib.contextmanager
def _read_into_scratch(read: Callable[[int, memoryview], None], offset: int, size: int) -> Iterator[memoryview]:
    with buffers.scratch(size) as block:
        read(offset, block)
        yield block


class ManyPieces(Sequence[Piece]):
    """Pieces that can be searched by box faster than they can be listed."""

    @abc.abstractmethod
    def near(self, wanted: Box) -> Sequence[Piece]: ...


class Array:
    """An array whose bytes are read on demand. One `Array` at two places in a tree is a tie.

    `kind` is what it comes back as: a framework's name, such as "numpy"; "scalar" (a NumPy scalar); or "bytes".
    """

    __slots__ = ("dtype", "kind", "nbytes", "pieces", "shape")

    def __init__(self, dtype: DType, shape: Shape, pieces: Sequence[Piece], kind: str = "numpy") -> None:
        self.dtype = dtype
        self.shape = shape
        self.pieces = pieces
        self.kind = kind
        self.nbytes = math.prod(shape) * dtype.itemsize

    @classmethod
    def of(cls, values: NDArray, kind: str = "numpy") -> "Array":
        piece = NumpyPiece(values)
        return cls(piece.dtype, piece.shape, (piece,), kind)

    def __repr__(self) -> str:
        return f"Array({dtypes.name_of(self.dtype)}, {self.shape})"

    @property
    def boxes(self) -> tuple[Box, ...] | None:
        """Those that this process holds, if the rest of the array is in others. It may hold none."""
        is_listed = type(self.pieces) is tuple or not isinstance(self.pieces, ManyPieces)  # The first test is quicker.
        if not is_listed or not self.pieces or self.pieces[0].box is None:
            return None
        held = tuple(piece.box for piece in self.pieces if piece.box and piece.box.size)
        return None if sum(box.size for box in held) == math.prod(self.shape) else held

    def local_parts(self) -> "list[Array]":
        """What this process holds: the whole array, or each of its `boxes` as an array of its own."""
        return [self] if self.boxes is None else self.pieces_as_arrays()

    def pieces_as_arrays(self) -> "list[Array]":
        """Those that are not empty."""
        parts = []
        for piece in self.pieces:
            if (box := piece.box or Box.whole(self.shape)).size:
                parts.append(Array(self.dtype, box.shape, (placed(piece, None),), self.kind))
        return parts

    def read_into(self, offset: int, out: memoryview) -> None:
        """Read bytes of the whole array, however it is cut into pieces."""
        if not len(out):
            return
        if self.pieces[0].box is None:
            self.pieces[0].read_into(offset, out)
        else:
            read_by_boxes(Box.whole(self.shape), self.dtype, offset, out, self.gather)

    def pieces_in(self, wanted: Box | None) -> Sequence[Piece]:
        """The pieces that may hold a part of a box."""
        return self.pieces.near(wanted) if wanted and isinstance(self.pieces, ManyPieces) else self.pieces

    def gather(self, wanted: Box, out: NDArray) -> None:
        for piece in self.pieces_in(wanted):
            box = piece.box or Box.whole(self.shape)
            if (shared := box.overlap(wanted)) is not None:
                for low, high in block_ranges(*shared.range_in(box), self.dtype):
                    for part, values in read_overlap(piece, box, self.dtype, low, high, wanted):
                        out[part.index_in(wanted)] = values

    def blocks(self) -> Iterator[memoryview]:
        """The array's bytes in order, a few MiB of whole elements at a time, each valid until the next."""
        width = self.dtype.itemsize
        for low, high in block_ranges(0, self.nbytes // width, self.dtype):
            with self.read_temporary(low * width, (high - low) * width) as block:
                yield block
                progress.advance(len(block))

    def read_temporary(self, offset: int, size: int) -> contextlib.AbstractContextManager[memoryview]:
        """Up to a block, which nothing changes until the `with` block ends. The caller must not, either."""
        if self.pieces[0].box is None:
            return self.pieces[0].read_temporary(offset, size)
        return _read_into_scratch(self.read_into, offset, size)

    def check(self) -> None:
        """Raise if a large array's bytes are known not to be there. Call this before taking memory for it."""
        if self.nbytes > BLOCK:
            for piece in self.pieces:
                piece.check()

    def numpy(self) -> NDArray:
        self.check()
        values = np.empty(self.shape, self.dtype)
        out = bytes_of(values)
        for offset in range(0, self.nbytes, BLOCK):
            self.read_into(offset, out[offset : offset + BLOCK])
        return values

    def part(self, box: Box) -> "Array":
        """A box of it as an array of its own. Only that box needs to be among its pieces."""
        for piece in self.pieces_in(box):
            if (piece.box or Box.whole(self.shape)) == box:
                return Array(self.dtype, box.shape, (placed(piece, None),), self.kind)
        return Array(self.dtype, box.shape, (_Part(self, box),), self.kind)

    def cast(self, dtype: DType) -> "Array":
        """The same values in another dtype, converted as they are read."""
        return self if dtype == self.dtype else Array(dtype, self.shape, (_Cast(self, dtype),), self.kind)


class LivePiece(Piece):
    """A piece in memory, which can also be filled."""

    __slots__ = ("dtype", "shape")
    dtype: DType
    shape: Shape

    @property
    def memory(self) -> memoryview | None:
        """Its bytes, if they lie on the host as a file has them."""
        return None

    @property
    def is_on_device(self) -> bool:
        return False

    def start_fingerprint(self) -> Callable[[], bytes]:
        """For a piece on a device: start to hash its bytes there. Call the result to wait for the hash."""
        raise NotImplementedError

    def get(self, index: Index, out: NDArray) -> None:
        np.copyto(out, self.view()[index])

    def put(self, index: Index, values: NDArray) -> None:
        np.copyto(self.view()[index], values, casting="unsafe")

    def queue_get(self, index: Index, out: NDArray) -> None:
        """Inside its device's `queueing`. The host's memory is in use until the copy has been waited for."""
        raise NotImplementedError

    def queue_put(self, index: Index, values: NDArray) -> None:
        """As `queue_get`. The values have the piece's dtype."""
        raise NotImplementedError

    def view(self) -> NDArray:
        assert self.memory is not None
        return np.ndarray(self.shape, self.dtype, self.memory)

    def read_into(self, offset: int, out: memoryview) -> None:
        if (memory := self.memory) is not None:
            copying.copy_in_chunks(out, memory[offset : offset + len(out)])
        else:
            whole = Box.whole(self.shape)
            read_by_boxes(whole, self.dtype, offset, out, lambda box, to: self.get(box.index_in(whole), to))


class StagedPiece(LivePiece):
    """A copy at `offset` in a part of the staging buffer, which nothing changes until it has been written."""

    __slots__ = ("buffer", "memory", "offset")
    memory: memoryview

    def __init__(self, buffer: memoryview, offset: int, like: Array) -> None:
        self.buffer, self.offset, self.memory = buffer, offset, buffer[offset : offset + like.nbytes]
        self.dtype, self.shape, self.box = like.dtype, like.shape, None

    def read_into(self, offset: int, out: memoryview) -> None:
        copying.copy(out, self.memory[offset : offset + len(out)])

    def read_temporary(self, offset: int, size: int) -> contextlib.AbstractContextManager[memoryview]:
        return contextlib.nullcontext(self.memory[offset : offset + size])


class NumpyPiece(LivePiece):
    __slots__ = ("_values", "memory")
    memory: memoryview | None

    def __init__(self, values: NDArray, box: Box | None = None) -> None:
        self._values = values
        self.box = box
        self.dtype = dtypes.little(values.dtype)
        self.shape = values.shape
        self.memory = bytes_of(values) if values.flags.c_contiguous and self.dtype == values.dtype else None

    def view(self) -> NDArray:
        return self._values


def placed(piece: Piece, box: Box | None) -> Piece:
    """The same bytes as another box."""
    moved = copy.copy(piece)
    moved.box = box
    return moved


class _Part(Piece):
    __slots__ = ("_source", "_wanted")

    def __init__(self, source: Array, wanted: Box) -> None:
        self.box, self._source, self._wanted = None, source, wanted

    @property
    def read_queue(self) -> object:
        return self._source.pieces[0].read_queue

    def check(self) -> None:
        for piece in self._source.pieces_in(self._wanted):
            piece.check()

    def read_into(self, offset: int, out: memoryview) -> None:
        read_by_boxes(self._wanted, self._source.dtype, offset, out, self._source.gather)


class _Cast(Piece):
    __slots__ = ("_dtype", "_source")

    def __init__(self, source: Array, dtype: DType) -> None:
        self.box = None
        self._source = source
        self._dtype = dtype

    @property
    def read_queue(self) -> object:
        return next((piece.read_queue for piece in self._source.pieces if piece.read_queue is not None), None)

    def read_into(self, offset: int, out: memoryview) -> None:
        count = math.prod(self._source.shape)
        read_by_boxes(Box.whole((count,)), self._dtype, offset, out, self._convert)

    def _convert(self, box: Box, out: NDArray) -> None:
        dtype, first = self._source.dtype, box.start[0]
        for low, high in block_ranges(first, first + box.size, dtype):
            with buffers.scratch((high - low) * dtype.itemsize) as block, np.errstate(over="ignore"):
                self._source.read_into(low * dtype.itemsize, block)
                out[low - first : high - first] = converted(np.frombuffer(block, dtype), self._dtype)


def converted(values: NDArray, dtype: DType) -> NDArray:
    """`values` in a form that NumPy can assign to `dtype`: some of the small floats only meet in float32."""
    narrow = values.dtype != dtype and max(values.dtype.itemsize, dtype.itemsize) < 4
    return values.astype(np.float32) if narrow and dtypes.is_float(values.dtype) else values


def bytes_of(values: NDArray) -> memoryview:
    """The memory of a C-contiguous array of any dtype."""
    return values.reshape(-1).view(np.uint8).data


def check_shape(shape: Sequence[int], dtype: DType) -> Shape:
    """A shape from a file as a tuple; ValueError if no array can have it."""
    size = dtype.itemsize
    for extent in shape:
        if type(extent) is not int or extent < 0 or (size := size * (extent or 1)) >= 1 << 63:
            raise ValueError(f"impossible shape {list(shape[:MAX_DIMENSIONS])}")
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"a shape of {len(shape)} dimensions; the limit is {MAX_DIMENSIONS}")
    return tuple(shape)


def block_ranges(low: int, high: int, dtype: DType) -> Iterator[tuple[int, int]]:
    """Cut a range of elements at the edges of blocks."""
    step = max(1, BLOCK // dtype.itemsize)
    for edge in range(low - low % step, high, step):
        yield max(edge, low), min(edge + step, high)


def read_overlap(
    piece: Piece, box: Box, dtype: DType, low: int, high: int, wanted: Box
) -> Iterator[tuple[Box, NDArray]]:
    """Yield the parts of `wanted` among a piece's elements `low` to `high`. Reads nothing if there are none."""
    parts = [(part, at, shared) for part, at in box.split_range(low, high) if (shared := part.overlap(wanted))]
    if parts:
        with piece.read_temporary(low * dtype.itemsize, (high - low) * dtype.itemsize) as block:
            for part, at, shared in parts:
                values: NDArray = np.ndarray(part.shape, dtype, block, at * dtype.itemsize)
                yield shared, values[shared.index_in(part)]


def read_by_boxes(whole: Box, dtype: DType, offset: int, out: memoryview, read: Callable[[Box, NDArray], None]) -> None:
    """Serve a read of bytes from a source that can only give boxes of whole elements."""
    width = dtype.itemsize
    low, skipped = divmod(offset, width)
    high = -(-(offset + len(out)) // width)
    exact = (high - low) * width == len(out)
    buffer = out if exact else memoryview(bytearray((high - low) * width))
    for box, at in whole.split_range(low, high):
        read(box, np.ndarray(box.shape, dtype, buffer, at * width))
    if not exact:
        out[:] = buffer[skipped : skipped + len(out)]
