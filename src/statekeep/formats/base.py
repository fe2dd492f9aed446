"""What a format's `read` and `write` are given."""

import contextlib
import dataclasses
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import msgspec

from statekeep.errors import CorruptCheckpointError, UnsupportedValueError, listing, printable
from statekeep.storage import Place, Reader, Writer

HEAD = 1024


@dataclasses.dataclass
class Source:
    """An open file. Anything more that a reader opens goes into `resources`, to close with the snapshot."""

    place: Place
    reader: Reader
    head: bytes
    """The first `HEAD` bytes."""
    verify: bool
    key: bytes | None
    resources: contextlib.ExitStack
    archive: Any = None
    """The zip directory, once one format has parsed it."""

    @property
    def name(self) -> str:
        return self.reader.name


@dataclasses.dataclass(frozen=True)
class Destination:
    place: Place
    overwrite: bool = True
    read_only: bool = False
    compression: bool = False
    shard_size: int | None = None

    def create(self, place: Place | None = None) -> Writer:
        return (place or self.place).create(overwrite=self.overwrite, read_only=self.read_only)


def damaged(where: str, problem: object) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{where} is damaged: {printable(problem)[:500].rstrip('.')}. Copy it again, or use an earlier checkpoint."
    )


def missing_shard(where: str, shard: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{where} needs the file {printable(shard)}, which is missing. "
        "Copy the whole folder, or use an earlier checkpoint."
    )


@contextlib.contextmanager
def parsing(where: str) -> Iterator[None]:
    """Report whatever trips a parser as damage. Parsers raise a plain ValueError that says what is wrong."""
    try:
        yield
    except (ValueError, EOFError, zlib.error, msgspec.DecodeError) as error:
        raise damaged(where, error) from error
    except (LookupError, TypeError, ArithmeticError, AttributeError, RecursionError, struct.error) as error:
        raise damaged(where, f"its structure is not what the format has ({error!r})") from error


def refuse(dest: Destination, format: str, problems: list[tuple[str, str]]) -> None:
    """Raise for the entries that a format cannot hold, if there are any."""
    if problems:
        raise UnsupportedValueError(
            f"{dest.place}: the {format} format cannot hold these entries; nothing was written.\n"
            f"{listing(problems)}\n"
            "Leave them out with exclude, or use the statekeep format, which holds them all."
        )
