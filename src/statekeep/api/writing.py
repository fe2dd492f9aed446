"""`save` and `convert`."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import numpy as np

from statekeep import formats
from statekeep.api import options, staging
from statekeep.api.staging import stager
from statekeep.distributed.group import Group
from statekeep.distributed.saving import FolderSave
from statekeep.errors import FormatError
from statekeep.formats.base import Destination
from statekeep.formats.native import folder as folders
from statekeep.formats.opening import open_snapshot
from statekeep.frameworks.capture import capture
from statekeep.state import dtypes, memory, selection
from statekeep.state import tree as trees
from statekeep.state.selection import Filter, Patterns, Rename
from statekeep.state.tree import Snapshot
from statekeep.storage import Location, Path, Place, locate
from statekeep.storage.base import exists_error


def save(
    state: object,
    dest: Location,
    *,
    format: str | None = None,
    overwrite: bool = True,
    read_only: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    compression: bool = False,
    metadata: Mapping[str, Any] | None = None,
    shard_size: int | str | None = None,
    background: bool = False,
    group: object = None,
    writers: Iterable[int] | None = None,
    timeout: float | timedelta | None = None,
) -> Future[None] | None:
    """Write `state` to a path, a URL or a binary file object, atomically and durably.

    It writes one file. With `group`, or a `dest` that ends in a slash or is a folder checkpoint already, it
    writes a folder. With `background=True` it returns a future once the state is copied.
    """
    ranks = Group.of(group, timeout)
    chosen = options.writer_ranks(writers, ranks)
    if timeout is not None and ranks.is_local:
        raise ValueError("timeout needs a group.")
    place, own_file = options.place_for(dest, ranks)
    if own_file and chosen is not None and ranks.rank not in chosen:
        return staging.finished() if background else None
    joint = not ranks.is_local and not own_file
    target = Destination(place, overwrite, read_only, compression, options.byte_count(shard_size))
    row = formats.for_writing(target, format or ("statekeep" if joint and shard_size is None else None))
    notes = options.copied_metadata(metadata)
    formats.check_metadata(row, notes, target)

    def snapshot() -> Snapshot:
        taken = capture(state, Filter(include, exclude), ranks.rank if joint else None)
        taken.metadata = notes
        return taken if joint else whole(selection.for_rank(taken, 0) if own_file else taken)

    if joint or _is_folder(place, row):
        if row.name != "statekeep":
            raise FormatError(
                f"{place}: a group writes only the statekeep format. Put {{rank}} in the name for a file each."
            )
        job = FolderSave(ranks if joint else Group(), target, chosen if joint else None)
        if background and joint:
            ranks.check_threads()
        return save_folder(job, snapshot, background=background)
    if not background:
        stager.wait()  # An earlier save of this path must not land after this one.
        _check_free(target)
        with memory.gc_paused():
            formats.write(row, snapshot(), target)
        return None
    with stager.lock:
        stager.settle()
        _check_free(target)
        copy = stager.copy(snapshot())
        return stager.submit(lambda: formats.write(row, copy, target))


def whole(snapshot: Snapshot) -> Snapshot:
    for name, leaf in trees.leaves(snapshot.tree).items():
        if getattr(leaf, "shard", None) is not None:
            raise options.sharded_error(name)
    return snapshot


def _is_folder(place: Place, row: formats.Format) -> bool:
    if row.name != "statekeep" or not isinstance(place, Path):
        return False
    return place.spelled_as_folder or (place.kind() == "folder" and folders.is_checkpoint(place, place.names()))


def _check_free(dest: Destination) -> None:
    """Fail before the work is done. The commit itself is what leaves no race."""
    if not dest.overwrite and not dest.shard_size and isinstance(dest.place, Path) and dest.place.kind():
        raise exists_error(dest.place)


def save_folder(
    job: FolderSave,
    snapshot: Callable[[], Snapshot],
    *,
    background: bool,
    then: Callable[[], None] = lambda: None,
) -> staging.Write | None:
    """`then` runs once the folder is durable."""
    if not background:
        stager.wait()
        share = job.plan(snapshot)
        job.write(lambda: share)
        then()
        return None

    def settled_snapshot() -> Snapshot:
        stager.settle()  # Inside the plan, so that the other ranks hear of an error.
        return snapshot()

    with stager.lock:
        stager.wait()
        share = job.plan(settled_snapshot)
        try:
            copy = stager.copy(share)
        except BaseException as error:
            job.fail(error)
            raise
        job.detach()
        return stager.submit(lambda: (job.write(lambda: copy), then()))  # type: ignore[func-returns-value]


def convert(
    source: Location,
    dest: Location,
    *,
    format: str | None = None,
    root: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    rename: Rename = None,
    dtype: object = None,
    compression: bool = False,
    shard_size: int | str | None = None,
    overwrite: bool = False,
    decryption_key: bytes | str | None = None,
) -> None:
    """Copy a checkpoint from any format to any writable one, a block at a time.

    `dtype` casts the floating-point arrays, except those with no dimensions, which are counters and rates.
    """
    target = Destination(locate(dest), overwrite, False, compression, options.byte_count(shard_size))
    row = formats.for_writing(target, format)
    wanted = None if dtype is None else _float_dtype(dtype)
    _check_free(target)
    stager.wait()
    keep = Filter(include, exclude)
    with open_snapshot(locate(source), key=options.key_bytes(decryption_key)) as stored:
        stored.check()
        snapshot = selection.select(stored if root else selection.without_run(stored), root, keep, rename)
        keep.warn_of_unused()
        snapshot = dataclasses.replace(snapshot, metadata=formats.held_metadata(row, snapshot.metadata))
        if wanted is not None:
            snapshot.tree = trees.map_arrays(
                snapshot.tree, lambda a: a.cast(wanted) if a.shape and dtypes.is_float(a.dtype) else a
            )
        if _is_folder(target.place, row):
            save_folder(FolderSave(Group(), target), lambda: snapshot, background=False)
        else:
            formats.write(row, snapshot, target)


def _float_dtype(dtype: Any) -> dtypes.DType:
    try:
        found = dtypes.parse(str(dtype).removeprefix("torch."))
    except ValueError:
        try:
            found = np.dtype(dtype)
        except TypeError:
            found = dtypes.UINT8
    if not dtypes.is_float(found):
        raise ValueError(f"dtype must be a floating-point type, such as float16, bfloat16 or float32, not {dtype!r}.")
    return found
