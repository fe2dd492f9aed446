"""`save`."""

import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple

from statekeep.api import options
from statekeep.api.background import Write, finished, queue_for, raise_unseen_error
from statekeep.distributed import save as joint
from statekeep.distributed.group import Group
from statekeep.distributed.messages import Outcome
from statekeep.distributed.save import JointSave
from statekeep.errors import FormatError
from statekeep.formats import writing
from statekeep.formats.base import Format
from statekeep.native import folder as folders
from statekeep.native.destination import Destination
from statekeep.objects.capture import to_snapshot, walk
from statekeep.objects.roles import describer
from statekeep.runtime import cpu_time
from statekeep.runtime.collector import gc_paused
from statekeep.snapshot import selection
from statekeep.snapshot.casting import with_dtype
from statekeep.snapshot.overflow import Overflows
from statekeep.snapshot.selection import NameFilter, Patterns
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Path, Place, exists_error
from statekeep.storage.locating import Location

WIDER_DTYPE = "Write it again with a dtype of a wider range, such as bfloat16 for float16."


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
    dtype: object = None,
    base: Location | None = None,
    encryption_key: bytes | str | None = None,
) -> Future[None] | None:
    """Write a checkpoint, atomically and durably: afterwards `dest` holds the whole new one, or what it held before.

    It writes one file, and makes any missing parent folders. It writes a folder checkpoint if there is a `group`, or
    if `dest` ends in a slash or is a folder checkpoint already.

    Args:
        state: A model, an optimizer, an array or a plain value, or any nesting of them in containers.
        dest: A path, an `s3://`, `gs://` or `az://` URL, or a binary file object. With a group, `{rank}` in it gives
            each rank a file of its own.
        format: Such as `"torch"` or `"npz"`. By default the extension decides, and any unknown one means statekeep's.
        overwrite: Whether an existing checkpoint may be replaced.
        read_only: Clear the files' write bits.
        include: Save only the entries whose names match this shell glob, or one of these.
        exclude: Leave out the entries whose names match this shell glob, or one of these.
        compression: Use the format's lossless codec. Other safetensors readers cannot read a compressed file.
        metadata: Plain values under text keys, which `open` gives back.
        shard_size: Write sharded safetensors of this size, in bytes or as text such as `"5GB"`.
        background: Return as soon as the state has been copied, and write the copy from another thread.
        group: A torch process group, an mpi4py communicator or `"jax"`. Every rank in it must make this call.
        writers: The ranks that may write the arrays which several ranks hold.
        timeout: How long to wait for the other ranks. The default is 600 seconds.
        dtype: Cast floating-point arrays to this, except those with no dimensions, which are counters and rates.
        base: A statekeep checkpoint in the same folder as `dest`. Write a patch: only what differs from it.
        encryption_key: 32 random bytes, under which to encrypt the names and the values.

    Returns:
        With `background=True`, a future that is done once the checkpoint is durable. Otherwise None.

    Raises:
        UnsupportedValueError: The state holds something that the format cannot. Nothing was written.
        FormatError: The format is unknown or cannot be written, or lacks an option that was given.
        MismatchError: The ranks hold one name with different shapes or dtypes, or shards that make up no whole.
        CheckpointError: Another rank failed or did not arrive.
        FileExistsError: `dest` exists, and `overwrite` is False.
        FileNotFoundError: There is no checkpoint at `base`.
        OSError: The storage failed, or is full.
        ValueError: An argument is not valid, or `dest` is one of the checkpoints that the patch would rest on.

    Example:
        ```python
        sk.save({"model": model, "optimizer": optimizer, "epoch": 3}, "state.safetensors")

        pending = sk.save(model, "model.safetensors", background=True)
        pending.result()  # Waits, and raises if the write failed.
        ```
    """
    ranks, is_file_per_rank = Group.of(group), options.is_file_per_rank(dest)
    is_joint = not ranks.is_local and not is_file_per_rank
    with options.ranks_that_share(dest, ranks).beginning(is_save=True):
        ranks.set_timeout(timeout)
        if timeout is not None and ranks.is_local:
            raise ValueError("timeout needs a group.")
        place = options.place_for(dest, ranks)
        writer_ranks = options.writer_ranks(writers, ranks)
        if is_file_per_rank and writer_ranks is not None and ranks.rank not in writer_ranks:
            return finished() if background else None
        key, wanted, overflows = options.encryption_key(encryption_key), options.float_dtype(dtype), Overflows()
        base = options.place_for(base, ranks) if is_file_per_rank and base is not None else base  # type: ignore[assignment]
        patched = options.base_for(place, base, key, keeps_result=True)
        target = Destination(place, overwrite, read_only, compression, options.byte_count(shard_size), patched, key)
        row = writing.choose_format(target, format, joint=is_joint)
        notes = options.copied_metadata(metadata)
        writing.check_metadata(row, notes, target)
        if is_joint and not row.has_folder_checkpoints:
            raise FormatError(
                f"{place}: a group writes only the statekeep format. Put {{rank}} in the name for a file each."
            )
        if is_joint and background:
            ranks.check_background_saves()

    def capture_state() -> Snapshot:
        if patched is not None:
            patched.open()
        name_filter = NameFilter(include, exclude)
        walked = walk(state, name_filter, ranks.rank if is_joint else None)
        snapshot = with_dtype(to_snapshot(walked, name_filter), wanted, overflows)
        snapshot.metadata = notes
        if is_joint:
            snapshot.describe = describer(walked)
            return snapshot
        return options.refuse_shards(selection.for_rank(snapshot, 0) if is_file_per_rank else snapshot)

    try:
        if is_joint or wants_folder(place, row):
            job = JointSave(ranks, target, writer_ranks) if is_joint else JointSave(Group(), target)
            write = save_folder(job, capture_state, background=background)
        else:
            write = _save_file(row, target, capture_state, background=background)
    except Exception:
        with target.closing():  # The write, which would close the base, may not have begun.
            raise
    overflows.warn(str(place), WIDER_DTYPE)
    return write


def wants_folder(place: Place, row: Format) -> bool:
    if not row.has_folder_checkpoints or not isinstance(place, Path):
        return False
    return place.spelled_as_folder or (place.kind() == "folder" and folders.is_checkpoint(place, place.names()))


def check_free(dest: Destination) -> None:
    """Fail before the work is done. The commit checks again, with no race."""
    if not dest.overwrite and not dest.shard_size and isinstance(dest.place, Path) and dest.place.kind():
        raise exists_error(dest.place)


def _save_file(
    row: Format, dest: Destination, capture_state: Callable[[], Snapshot], *, background: bool
) -> Write | None:
    queue = queue_for(dest.place)
    if not background:
        queue.wait()  # An earlier save of this path must not land after this one.
        check_free(dest)
        with gc_paused():
            writing.write(row, capture_state(), dest)
        return None
    with queue.lock:
        queue.wait()
        raise_unseen_error()
        check_free(dest)
        with gc_paused():
            copy = queue.copy(capture_state())
        return queue.submit(lambda: writing.write(row, copy, dest))


class FolderSaved(NamedTuple):
    nbytes: int
    stall_ended: float
    """When the caller could go on, by `time.perf_counter`."""
    outcome: Outcome
    names: list[str]
    """Of the arrays that this rank holds."""


def save_folder(
    job: JointSave,
    capture_state: Callable[[], Snapshot],
    *,
    background: bool,
    on_start: Callable[[Write], None] = lambda _: None,
    on_durable: Callable[[FolderSaved], None] = lambda _: None,
    meter: cpu_time.CpuMeter | None = None,
) -> Write | None:
    """`on_start` is as for `WriteQueue.submit`. `on_durable` runs in the thread that writes, which `meter` counts."""
    queue = queue_for(job.folder)
    if not background:
        with job.group.at_work():
            queue.wait()
            with gc_paused():
                planned, arrays = joint.plan(job, capture_state)
            outcome = planned.write(arrays)
        on_durable(FolderSaved(planned.nbytes, time.perf_counter(), outcome, planned.names))
        return None

    def capture_unless_a_write_failed() -> Snapshot:
        raise_unseen_error()  # Inside the plan, so that the other ranks hear of it.
        return capture_state()

    with queue.lock, gc_paused(), job.group.at_work():
        queue.wait()
        planned, arrays = joint.plan(job, capture_unless_a_write_failed)
        try:
            copy = queue.copy(arrays, planned.files(arrays))
        except BaseException as error:
            planned.fail(error)
            raise
        stall_ended = time.perf_counter()

        def write() -> None:
            with cpu_time.counted(meter):
                on_durable(FolderSaved(planned.nbytes, stall_ended, planned.write(copy), planned.names))

        return queue.submit(write, on_start)
