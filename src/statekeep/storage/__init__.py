"""Bytes to and from a place: a local path, a file object or a key in an object store."""

import os
import re
from typing import IO, Any, TypeAlias

from statekeep.storage.base import Path, Place, Reader, Writer, as_path
from statekeep.storage.fileobject import FileObject
from statekeep.storage.local import LocalPath

__all__ = ["Location", "Path", "Place", "Reader", "Writer", "as_path", "locate"]

Location: TypeAlias = str | os.PathLike[str] | IO[bytes]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def locate(where: Any) -> Place:
    """The place that a path, a URL or a binary file object stands for. Touches nothing."""
    if isinstance(where, Place):
        return where
    if isinstance(where, str | bytes | os.PathLike):
        text = os.fsdecode(where)
        if _URL.match(text):
            from statekeep.storage.bucket import BucketPath

            return BucketPath.parse(text)
        return LocalPath(os.path.expanduser(text))
    if hasattr(where, "read") or hasattr(where, "write"):
        return FileObject(where)
    raise TypeError(f"Expected a path, a URL or a binary file object, not a {type(where).__name__}.")
