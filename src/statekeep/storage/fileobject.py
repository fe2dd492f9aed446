"""A caller's own file object as a place. Its atomicity and durability are the caller's to arrange."""

import errno
import io
import os
import shutil
import tempfile
import threading
from typing import IO, Any, Literal, cast

from statekeep.storage.base import Place
from statekeep.storage.files import ForwardStream, Reader, Writer


class FileObject(Place):
    def __init__(self, file: Any, label: str | None = None) -> None:
        if isinstance(file, io.TextIOBase):
            raise TypeError('The file object is in text mode. Open it with "rb" or "wb".')
        self._file = file
        label = label or getattr(file, "name", None)
        self._label = label if isinstance(label, str) else "the file object"
        self.name = os.path.basename(label) if isinstance(label, str) else ""

    def __str__(self) -> str:
        return self._label

    def device(self) -> int:
        return id(self._file)

    def kind(self) -> Literal["file"]:
        return "file"

    def open(self) -> Reader:
        return StreamReader(self._file, self._label)

    def create(
        self, *, overwrite: bool = True, read_only: bool = False, atomic: bool = True, replaces: Place | None = None
    ) -> Writer:
        if read_only:
            raise ValueError("read_only needs a path, not a file object.")
        return StreamWriter(self._file)


class StreamReader(Reader):
    """Reads from the file object's position to its end. One that cannot seek is spooled first."""

    def __init__(self, file: Any, name: str) -> None:
        self._spool: IO[bytes] | None = None
        if not (hasattr(file, "seekable") and file.seekable()):
            self._spool = tempfile.SpooledTemporaryFile(16 << 20)  # noqa: SIM115
            shutil.copyfileobj(file, self._spool)
            file = self._spool
            file.seek(0)
        self._file = file
        self._lock = threading.Lock()
        self._start = file.tell()
        file.seek(0, os.SEEK_END)
        self.size = file.tell() - self._start
        self.name = name

    def _read_into(self, offset: int, out: memoryview) -> int:
        with self._lock:
            self._file.seek(self._start + offset)
            data = self._file.read(min(len(out), 4 << 20))
        out[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if self._spool is not None:
            self._spool.close()


class StreamWriter(Writer):
    """Only ever appends: gzip files and files in append mode claim that they can seek, and cannot."""

    def __init__(self, file: Any, *, owned: bool = False) -> None:
        self._file = file
        self._owned = owned
        self._stream = ForwardStream(self._write)

    @property
    def stream(self) -> IO[bytes]:
        return cast("IO[bytes]", self._stream)

    def _write(self, data: memoryview) -> None:
        while len(data):
            count = self._file.write(bytes(data))  # A copy, since the object may keep what it is given.
            if not isinstance(self._file, io.RawIOBase):  # Only a raw file may take less than all.
                return
            if not count:
                raise BlockingIOError(errno.EAGAIN, "The file object takes no more bytes; make it blocking")
            data = data[count:]

    def commit(self) -> None:
        if self._owned:
            self._file.close()
        elif hasattr(self._file, "flush"):
            self._file.flush()

    def abort(self, error: BaseException) -> None:
        if self._owned:
            self._file.close()
