"""A key in a bucket as a path. There is no rename here, and no lock but a lease."""

import contextlib
import re
import time
from collections.abc import Callable
from typing import Literal

from statekeep.runtime import threads
from statekeep.storage.base import DAY, Lock, Path, Place, impatiently, no_guard
from statekeep.storage.bucket import lease
from statekeep.storage.bucket.client import Kind
from statekeep.storage.bucket.objects import Object, ObjectReader, ObjectWriter
from statekeep.storage.files import Reader, Writer

_SCHEMES = ("s3", "gs", "az")


class BucketPath(Path):
    parallel_requests = threads.REMOTE_THREADS
    is_remote = True

    def __init__(self, bucket: str, key: str) -> None:
        self.bucket, self.key = bucket, key.strip("/")
        self.spelled_as_folder = key.endswith("/")
        self.name = self.key.rpartition("/")[2]
        self._object = Object(bucket, self.key)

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
        return str(self._object)

    def device(self) -> str:
        return self.bucket

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.bucket, self.key.rpartition("/")[0])

    def _child(self, name: str) -> "BucketPath":
        return BucketPath(self.bucket, f"{self.key}/{name}")

    def kind(self) -> Literal["file", "folder"] | None:
        with contextlib.suppress(FileNotFoundError):
            if self.key and self._object.head():
                return "file"
        first = self._object.request(lambda store: next(iter(store.list(self.key or None, chunk_size=1)), None))
        return "folder" if first else None

    def open(self) -> Reader:
        return ObjectReader(self._object)

    def create(
        self, *, overwrite: bool = True, read_only: bool = False, atomic: bool = True, replaces: Place | None = None
    ) -> Writer:
        if read_only:
            raise ValueError(f"{self}: a bucket has no read-only files. Leave read_only out.")
        return ObjectWriter(self._object, overwrite=overwrite)

    def names(self) -> list[str]:
        found = self._object.request(lambda store: store.list_with_delimiter(self.key or None))
        paths = [*found["common_prefixes"], *(item["path"] for item in found["objects"])]
        return sorted({path.rpartition("/")[2] for path in paths if path != self.key})

    def remove(self) -> None:
        self._object.remove()

    def compare_and_swap(
        self, update: Callable[[bytes | None], bytes], *, read_only: bool = False, guard: Callable[[], None] = no_guard
    ) -> None:
        self._object.compare_and_swap(update, guard)

    def link_to(self, source: Path) -> bool:
        if not isinstance(source, BucketPath) or source.bucket != self.bucket:
            return False
        try:
            with impatiently():
                self._object.request(lambda store: store.copy(source.key, self.key), Kind.UPLOAD)
        except OSError:  # S3, for one, copies no more than 5 GB in a request.
            return False
        return True

    def create_marker(self) -> Callable[[], None]:
        self.write_bytes(b"")
        return lambda: None

    def modified(self) -> float:
        return float(self._object.head()["last_modified"].timestamp())

    def is_abandoned(self) -> bool:
        try:
            return time.time() - self.modified() > DAY
        except FileNotFoundError:
            return False

    def lock(self) -> Lock | None:
        return lease.acquire(self._object)
