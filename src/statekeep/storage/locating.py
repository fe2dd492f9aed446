"""Tell which kind of storage a user's argument names."""

import os
import re
from typing import IO, Any, TypeAlias

from statekeep.storage import hub
from statekeep.storage.base import Path, Place
from statekeep.storage.bucket.path import BucketPath
from statekeep.storage.fileobject import FileObject
from statekeep.storage.local.path import LocalPath

Location: TypeAlias = str | os.PathLike[str] | IO[bytes]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


class StepLocation:
    """The base of the public `Step`."""

    step: int


def locate(where: Any) -> Place:
    """The place that a path, a URL or a binary file object stands for. Touches nothing."""
    if isinstance(where, Place):
        return where
    if isinstance(where, str | bytes | os.PathLike):
        path = _path(os.fsdecode(where))
        path.expected_step = where.step if isinstance(where, StepLocation) else None
        return path
    if hasattr(where, "read") or hasattr(where, "write"):
        return FileObject(where)
    raise TypeError(f"Expected a path, a URL or a binary file object, not a {type(where).__name__}.")


def _path(text: str) -> Path:
    if text.lower().startswith(hub.SCHEME):
        return hub.HubPath.parse(text)
    return BucketPath.parse(text) if _URL.match(text) else LocalPath(os.path.expanduser(text))
