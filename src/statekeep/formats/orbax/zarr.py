"""The zarr arrays that Orbax writes, in versions 2 and 3.

A chunk is a device's whole shard, and may have gigabytes. tensorstore decodes one whole, so they are streamed here.
"""

import dataclasses
import itertools
import json
import math
import struct
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from statekeep.errors import FormatError, damaged, parsing, printable, require
from statekeep.formats.common.pieces import Window
from statekeep.formats.orbax.stores import Store
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, NumpyPiece, Piece, check_shape
from statekeep.snapshot.boxes import Box, Shape
from statekeep.snapshot.dtypes import DType
from statekeep.storage.files import Reader

_MOST_ZSTD = 1 << 15
"""A block of 128 KiB takes at least four bytes."""
_ABSENT = (1 << 64) - 1


@dataclasses.dataclass
class _Layout:
    dtype: DType
    shape: Shape
    stored: Shape
    """The shape of what one key holds."""
    chunk: Shape
    is_zstd: bool
    key: Callable[[Shape], str]
    has_index: bool = False
    """Whether a key holds several chunks, and then a table of where they are."""
    has_fill_value: bool = False


class _Unknown(Exception):
    """A setting that Orbax is not known to write."""


def read(store: Store, name: str, *, kind: str, omitted: list[str] | None) -> Array:
    """`omitted` is given if the writer left out chunks of zeros, and gets the name if one is missing."""
    where = f"{store.folder}: {printable(name)}"
    try:
        layout = _layout(store, name)
    except _Unknown as error:
        raise FormatError(f"{where} is a zarr array with {error}. Restore it with Orbax.") from None
    pieces: list[Piece] = []
    for box, find in _chunks(store, name, layout):
        if omitted is not None and layout.has_fill_value and find() is None:
            pieces.append(NumpyPiece(np.broadcast_to(np.zeros((), layout.dtype), box.shape), box))
            omitted.append(name)
        else:
            chunk = _Chunk(find, math.prod(layout.chunk) * layout.dtype.itemsize, layout.is_zstd, where)
            # One that reaches past the array's edge is stored whole.
            pieces += Array(layout.dtype, layout.chunk, (chunk,)).part(Box.whole(box.shape)).pieces
            pieces[-1].box = box
    if len(pieces) == 1:
        pieces[0].box = None
    return Array(layout.dtype, layout.shape, pieces, kind)


def _layout(store: Store, name: str) -> _Layout:
    for file_name, parse in ((".zarray", _version_2), ("zarr.json", _version_3)):
        if (file := store.open(f"{name}/{file_name}")) is not None:
            fields = json.loads(file.read(0, file.size))
            if fields.get("fill_value") not in (None, 0, [0, 0]):
                raise _Unknown("a fill value")
            layout = dataclasses.replace(parse(fields), has_fill_value=fields.get("fill_value") is not None)
            for shape in (layout.shape, layout.stored, layout.chunk):
                check_shape(shape, layout.dtype)
            if any(whole % part for whole, part in zip(layout.stored, layout.chunk, strict=True)):
                raise ValueError(f"the chunks of {name} do not make up its shards")
            return layout
    raise ValueError(f"the array {name} is missing")


def _dtype(name: Any) -> DType:
    try:
        return dtypes.parse(dtypes.name_of(np.dtype(name)) if name[0] in "<|" else name)
    except (TypeError, ValueError, SyntaxError):
        raise _Unknown(f"the dtype {name}") from None


def _version_2(fields: dict[str, Any]) -> _Layout:
    codec = (fields["compressor"] or {}).get("id")
    if codec not in (None, "zstd"):
        raise _Unknown(f"the compressor {codec}")
    if fields["order"] != "C" or fields.get("filters"):
        raise _Unknown("filters or Fortran's order")
    chunk, separator = tuple(fields["chunks"]), fields.get("dimension_separator", ".")
    shape, dtype = tuple(fields["shape"]), _dtype(fields["dtype"])
    return _Layout(dtype, shape, chunk, chunk, bool(codec), lambda at: separator.join(map(str, at)) or "0")


def _version_3(fields: dict[str, Any]) -> _Layout:
    codecs, encoding = fields["codecs"], fields["chunk_key_encoding"]
    chunk = stored = tuple(fields["chunk_grid"]["configuration"]["chunk_shape"])
    if has_index := [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        sharding = codecs[0]["configuration"]
        index_codecs = [codec["name"] for codec in sharding["index_codecs"]]
        if index_codecs != ["bytes", "crc32c"] or sharding.get("index_location", "end") != "end":
            raise _Unknown("another kind of shard index")
        chunk, codecs = tuple(sharding["chunk_shape"]), sharding["codecs"]
    if (names := [codec["name"] for codec in codecs]) not in (["bytes"], ["bytes", "zstd"]):
        raise _Unknown(f"the codecs {names}")
    if codecs[0].get("configuration", {}).get("endian") == "big" or encoding["name"] != "default":
        raise _Unknown("another byte order or other keys")
    separator = encoding.get("configuration", {}).get("separator", "/")
    shape, dtype = tuple(fields["shape"]), _dtype(fields["data_type"])
    return _Layout(
        dtype, shape, stored, chunk, "zstd" in names, lambda at: separator.join(["c", *map(str, at)]), has_index
    )


def _chunks(store: Store, name: str, layout: _Layout) -> Iterator[tuple[Box, Callable[[], Reader | None]]]:
    """Each one's box, and a function that finds its bytes."""
    counts = [-(-extent // step) for extent, step in zip(layout.shape, layout.chunk, strict=True)]
    per_key = [whole // part for whole, part in zip(layout.stored, layout.chunk, strict=True)]
    if max([math.prod(counts), *counts]) > trees.MAX_ENTRIES:
        raise ValueError(f"{name} declares {math.prod(counts):,} chunks")

    def find(position: Shape) -> Reader | None:
        key = layout.key(tuple(at // count for at, count in zip(position, per_key, strict=True)))
        if (file := store.open(f"{name}/{key}")) is None or not layout.has_index:
            return file
        number = 0
        for at, count in zip(position, per_key, strict=True):
            number = number * count + at % count
        offset, size = struct.unpack_from("<QQ", _shard_index(file, math.prod(per_key)), 16 * number)
        return None if offset == _ABSENT else Window(file, offset, size)

    for position in itertools.product(*map(range, counts)):
        start = tuple(at * step for at, step in zip(position, layout.chunk, strict=True))
        shape = tuple(min(step, end - at) for at, step, end in zip(start, layout.chunk, layout.shape, strict=True))
        yield Box(start, shape), partial(find, position)


def _shard_index(file: Reader, count: int) -> bytes:
    crc32c = require("google_crc32c", extra="orbax", purpose=f"{file.name} is Orbax's, and checking it").value
    index = bytes(file.read(file.size - 16 * count - 4, 16 * count + 4))
    if crc32c(index[:-4]) != int.from_bytes(index[-4:], "little"):
        raise ValueError("the index of a shard does not match its CRC")
    return index


class _Chunk(Piece):
    """Its file and its decoder are held from the first read until the last byte is read."""

    __slots__ = ("_file", "_find", "_is_zstd", "_lock", "_size", "_stream", "_where")

    def __init__(self, find: Callable[[], Reader | None], size: int, is_zstd: bool, where: str) -> None:
        self.box, self._find, self._size, self._is_zstd, self._where = None, find, size, is_zstd, where
        self._lock = threading.Lock()
        self._file: Reader | None = None
        self._stream: Any = None

    @property
    def read_queue(self) -> object:
        return self

    def _found(self) -> Reader:
        if (file := self._find()) is None:
            raise ValueError("a chunk is missing")
        if self._size > file.size * _MOST_ZSTD if self._is_zstd else self._size != file.size:
            raise ValueError(f"a chunk of {self._size:,} bytes is stored in {file.size:,}")
        return file

    def check(self) -> None:
        with parsing(self._where):
            self._found()

    def read_into(self, offset: int, out: memoryview) -> None:
        import zstandard

        with self._lock, parsing(self._where):
            file, is_last = self._file or self._found(), offset + len(out) == self._size
            self._file = None if is_last else file
            if not self._is_zstd:
                file.read_into(offset, out)
                return
            stream, self._stream = self._stream, None
            if stream is None or stream.tell() > offset:
                stream = zstandard.ZstdDecompressor().stream_reader(file.stream(), read_across_frames=True)
            try:
                stream.seek(offset)
                while len(out) and (count := stream.readinto(out)):
                    out = out[count:]
                if len(out) or (is_last and stream.read(1)):
                    raise ValueError("a chunk does not decode to its declared size")
            except zstandard.ZstdError as error:
                raise damaged(self._where, f"a chunk does not decode ({error})") from None
            self._stream = None if is_last else stream
