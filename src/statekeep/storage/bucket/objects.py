"""One object in a bucket: reading it and writing it."""

import contextlib
import errno
import os
import queue
import random
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, TypeVar, cast

from statekeep.errors import CheckpointError, ReplacedError, require
from statekeep.runtime import copying, progress, threads
from statekeep.storage.base import impatiently, no_guard
from statekeep.storage.bucket.client import Changed, Kind, client_for
from statekeep.storage.files import ForwardStream, Reader, Writer

T = TypeVar("T")

CONDITIONAL_LIMIT = 64 << 20
"""A conditional upload is one request held in memory, so it may be no larger than this."""

_SMALL = 256 << 10
_PART = 8 << 20
_PARTS_AT_ONCE = 6
_MOST_PARTS = 9_000  # S3 allows 10,000.
_READ = 16 << 20
_UPLOAD_ID = "statekeepupload"
"""The metadata entry that tells which multipart upload made an object. Azure allows no hyphen in its name."""


class Object(NamedTuple):
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}"

    def request(self, call: Callable[[Any], T], kind: Kind = Kind.SMALL, guard: Callable[[], None] = no_guard) -> T:
        return client_for(self.bucket).request(str(self), call, kind, guard)

    def head(self) -> Any:
        return self.request(lambda store: store.head(self.key))

    def get(self) -> tuple[bytes | None, Any]:
        """Its bytes, if it exists, and the mode of a put that works only while it stays so."""

        def call(store: Any) -> tuple[bytes, Any]:
            found = store.get(self.key)
            version = {key: found.meta[key] for key in ("e_tag", "version") if found.meta[key]}
            return bytes(found.bytes()), version

        try:
            return self.request(call, Kind.DOWNLOAD)
        except FileNotFoundError:
            return None, "create"

    def put(self, data: bytes, mode: Any, guard: Callable[[], None] = no_guard) -> None:
        """A conditional put whose answer was lost fails when it is repeated, and has worked all the same."""
        tries = []

        def call(store: Any) -> None:
            tries.append(mode)
            store.put(self.key, data, mode=mode, use_multipart=False)

        try:
            self.request(call, Kind.SMALL if len(data) < _SMALL else Kind.UPLOAD, guard)
        except (Changed, FileExistsError):
            if len(tries) == 1 or self.get()[0] != data:
                raise

    def compare_and_swap(self, update: Callable[[bytes | None], bytes], guard: Callable[[], None] = no_guard) -> None:
        for attempt in range(50):
            old, mode = self.get()
            new = update(old)
            with contextlib.suppress(Changed, FileExistsError, FileNotFoundError):
                self.put(new, mode, guard)
                return
            threads.sleep(random.SystemRandom().uniform(0, 0.02 * attempt))
        raise OSError(errno.EBUSY, "Other writers kept replacing it", str(self))

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.request(lambda store: store.delete(self.key))


class ObjectReader(Reader):
    def __init__(self, source: Object) -> None:
        meta = source.head()
        self._source = source
        self._version = {"if_match": meta["e_tag"]} if meta["e_tag"] else {}
        self.name, self.size = str(source), meta["size"]

    def _read_into(self, offset: int, out: memoryview) -> int:
        options, key = {"range": (offset, offset + min(len(out), _READ)), **self._version}, self._source.key
        try:
            data = memoryview(
                self._source.request(lambda store: store.get(key, options=options).bytes(), Kind.DOWNLOAD)
            )
        except (Changed, FileNotFoundError):
            raise ReplacedError.at(self.name) from None
        copying.copy(out[: len(data)], data)
        return len(data)


class ObjectWriter(Writer):
    """One put for a small file, and otherwise a multipart upload, which the store shows only once it is completed."""

    def __init__(self, dest: Object, *, overwrite: bool) -> None:
        self._dest, self._overwrite = dest, overwrite
        self._upload_id = os.urandom(8).hex()
        self._part = _PART
        self._pending = bytearray()
        self._upload: _MultipartUpload | _UploadAtExit | None = None
        self._stream = ForwardStream(self._write)

    @property
    def stream(self) -> IO[bytes]:
        return cast("IO[bytes]", self._stream)

    def expect(self, size: int, *, exact: bool = True) -> None:
        self._part = max(_PART, -(-size // _MOST_PARTS))
        if exact:
            self._check_size(size)

    def _check_size(self, size: int) -> None:
        if not self._overwrite and size > CONDITIONAL_LIMIT:
            raise CheckpointError(
                f"{self._dest}: a bucket can refuse to overwrite only files of up to {CONDITIONAL_LIMIT >> 20} MiB. "
                "Save a folder instead (end the URL with /), or pass overwrite=True with a new name."
            )

    def _write(self, data: memoryview) -> None:
        size = len(self._pending) + len(data)
        if not self._overwrite or size < (self._part if self._upload is None else _SMALL):
            self._check_size(size)
            self._pending += data
            return
        self._upload = self._upload or _start_upload(self._dest, self._part, {_UPLOAD_ID: self._upload_id})
        self._upload.send(b"".join([self._pending, data]))  # A copy, since the caller's buffer is reused.
        self._pending.clear()

    def commit(self) -> None:
        if self._upload is None:
            self._dest.put(bytes(self._pending), "overwrite" if self._overwrite else "create")
            return
        self._upload.send(bytes(self._pending))
        try:
            self._upload.complete()
        except OSError:  # Completing it a second time, after a lost answer, is refused.
            if not self._has_landed():
                raise

    def _has_landed(self) -> bool:
        key = self._dest.key
        with impatiently(), contextlib.suppress(OSError):
            attributes = self._dest.request(lambda store: store.get(key, options={"head": True}).attributes)
            return bool(attributes.get(_UPLOAD_ID) == self._upload_id)
        return False

    def abort(self, error: BaseException) -> None:
        if self._upload is not None:
            self._upload.abort()


def _start_upload(dest: Object, part: int, attributes: dict[str, str]) -> "_MultipartUpload | _UploadAtExit":
    at_once = max(2, _PARTS_AT_ONCE * _PART // part)  # Large parts must not crowd each other past their time limit.
    try:
        return _MultipartUpload(dest, part, at_once, attributes)
    except RuntimeError:  # Python 3.12 starts no thread once the program is exiting.
        return _UploadAtExit(dest, part, at_once, attributes)


class _Aborted(Exception):
    pass


class _MultipartUpload:
    """obstore aborts an upload whose iterator raises, and its writer class cannot. So a thread runs `put` on one."""

    def __init__(self, dest: Object, part: int, at_once: int, attributes: dict[str, str]) -> None:
        self._chunks: queue.SimpleQueue[bytes | Exception | None] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._room.put(None)
        chunks, room = self._chunks, self._room

        def arriving() -> Iterator[bytes]:
            while (chunk := chunks.get()) is not None:
                if isinstance(chunk, Exception):
                    raise chunk
                room.put(None)
                yield chunk

        def put(store: Any) -> None:
            store.put(
                dest.key,
                arriving(),
                use_multipart=True,
                chunk_size=part,
                max_concurrency=at_once,
                attributes=attributes,
            )

        self._put = client_for(dest.bucket).start(str(dest), put, Kind.MULTIPART, needs_thread=True)

    def send(self, chunk: bytes) -> None:
        while not self._put.has_ended:
            threads.raise_if_cancelled()
            with contextlib.suppress(queue.Empty):
                self._room.get(timeout=0.05)
                self._chunks.put(chunk)
                progress.note_work()
                return
        self._put.result()

    def complete(self) -> None:
        self._chunks.put(None)
        self._put.result()

    def abort(self) -> None:
        self._chunks.put(_Aborted())
        self._put.wait(5)

    def __del__(self) -> None:
        self._chunks.put(_Aborted())


class _UploadAtExit:
    """A multipart upload that needs no thread, and cannot be aborted."""

    def __init__(self, dest: Object, part: int, at_once: int, attributes: dict[str, str]) -> None:
        self._dest = dest
        obstore = require("obstore", extra="buckets", purpose=str(dest))
        self._writer = self._call(
            lambda store: obstore.open_writer(
                store, dest.key, buffer_size=part, max_concurrency=at_once, attributes=attributes
            )
        )

    def _call(self, call: Callable[[Any], Any]) -> Any:
        return client_for(self._dest.bucket).start(str(self._dest), call, Kind.MULTIPART).result()

    def send(self, chunk: bytes) -> None:
        self._call(lambda _: self._writer.write(chunk))

    def complete(self) -> None:
        self._call(lambda _: self._writer.close())

    def abort(self) -> None:
        pass
