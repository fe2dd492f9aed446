"""What the functions that read share: opening one save on every rank, selecting from it, and a joint restore."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from statekeep.api import options
from statekeep.api.patching import against_the_target
from statekeep.distributed.group import Group
from statekeep.errors import ReplacedError, printable
from statekeep.formats.opening import open_snapshot
from statekeep.native.steps import without_run
from statekeep.objects import apply
from statekeep.objects.match import Match
from statekeep.objects.report import RestoreReport, report
from statekeep.runtime import threads
from statekeep.snapshot.renaming import Rename
from statekeep.snapshot.selection import NameFilter, select
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Place

T = TypeVar("T")

_TRIES = 12


class Selection(NamedTuple):
    """The arguments `root`, `include`, `exclude` and `rename`."""

    root: str | None
    name_filter: NameFilter
    rename: Rename = None

    def of(self, stored: Snapshot) -> Snapshot:
        """A run's own counters and generators are left out, unless `root` asks for them."""
        return select(stored if self.root else without_run(stored), self.root, self.name_filter, self.rename)


def restore_together(group: Group, match: Callable[[], Match]) -> tuple[Any, RestoreReport]:
    """No rank changes anything unless the checkpoint fits on all, and none updates its objects unless all could read.

    `match` raises if the checkpoint does not fit.
    """
    with group.together("match the checkpoint"):
        matched = match()
        if group.is_local:
            options.refuse_sharded_targets(matched.findings)
        matched = against_the_target(matched)
    with group.together("read the checkpoint"):
        apply.read_arrays(matched)
    return apply.update_objects(matched), report(matched)


def read_with(
    place: Place, group: Group, use: Callable[[Snapshot], T], *, verify: bool = True, key: bytes | None = None
) -> T:
    """Open the same save on every rank and use it. If another save replaces it meanwhile, start again."""
    for attempt in range(_TRIES):
        with contextlib.suppress(ReplacedError):
            return _read_once(place, group, use, verify, key)
        time.sleep(min(0.005 * 2.3**attempt, group.timeout / _TRIES) if group.size > 1 else 0)
    return _read_once(place, group, use, verify, key)


def _read_once(place: Place, group: Group, use: Callable[[Snapshot], T], verify: bool, key: bytes | None) -> T:
    with contextlib.ExitStack() as resources, threads.using(place.parallel_requests):
        with group.together("open the checkpoint") as exchange:
            opened: Snapshot | FileNotFoundError
            try:
                opened = resources.enter_context(open_snapshot(place, verify=verify, key=key))
            except FileNotFoundError as error:  # It is raised only if no rank finds the checkpoint.
                opened = error
            own = f"save {opened.identity}" if isinstance(opened, Snapshot) else "nothing"
            seen = exchange.gather((own, printable(place)), tuple[str, str]) or []
            for rank, (found, where) in enumerate(seen):
                if found != seen[0][0]:  # NFS shows each machine a folder's changes in its own time.
                    places = " and ".join(dict.fromkeys([seen[0][1], where]))
                    raise ReplacedError(f"Ranks 0 and {rank} see different things at {places}. Is it shared by all?")
        if isinstance(opened, FileNotFoundError):
            raise opened
        return use(opened)
