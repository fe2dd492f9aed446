"""`convert`."""

import dataclasses
from typing import NamedTuple

from statekeep.api import options
from statekeep.api.background import queue_for
from statekeep.api.export import export_together
from statekeep.api.reading import Selection, read_with
from statekeep.api.save import WIDER_DTYPE, check_free, save_folder, wants_folder
from statekeep.distributed.group import Group
from statekeep.distributed.own_values import warn_of_rank_0s_values
from statekeep.distributed.save import JointSave
from statekeep.formats import writing
from statekeep.formats.base import Format
from statekeep.formats.common import saved_types
from statekeep.formats.opening import open_snapshot
from statekeep.formats.safetensors.sharded import Export
from statekeep.native.destination import Destination
from statekeep.native.manifest import with_inexact_types_noted
from statekeep.native.patches.base import refuse_to_replace_a_base
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.casting import with_dtype
from statekeep.snapshot.overflow import Overflows
from statekeep.snapshot.renaming import Rename
from statekeep.snapshot.selection import NameFilter, Patterns
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Path, Place
from statekeep.storage.locating import Location, locate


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
    group: object = None,
    base: Location | None = None,
    encryption_key: bytes | str | None = None,
) -> None:
    """Copy a checkpoint from any format to any writable one, a block at a time, with the metadata that fits.

    Only the container changes: names and layouts stay the framework's own unless you rename them.

    Args:
        source: A path, a URL or a binary file object. A run's folder means its latest step.
        dest: Where to write, as for `save`.
        format: The format to write. By default the extension of `dest` decides.
        root: The name of one subtree, which becomes the whole. It is applied first.
        include: Copy only the entries whose names match this shell glob, or one of these.
        exclude: Leave out the entries whose names match this shell glob, or one of these.
        rename: A mapping of regular expressions to replacements, or a function of the name. It is applied last.
        dtype: Cast floating-point arrays to this, except those with no dimensions, which are counters and rates.
        compression: Use the new format's lossless codec.
        shard_size: Write sharded safetensors of this size, in bytes or as text such as `"5GB"`.
        overwrite: Whether an existing checkpoint at `dest` may be replaced.
        decryption_key: The key of an encrypted source.
        group: A torch process group, an mpi4py communicator or `"jax"`. Every rank in it must make this call, with the
            same arguments. The ranks share out the files that `shard_size` gives. Anything else is written by rank 0,
            while the others wait.
        base: As for `save`. Without it, the copy of a patch is a whole checkpoint.
        encryption_key: As for `save`. Without it, the copy of an encrypted source is not encrypted.

    Raises:
        CorruptCheckpointError: The source is damaged.
        FormatError: The source cannot be read, or the format cannot be written.
        MismatchError: The source has nothing under `root`, or `rename` gives two entries one name.
        UnsupportedValueError: The new format cannot hold an entry. Nothing was written.
        CheckpointError: Another rank failed or did not arrive, or the ranks do not share `dest`.
        FileNotFoundError: There is no checkpoint at `source`.
        FileExistsError: `dest` exists, and `overwrite` is False.
        ValueError: An argument is not valid.

    Example:
        ```python
        sk.convert("state.safetensors", "release/model.safetensors", root="model", dtype="bfloat16")
        ```
    """
    ranks = Group.of(group)
    with ranks.beginning():
        target = destination(locate(dest), overwrite, compression, shard_size, base, encryption_key)
        selection = Selection(root, NameFilter(include, exclude), rename)
        place, key = locate(source), options.key_bytes(decryption_key)
        if not ranks.is_local and any("{rank}" in str(each) for each in (place, target.place)):
            raise ValueError(
                "convert does not fill in {rank}. For a file each, put the rank in the name, with no group."
            )

    def convert_alone() -> None:
        convert_selection(place, target, format, selection, dtype, key)

    if ranks.size == 1:
        convert_alone()
    elif target.shard_size is None:
        ranks.on_leader("convert the checkpoint", convert_alone)
    else:
        _convert_together(ranks, place, target, format, selection, dtype, key)


def destination(
    place: Place,
    overwrite: bool,
    compression: bool,
    shard_size: int | str | None,
    base: Location | None,
    encryption_key: bytes | str | None,
) -> Destination:
    """A conversion keeps no result for a next patch, so that its memory stays flat."""
    key = options.encryption_key(encryption_key)
    patched = options.base_for(place, base, key, keeps_result=False)
    return Destination(place, overwrite, False, compression, options.byte_count(shard_size), patched, key)


class Written(NamedTuple):
    format: str
    arrays: int
    values: int
    nbytes: int
    step: int | None
    """The step that the source was."""


def convert_selection(
    source: Place,
    dest: Destination,
    format: str | None,
    selection: Selection,
    dtype: object,
    key: bytes | None,
    *,
    may_be_plain: bool = False,
) -> Written:
    """`may_be_plain` is for the command, whose one key may be meant for `dest` alone."""
    row = writing.choose_format(dest, format)
    wanted = options.float_dtype(dtype)
    wait_for_saves(source, dest.place)
    check_free(dest)
    with open_snapshot(source, key=key) as stored, dest.closing():
        if not may_be_plain:
            options.warn_if_not_encrypted(stored, key)
        if isinstance(source, Path) and isinstance(dest.place, Path):
            refuse_to_replace_a_base(dest.place, source, stored.bases)
        if dest.base is not None:
            dest.base.open()
        written = write_stored(_converted(stored, selection, wanted, overflows := Overflows()), row, dest)
    overflows.warn(str(source), WIDER_DTYPE)
    return written


def _convert_together(
    group: Group,
    source: Place,
    dest: Destination,
    format: str | None,
    selection: Selection,
    dtype: object,
    key: bytes | None,
) -> None:
    with group.together("plan the export"):
        row = writing.choose_format(dest, format)
        wanted = options.float_dtype(dtype)
        wait_for_saves(source, dest.place)

    overflows = Overflows()

    def plan(stored: Snapshot) -> Export:
        options.warn_if_not_encrypted(stored, key)
        snapshot = _for_format(_converted(stored, selection, wanted, overflows), row)
        return Export(writing.storable(row, snapshot, dest), dest)

    read_with(source, group, lambda stored: export_together(group, lambda: plan(stored)), key=key)
    overflows.warn(str(source), WIDER_DTYPE)


def _converted(stored: Snapshot, selection: Selection, dtype: dtypes.DType | None, overflows: Overflows) -> Snapshot:
    stored.check()
    snapshot = selection.of(saved_types.applied(stored))
    selection.name_filter.warn_of_unused()
    warn_of_rank_0s_values(snapshot)
    check_sizes(snapshot)
    return with_dtype(snapshot, dtype, overflows)


def check_sizes(snapshot: Snapshot) -> None:
    """Before a write is planned, which takes time for every block that the arrays claim to have."""
    for array in trees.arrays(snapshot.tree):
        array.check()


def wait_for_saves(*places: Place) -> None:
    for place in places:
        queue_for(place).wait()


def write_stored(snapshot: Snapshot, row: Format, dest: Destination) -> Written:
    """Write a snapshot that was read from files, with the metadata that the format can hold."""
    snapshot = _for_format(snapshot, row)
    if wants_folder(dest.place, row):
        save_folder(JointSave(Group(), dest), lambda: snapshot, background=False)
    else:
        writing.write(row, snapshot, dest)
    leaves = trees.leaves(snapshot.tree).values()
    arrays = {leaf for leaf in leaves if type(leaf) is Array}
    values = sum(type(leaf) is not Array for leaf in leaves)
    return Written(row.name, len(arrays), values, sum(array.nbytes for array in arrays), snapshot.step)


def _for_format(snapshot: Snapshot, row: Format) -> Snapshot:
    metadata = writing.storable_metadata(row, snapshot.metadata)
    return with_inexact_types_noted(dataclasses.replace(snapshot, metadata=metadata))
