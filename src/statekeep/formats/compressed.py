"""gzip, zlib, bzip2, xz and LZMA around a file of any other format."""

import bz2
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from statekeep.errors import FormatError
from statekeep.formats.base import Source
from statekeep.formats.common import inner
from statekeep.formats.common.unread import warn_of_unread
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot.tree import Snapshot

_LEAST_LIMIT, _MOST_GROWTH = 256 << 20, 1100
"""Deflate's own limit is 1,032 times."""

_CHUNK = 64 << 10
_LZMA = rb"\x5d\x00\x00"

_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b\x08|\x78[\x01\x5e\x9c\xda]": lambda: zlib.decompressobj(32 + zlib.MAX_WBITS),
    rb"BZh[1-9]": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\x00|" + _LZMA: lambda: lzma.LZMADecompressor(memlimit=1 << 30),
}
"""By how a stream starts."""


def _decompressor_for(head: bytes | bytearray) -> Any:
    return next((make() for start, make in _DECOMPRESSORS.items() if re.match(start, head)), None)


def recognises(source: Source) -> bool:
    return _decompressor_for(source.head) is not None


def read(source: Source) -> Snapshot:
    snapshot = inner.open_file(source, inner.spooled(source, _limited(source)), "unpacked")
    snapshot.checksummed |= not re.match(_LZMA, source.head)
    return snapshot


def _limited(source: Source) -> Iterator[bytes]:
    limit, total = max(_LEAST_LIMIT, _MOST_GROWTH * source.reader.size), 0
    for block in _unpacked(source):
        if (total := total + len(block)) > limit:
            raise FormatError(f"{source.name} unpacks to over {limit:,} bytes. If that is right, unpack it yourself.")
        yield block


def _unpacked(source: Source) -> Iterator[bytes]:
    """Streams may follow each other. The standard library's file classes would hide what follows the last."""
    reader, offset = source.reader, 0

    def chunk() -> bytearray:
        return reader.read(offset, min(_CHUNK, reader.size - offset))

    while (decompressor := _decompressor_for(chunk())) is not None:
        block = b""
        while not decompressor.eof:
            data = getattr(decompressor, "unconsumed_tail", b"")  # Only zlib hands back what it has not used yet.
            if not data and len(block) < BLOCK:
                if not (data := chunk()):
                    raise EOFError("it is cut short")
                offset += len(data)
            try:
                block = decompressor.decompress(data, BLOCK)
            except (OSError, lzma.LZMAError) as error:
                raise ValueError(f"it does not unpack ({error})") from None
            yield block
        offset -= len(decompressor.unused_data)
    if (rest := reader.size - offset) > _CHUNK or any(chunk()):  # Tapes and xz pad with zeros.
        warn_of_unread(source.name, [(f"{rest:,} bytes", "after the compressed data")])
