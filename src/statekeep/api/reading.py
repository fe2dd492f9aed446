"""`load` and `restore`."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from statekeep.api import options
from statekeep.distributed.group import Group
from statekeep.errors import ReplacedError
from statekeep.formats.opening import open_snapshot
from statekeep.frameworks.building import Builder
from statekeep.frameworks.restoring import Restore, RestoreReport
from statekeep.state import memory, selection, transfer, workers
from statekeep.state import tree as trees
from statekeep.state.selection import Filter, Patterns, Rename
from statekeep.state.tree import Snapshot
from statekeep.storage import Location, Place

T = TypeVar("T")

_TRIES = 12


def load(
    source: Location,
    *,
    into: Literal["numpy", "torch", "jax"] | None = None,
    like: object = None,
    device: object = None,
    root: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    verify: bool = True,
    decryption_key: bytes | str | None = None,
    group: object = None,
) -> Any:
    """Return the state in a checkpoint of any format.

    Arrays come back as the kind that was saved, or as `into` says. With `like`, the result is a new tree with
    that template's classes, devices and sharding; the template is not changed.
    """
    if like is not None and (into or device is not None):
        raise ValueError("like decides the kind and device of each array, so leave into and device out.")
    if into == "numpy" and device is not None:
        raise ValueError("NumPy arrays have no device, so leave device out.")
    call = _Call(source, group, root, Filter(include, exclude), None, verify, decryption_key)
    if like is not None:
        return call.restore(like, strict=True, fresh=True)[0]

    def build(stored: Snapshot) -> Any:
        tree = call.select(stored).tree
        call.keep.warn_of_unused()
        kind = into
        if device is not None and not into and all(a.kind not in ("torch", "jax") for a in trees.arrays(tree)):
            kind = "jax" if type(device).__module__.startswith("jax") else "torch"
        stored.check()
        return built(tree, Builder(stored.source, kind, device, call.rank))

    return read_with(call.place, call.group, build, verify=verify, key=call.key)


def built(tree: trees.Node, builder: Builder) -> Any:
    with memory.gc_paused():
        builder.reserve(tree)
        transfer.fill(builder.jobs)
        return builder.value(tree)


def restore(
    target: object,
    source: Location,
    *,
    strict: bool = True,
    root: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    rename: Rename = None,
    verify: bool = True,
    decryption_key: bytes | str | None = None,
    group: object = None,
) -> RestoreReport:
    """Fill live objects in place, reading straight into their arrays.

    Names, shapes and dtypes are checked first, and a mismatch changes nothing. With `strict=False`, what fits
    is restored and the report lists the rest. Damage found on the way may leave the target partly filled.
    """
    call = _Call(source, group, root, Filter(include, exclude), rename, verify, decryption_key)
    return call.restore(target, strict=strict, fresh=False)[1]


class _Call:
    def __init__(
        self,
        source: Location,
        group: object,
        root: str | None,
        keep: Filter,
        rename: Rename,
        verify: bool,
        key: bytes | str | None,
    ) -> None:
        ranks = Group.of(group)
        self.place, own_file = options.place_for(source, ranks)
        self.group = Group() if own_file else ranks
        self.rank = None if self.group.is_local else ranks.rank
        self.keep, self.key = keep, options.key_bytes(key)
        self._root, self._rename, self._verify = root, rename, verify

    def select(self, stored: Snapshot) -> Snapshot:
        return selection.select(
            stored if self._root else selection.without_run(stored), self._root, self.keep, self._rename
        )

    def restore(self, target: object, *, strict: bool, fresh: bool) -> tuple[Any, RestoreReport]:
        def match(stored: Snapshot) -> Restore:
            snapshot = self.select(selection.for_rank(stored, self.group.rank))
            job = Restore(target, snapshot, self.keep, strict=strict, fresh=fresh)
            self.keep.warn_of_unused()
            return job

        def fill(stored: Snapshot) -> tuple[Any, RestoreReport]:
            return run_restore(self.group, lambda: match(stored))

        return read_with(self.place, self.group, fill, verify=self._verify, key=self.key)


def run_restore(group: Group, match: Callable[[], Restore]) -> tuple[Any, RestoreReport]:
    """No rank changes anything unless the checkpoint fits on all, and none commits unless all could read."""

    def checked() -> Restore:
        job = match()
        if job.sharded is not None and group.is_local:
            raise options.sharded_error(job.sharded)
        return job

    job = group.together("match the checkpoint", checked)
    group.together("read the checkpoint", job.read)
    return job.commit()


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
    opened: list[Snapshot] = []
    absent: list[FileNotFoundError] = []

    def offer() -> str | None:
        try:
            opened.append(resources.enter_context(open_snapshot(place, verify=verify, key=key)))
        except FileNotFoundError as error:
            absent.append(error)
            return None
        return opened[0].identity

    def decide(seen: list[str | None]) -> list[str | None]:
        for rank, identity in enumerate(seen):
            if identity != seen[0]:  # NFS shows each machine a folder's changes in its own time.
                raise ReplacedError(f"Ranks 0 and {rank} see different things at {place}. Is it shared by all?")
        return seen

    with contextlib.ExitStack() as resources, workers.using(place.threads):
        if group.exchange("open the checkpoint", offer, decide) is None:
            raise absent[0]
        return use(opened[0])
