"""A run's arguments, once they have been checked."""

import dataclasses
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from statekeep.run.nan_alarm import OnNan
from statekeep.run.retention import Keep
from statekeep.run.step import Step
from statekeep.snapshot.renaming import Rename
from statekeep.snapshot.selection import NameFilter
from statekeep.storage.base import Path


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """`Run` says what each means."""

    folder: Path
    every: int | timedelta | None
    keep: Keep
    resume: str | int | bool
    name: str
    background: bool
    signals: tuple[int, ...]
    name_filter: NameFilter
    compression: bool
    link_unchanged: bool
    group: object
    writers: Iterable[int] | None
    timeout: float | timedelta | None
    on_nan: OnNan
    on_save: Callable[[Step], object] | None
    strict: bool = True
    rename: Rename = None
    start_from: Path | None = None
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    time_limit: timedelta | None = None
