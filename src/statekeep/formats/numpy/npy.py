"""NumPy's file of one array, or of several in a row, which is also Equinox's."""

import ast
import io
import math
import re
import struct
from collections.abc import Callable, Iterator

import numpy as np

from statekeep.formats.base import Source
from statekeep.formats.common.flat import FlatValue
from statekeep.formats.common.pickle import ndarrays, unpickler
from statekeep.formats.common.pickle.emitter import Emitter
from statekeep.formats.common.pickle.interpreter import Interpreter
from statekeep.formats.common.pieces import FilePiece, OffsetPiece, Window, c_strides, view_of
from statekeep.formats.common.unread import tail, warn_of_unread
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array, Piece, check_shape
from statekeep.snapshot.tree import Node, Snapshot

_MAGIC = b"\x93NUMPY"
_MAX_HEADER = 1 << 16


def recognises(source: Source) -> bool:
    return source.head.startswith(_MAGIC)


def read(source: Source) -> Snapshot:
    reader, offset, found = source.reader, 0, []
    while (rest := reader.size - offset) and _MAGIC.startswith(reader.read(offset, min(rest, len(_MAGIC)))):
        whole = FilePiece(reader, offset)
        raw, size = _parse(Window(reader, offset, rest).read, lambda _, piece=whole: piece, rest, source.name)  # type: ignore[misc]
        found.append(raw)
        offset += size
    warn_of_unread(source.name, tail(reader.size, offset, "its last array"))
    if len(found) == 1 and not source.place.name.endswith(".eqx"):
        return Snapshot(Interpreter(source.name, {}).tree(found[0]))
    return Snapshot(Interpreter(source.name, {}).tree(list(map(_as_jax_reads, found))))


def _as_jax_reads(raw: Node) -> Node:
    """NumPy stores bfloat16 as two opaque bytes."""
    is_opaque = type(raw) is Array and raw.dtype == np.dtype("V2")
    return Array(dtypes.parse("bfloat16"), raw.shape, raw.pieces) if is_opaque else raw


def parse(read: Callable[[int, int], bytearray], piece: Callable[[int], Piece], size: int, where: str) -> Node:
    """An array, or for text and objects what `Interpreter.tree` takes. `piece` is given the data's end."""
    found, end = _parse(read, piece, size, where)
    warn_of_unread(where, tail(size, end, "one of its arrays"))
    return found


def _parse(
    read: Callable[[int, int], bytearray], piece: Callable[[int], Piece], size: int, where: str
) -> tuple[Node, int]:
    """Also returns where it ends."""
    start = read(0, 12)
    if not start.startswith(_MAGIC) or start[6] not in (1, 2, 3):
        raise ValueError("an array does not start as a .npy file does")
    offset, length = (
        (10, *struct.unpack_from("<H", start, 8)) if start[6] == 1 else (12, *struct.unpack_from("<I", start, 8))
    )
    if length > _MAX_HEADER:
        raise ValueError(f"an array has a header of {length:,} bytes")
    text = read(offset, length).decode("utf-8" if start[6] == 3 else "latin1")
    try:
        header = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text).strip())  # Python 2 wrote 3L.
        dtype = np.lib.format.descr_to_dtype(header["descr"])
    except (SyntaxError, MemoryError, Warning):
        raise ValueError("an array's header does not parse") from None
    offset += length
    shape, fortran = check_shape(header["shape"], dtype), bool(header["fortran_order"])
    if dtype.hasobject:
        stream = io.BytesIO(read(offset, size - offset))
        return unpickler.load(stream, size), offset + stream.tell()
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > size - offset:
        raise ValueError(f"it is cut short: an array of shape {shape} has {size - offset:,} of {nbytes:,} bytes")
    if dtype.kind in "SU":
        return ndarrays.leaf(ndarrays.from_bytes(read(offset, nbytes), dtype, shape, fortran)), offset + nbytes
    dtypes.name_of(dtypes.little(dtype))
    strides = c_strides(shape[::-1])[::-1] if fortran else None
    data = OffsetPiece(piece(offset + nbytes), offset)
    return view_of(data, nbytes, dtype, shape, where, strides=strides), offset + nbytes


def encode(entry: FlatValue) -> tuple[int, Iterator[bytes | memoryview]]:
    """About how many bytes the entry takes as a .npy file, and the bytes."""
    array = Array.of(np.array(entry)) if isinstance(entry, str) else entry

    def blocks() -> Iterator[bytes | memoryview]:
        descr = np.lib.format.dtype_to_descr(array.dtype) if array else "|O"
        header = io.BytesIO()
        fields = {"descr": descr, "fortran_order": False, "shape": array.shape if array else ()}
        np.lib.format.write_array_header_1_0(header, fields)
        yield header.getvalue()
        if array is None:
            emitter = Emitter()
            emitter.numpy(None)
            yield from emitter.chunks()
        else:
            yield from array.blocks()

    return 512 + (array.nbytes if array else 0), blocks()
