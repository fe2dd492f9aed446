"""A run's arguments, once they have been checked."""

import dataclasses
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from statekeep.run.nan_alarm import OnNan
from statekeep.run.retention import Keep
from statekeep.run.schedule import Interval
from statekeep.run.step import Step
from statekeep.snapshot.renaming import Rename
from statekeep.snapshot.selection import NameFilter
from statekeep.storage.base import Path


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """`Run` says what each means. A trainer has only the first three, which a drill needs to know."""

    folder: Path
    signals: tuple[int, ...]
    resume: str | int | bool
    every: Interval = None
    local: str | None = None
    """An absolute path, which may hold `{rank}`."""
    keep: Keep = dataclasses.field(default_factory=Keep)
    name: str = ""
    background: bool = True
    name_filter: NameFilter = dataclasses.field(default_factory=NameFilter)
    compression: bool = False
    key: bytes | None = dataclasses.field(default=None, repr=False)
    link_unchanged: bool = False
    group: object = None
    writers: Iterable[int] | None = None
    timeout: float | timedelta | None = None
    on_nan: OnNan = "warn"
    on_save: Callable[[Step], object] | None = None
    strict: bool = True
    rename: Rename = None
    start_from: Path | None = None
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    time_limit: timedelta | None = None
