"""Checkpoints that lie inside another file: in a zip, or in a compressed stream."""

import tempfile
from collections.abc import Iterable
from typing import IO

from statekeep.errors import printable
from statekeep.formats.base import Source
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.dtypes import UINT8
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.fileobject import FileObject


def spooled(source: Source, blocks: Iterable[bytes | memoryview]) -> IO[bytes]:
    """A temporary file of these bytes, which lasts as long as the source. Most formats are not read front to back."""
    spool = source.resources.enter_context(tempfile.SpooledTemporaryFile(2 * BLOCK))  # noqa: SIM115
    for block in blocks:
        spool.write(block)
    spool.seek(0)
    return spool


def member_file(source: Source, name: str) -> IO[bytes]:
    """A deflated member is checked as it is inflated. A stored one is read where it lies, unchecked."""
    member = source.archive.member(name)
    if member.stored:
        return source.reader.stream(member.start, member.size)
    return spooled(source, Array(UINT8, (member.size,), (member.piece(),)).blocks())


def open_file(source: Source, file: IO[bytes], name: str) -> Snapshot:
    """It is closed with the source."""
    return source.resources.enter_context(source.open_part(FileObject(file, f"{source.name}: {printable(name)}")))


def open_member(source: Source, name: str) -> Snapshot:
    """Its `check` also tests the zip's CRC."""
    member, snapshot = source.archive.member(name), open_file(source, member_file(source, name), name)
    own_check = snapshot.check

    def check() -> None:
        if member.stored:
            member.read(member.size, 0)
        own_check()

    snapshot.check, snapshot.checksummed = check, snapshot.checksummed or source.archive.checksummed
    return snapshot
