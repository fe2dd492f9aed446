"""Keys in S3, Google Cloud Storage and Azure, through obstore. There is no rename here, and no lock."""

import contextlib
import datetime
import errno
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import IO, Any, Literal, cast

from statekeep.errors import CheckpointError, ReplacedError, require
from statekeep.runtime import copying, threads
from statekeep.storage.base import DAY, Path, exists_error
from statekeep.storage.files import ForwardStream, Reader, Writer

CONDITIONAL_LIMIT = 64 << 20
"""A conditional upload is one request held in memory, so it may be no larger than this."""

_SCHEMES = ("s3", "gs", "az")
_PART = 8 << 20
_MOST_PARTS = 9_000  # S3 allows 10,000.
_READ = 16 << 20
_RETRIES = {"max_retries": 15, "retry_timeout": datetime.timedelta(minutes=3)}
_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT")
_SECRET = re.compile("KEY|SECRET|TOKEN|PASSWORD|SAS|SERVICE_ACCOUNT")
_stores: dict[tuple[str, tuple[tuple[str, str], ...]], Any] = {}
_owner: int | None = None


def _store(bucket: str) -> Any:
    """A client for the bucket, kept for its connections while the environment stays the same."""
    global _owner
    _owner = _owner or os.getpid()
    if _owner != os.getpid():  # obstore's threads are gone in a forked child, and a call would hang.
        raise CheckpointError(
            f"{bucket} cannot be reached from a process forked after its parent used a bucket. "
            'Start the process with the "spawn" method.'
        )
    key = (bucket, tuple(sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))))
    if key not in _stores:
        _stores[key] = require("obstore.store", extra="buckets", purpose=bucket).from_url(bucket, retry_config=_RETRIES)
    return _stores[key]


def _scrubbed(text: str) -> str:
    """The gist of a store's error, without anything that could be a credential."""
    text = text.partition("Debug source")[0]
    text, _, body = text.partition("<?xml") if "<?xml" in text else text.partition("<Error")
    text += " ".join(re.findall(r"<Code>(\w+)</Code>", body))
    text = re.sub(r"(://)[^/\s@]*@|\?[^\s)]+", r"\1", text)
    for name, value in os.environ.items():
        if name.startswith(_SETTINGS) and _SECRET.search(name) and len(value) > 3:
            text = text.replace(value, "***")
    return " ".join(text.split())


class _Changed(Exception):
    """The object is not the version that a conditional request named."""


class BucketPath(Path):
    parallel_requests = threads.REMOTE_THREADS

    def __init__(self, bucket: str, key: str) -> None:
        self.bucket = bucket
        self.spelled_as_folder = key.endswith("/")
        self.key = key.strip("/")
        self.name = self.key.rpartition("/")[2]

    @classmethod
    def parse(cls, url: str) -> "BucketPath":
        scheme, _, rest = url.partition("://")
        bucket, _, key = rest.partition("/")
        if scheme.lower() not in _SCHEMES:
            raise ValueError(f"{scheme}:// is not supported. Give a path, or an s3://, gs:// or az:// URL.")
        if not re.fullmatch(r"[\w.-]+", bucket) or "?" in key:
            raise ValueError(
                f"A URL must look like {scheme}://bucket/key. Credentials go in the store's environment variables."
            )
        return cls(f"{scheme.lower()}://{bucket}", key)

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}"

    @contextlib.contextmanager
    def request(self) -> Iterator[Any]:
        """Yields the client, and turns its errors into the standard ones."""
        errors = require("obstore.exceptions", extra="buckets", purpose=str(self))
        try:
            yield _store(self.bucket)
            return
        except (FileNotFoundError, errors.NotFoundError):
            failure: Exception = FileNotFoundError(errno.ENOENT, "No such key or bucket", str(self))
        except errors.AlreadyExistsError:
            failure = exists_error(self)
        except errors.PreconditionError:
            failure = _Changed()
        except (errors.PermissionDeniedError, errors.UnauthenticatedError) as error:
            failure = PermissionError(errno.EACCES, f"Check the credentials: {_scrubbed(str(error))}", str(self))
        except (errors.BaseError, OSError, ValueError) as error:
            failure = OSError(errno.EIO, _scrubbed(str(error)), str(self))
        raise failure from None  # The original may quote a signed request.

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.bucket, self.key.rpartition("/")[0])

    def _child(self, name: str) -> "BucketPath":
        return BucketPath(self.bucket, f"{self.key}/{name}")

    def _head(self) -> Any:
        with self.request() as store:
            return store.head(self.key)

    def kind(self) -> Literal["file", "folder"] | None:
        with contextlib.suppress(FileNotFoundError):
            if self.key and self._head():
                return "file"
        with self.request() as store:
            return "folder" if next(iter(store.list(self.key or None, chunk_size=1)), None) else None

    def open(self) -> Reader:
        return _BucketReader(self, self._head())

    def create(self, *, overwrite: bool = True, read_only: bool = False, atomic: bool = True) -> Writer:
        if read_only:
            raise ValueError(f"{self}: a bucket has no read-only files. Leave read_only out.")
        return _BucketWriter(self, overwrite)

    def names(self) -> list[str]:
        with self.request() as store:
            found = store.list_with_delimiter(self.key or None)
        paths = [*found["common_prefixes"], *(item["path"] for item in found["objects"])]
        return sorted({path.rpartition("/")[2] for path in paths if path != self.key})

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError), self.request() as store:
            store.delete(self.key)

    def compare_and_swap(self, update: Callable[[bytes | None], bytes], *, read_only: bool = False) -> None:
        sent = None
        for attempt in range(50):
            try:
                with self.request() as store:
                    found = store.get(self.key)
                    mode: Any = {key: found.meta[key] for key in ("e_tag", "version") if found.meta[key]}
                    old = bytes(found.bytes())
            except FileNotFoundError:
                old, mode = None, "create"
            if old is not None and old == sent:  # It landed, and only its answer was lost.
                return
            sent = update(old)
            with contextlib.suppress(_Changed, FileExistsError, FileNotFoundError):
                with self.request() as store:
                    store.put(self.key, sent, mode=mode)
                return
            time.sleep(random.SystemRandom().uniform(0, 0.02 * attempt))
        raise OSError(errno.EBUSY, "Other writers kept replacing it", str(self))

    def link_to(self, source: Path) -> bool:
        if not isinstance(source, BucketPath) or source.bucket != self.bucket:
            return False
        try:
            with self.request() as store:
                store.copy(source.key, self.key)
        except OSError:  # S3, for one, copies no more than 5 GB in a request.
            return False
        return True

    def create_marker(self) -> Callable[[], None]:
        self.write_bytes(b"")
        return lambda: None

    def is_abandoned(self) -> bool:
        try:
            return bool(time.time() - self._head()["last_modified"].timestamp() > DAY)
        except FileNotFoundError:
            return False


class _BucketReader(Reader):
    def __init__(self, path: BucketPath, meta: Any) -> None:
        self._path = path
        self._version = {"if_match": meta["e_tag"]} if meta["e_tag"] else {}
        self.name = str(path)
        self.size = meta["size"]

    def _read_into(self, offset: int, out: memoryview) -> int:
        options = {"range": (offset, offset + min(len(out), _READ)), **self._version}
        try:
            with self._path.request() as store:
                data = memoryview(store.get(self._path.key, options=options).bytes())
        except (_Changed, FileNotFoundError):
            raise ReplacedError.at(self.name) from None
        copying.copy(out[: len(data)], data)
        return len(data)


class _BucketWriter(Writer):
    """A multipart upload, which the store shows only once it is completed."""

    def __init__(self, path: BucketPath, overwrite: bool) -> None:
        self._path = path
        self._overwrite = overwrite
        self._part = _PART
        self._pending = bytearray()
        self._upload: Any = None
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
                f"{self._path}: a bucket can refuse to overwrite only files of up to {CONDITIONAL_LIMIT >> 20} MiB. "
                "Save a folder instead (end the URL with /), or pass overwrite=True with a new name."
            )

    def _write(self, data: memoryview) -> None:
        if self._upload is None and (not self._overwrite or len(self._pending) + len(data) < self._part):
            self._check_size(len(self._pending) + len(data))
            self._pending += data
            return
        with self._path.request() as store:
            if self._upload is None:
                obstore = require("obstore", extra="buckets", purpose=str(self._path))
                self._upload = obstore.open_writer(store, self._path.key, buffer_size=self._part, max_concurrency=6)
                self._upload.write(bytes(self._pending))
            self._upload.write(bytes(data))  # It keeps what it is given, and our buffer is reused.

    def commit(self) -> None:
        with self._path.request() as store:
            if self._upload is not None:
                self._upload.close()
            else:
                mode = "overwrite" if self._overwrite else "create"
                store.put(self._path.key, bytes(self._pending), mode=mode, use_multipart=False)

    def abort(self, error: BaseException) -> None:
        self._upload = None
