"""A file's data as stretches with a checksum each, so that it can be checked without a key or a codec."""

import itertools
from typing import NamedTuple

from statekeep.errors import parsing
from statekeep.native.data_file import DataFile, StoredHeader
from statekeep.native.hashing import nth_hash
from statekeep.storage.files import Reader


class Span(NamedTuple):
    """Stored bytes under one checksum."""

    name: str
    offset: int
    length: int
    digest: bytes


def spans_of(reader: Reader, identity: str | None = None) -> tuple[str, list[Span]]:
    """A file's identity, and all its data in order."""
    header = StoredHeader(reader, identity)
    if header.shown is None:
        file, _ = DataFile.with_header(reader, header, True, None)
        blocks = ((name, *block) for name in file.tensors for block in file.stored_blocks(name))
        return header.identity, [Span(name, at, length, file.stored_hash(block)) for name, block, at, length in blocks]
    with parsing(reader.name):
        lengths, hashes = header.shown.lengths, bytes.fromhex(header.shown.hashes)
    rows = enumerate(zip(itertools.accumulate(lengths, initial=header.size), lengths, strict=False))
    return header.identity, [Span("its encrypted data", *place, nth_hash(hashes, number)) for number, place in rows]
