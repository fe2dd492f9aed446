"""Zip archives: members as pieces that check their CRC, and writing with aligned data."""

import contextlib
import errno
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO

from statekeep.errors import CorruptCheckpointError, FormatError, damaged, parsing, printable
from statekeep.formats.base import Source
from statekeep.formats.common.unread import tail, warn_of_unread
from statekeep.runtime import buffers
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot.arrays import Piece
from statekeep.storage.files import Reader

try:
    from zlib_ng.zlib_ng import crc32  # The `fast` extra. zlib's own takes longer than reading a cached file does.
except ImportError:
    from zlib import crc32

MAX_COMMENT = 0xFFFF

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_RECORD = 22
_MOST_DEFLATE = 1032
_ZIP64_FROM = 1 << 30


def archive_of(source: Source) -> "Archive | None":
    if source.archive is None and source.head[:4] in (b"PK\3\4", b"PK\5\6"):
        source.archive = Archive(source.reader, source.verify)
        source.archive.warn_of_other_bytes()
    return source.archive  # type: ignore[no-any-return]


class Archive:
    def __init__(self, reader: Reader, verify: bool) -> None:
        self.reader = reader
        try:
            with zipfile.ZipFile(reader.stream()) as directory:
                self._listed = directory.infolist()
                self.members = {info.filename: info for info in self._listed if not info.is_dir()}
                self.comment = directory.comment
        except (zipfile.BadZipFile, NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and error.errno != errno.EINVAL:
                raise
            raise damaged(reader.name, f"it is cut short, or its zip directory is broken ({error})") from None
        self.checksummed = any(info.CRC for info in self.members.values())  # PyTorch can leave them all 0.
        self._verify = verify and self.checksummed

    def warn_of_other_bytes(self) -> None:
        """Two saves to one open file leave two zips, of which every reader finds the last."""
        size, first = self.reader.size, min((info.header_offset for info in self._listed), default=0)
        last = self.reader.read(start := max(0, size - _END_RECORD - MAX_COMMENT - 1), size - start)
        end = start + last.rfind(b"PK\5\6") + _END_RECORD + len(self.comment)
        parts = [(f"{first:,} bytes", "before its zip, as when it was saved to twice")] if first > 0 else []
        hidden = [info for info in self._listed if self.members.get(info.filename, info) is not info]
        parts += [(info.filename, "an earlier member of this name") for info in hidden]
        warn_of_unread(self.reader.name, [*parts, *tail(size, end, "its zip")])

    def member(self, name: str) -> "Member":
        if name not in self.members:
            raise ValueError(f"its zip has no member {name}")
        return Member(self.reader, self.members[name], self._verify)


class Member:
    """One member's bytes. They are checked once a reader gets to the end of what it wants of them."""

    def __init__(self, reader: Reader, info: zipfile.ZipInfo, verify: bool) -> None:
        self._reader, self._info, self._verify = reader, info, verify
        self.size = info.file_size
        self.stored = info.compress_type == zipfile.ZIP_STORED
        if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError(
                f"{reader.name}: {printable(info.filename)} is encrypted or not deflated. Unzip and zip it again."
            )
        reader.check_range(info.header_offset, _LOCAL_HEADER.size + info.compress_size)
        if self.size > info.compress_size * (1 if self.stored else _MOST_DEFLATE):
            raise ValueError(f"{info.filename} declares more bytes than it can hold")
        self._start: int | None = None
        self._lock = threading.Lock()
        self._inflater: _Inflater | None = None
        self._checked = self._crc = 0

    @property
    def start(self) -> int:
        if self._start is None:
            header = self._reader.read(self._info.header_offset, _LOCAL_HEADER.size)
            magic, name_size, extra_size = _LOCAL_HEADER.unpack(header)
            if magic != b"PK\3\4":
                raise self._damage("has no header")
            self._start = self._info.header_offset + len(header) + name_size + extra_size
        return self._start

    def _damage(self, problem: str) -> CorruptCheckpointError:
        return damaged(self._reader.name, f"its member {self._info.filename} {problem}")

    def piece(self, end: int | None = None) -> Piece:
        """`end` is where the piece's reader will stop."""
        return _MemberPiece(self, self.size if end is None else end)

    def read(self, offset: int = 0, size: int | None = None) -> bytearray:
        data = bytearray(self.size - offset if size is None else size)
        self.read_into(offset, memoryview(data), self.size)
        self._inflater = None
        return data

    def read_into(self, offset: int, out: memoryview, end: int) -> None:
        if offset + len(out) > self.size:
            raise self._damage("is too short")
        with self._lock, parsing(f"{self._reader.name}: {printable(self._info.filename)}"):
            self._catch_up(offset)
            self._fetch(offset, out)
            if self._verify and offset + len(out) >= end:
                self._catch_up(self.size)
                if self._crc != self._info.CRC:
                    raise self._damage("does not match its CRC")

    def _catch_up(self, offset: int) -> None:
        while self._verify and self._checked < offset:
            with buffers.scratch(min(BLOCK, offset - self._checked)) as block:
                self._fetch(self._checked, block)

    def _fetch(self, offset: int, out: memoryview) -> None:
        if self.stored and self._verify and offset == self._checked and len(out) <= BLOCK:
            self._reader.read_and_observe(self.start + offset, out, self._add_to_crc)
            return
        if self.stored:
            self._reader.read_into(self.start + offset, out)
        else:
            inflater, self._inflater = self._inflater, None
            if inflater is None or inflater.position > offset:
                inflater = _Inflater(self._reader, self.start, self._info.compress_size)
            inflater.read_into(offset, out)
            self._inflater = inflater if inflater.position < self.size else None
        if self._verify and offset <= self._checked < offset + len(out):
            self._add_to_crc(out[self._checked - offset :])

    def _add_to_crc(self, data: memoryview) -> None:
        self._crc, self._checked = crc32(data, self._crc), self._checked + len(data)


class _MemberPiece(Piece):
    __slots__ = ("_end", "_member")

    def __init__(self, member: Member, end: int) -> None:
        self.box, self._member, self._end = None, member, end

    @property
    def read_queue(self) -> object:
        return self._member

    def read_into(self, offset: int, out: memoryview) -> None:
        self._member.read_into(offset, out, self._end)


class _Inflater:
    def __init__(self, reader: Reader, start: int, size: int) -> None:
        self._reader, self._next, self._end = reader, start, start + size
        self._zlib = zlib.decompressobj(-zlib.MAX_WBITS)
        self.position = 0

    def _take(self, most: int) -> bytes:
        while True:
            source = self._zlib.unconsumed_tail
            if not source and (size := min(max(4096, min(most, 1 << 20)), self._end - self._next)):
                source = bytes(self._reader.read(self._next, size))
                self._next += size
            if data := self._zlib.decompress(source, min(most, BLOCK)):
                self.position += len(data)
                return data
            if self._zlib.eof or not source:
                raise EOFError("it inflates to less than its declared size")

    def read_into(self, offset: int, out: memoryview) -> None:
        while self.position < offset:
            self._take(offset - self.position)
        while len(out):
            data = self._take(len(out))
            out[: len(data)] = data
            out = out[len(data) :]


class ZipWriter:
    def __init__(self, stream: IO[bytes], compress: bool, comment: bytes = b"") -> None:
        self._zip = zipfile.ZipFile(stream, "w")
        self._zip.comment = comment
        self._method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED

    def __enter__(self) -> "ZipWriter":
        return self

    def __exit__(self, _type: object, error: object, _traceback: object) -> None:
        if error is None:
            self._zip.close()
        else:
            self._zip.fp = None  # Nothing more may go to a stream that has failed.

    @contextlib.contextmanager
    def open(self, name: str, size: int) -> Iterator[IO[bytes]]:
        """`size` is an upper estimate. The data starts on a multiple of 64, so that it can be mapped."""
        info = zipfile.ZipInfo(name)
        info.compress_type, info.external_attr = self._method, 0o644 << 16
        large = size >= _ZIP64_FROM
        header = _LOCAL_HEADER.size + len(info.filename.encode()) + 4 + 20 * large
        padding = -(self._zip.start_dir + header) % 64
        info.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
        with self._zip.open(info, "w", force_zip64=large) as member:
            yield member

    def add(self, name: str, size: int, blocks: Iterable[bytes | memoryview]) -> None:
        with self.open(name, size) as member:
            for block in blocks:
                member.write(block)
