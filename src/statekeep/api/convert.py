"""`convert`."""

import dataclasses
from typing import Any

import numpy as np

from statekeep.api import options
from statekeep.api.background import stager
from statekeep.api.reading import Selection
from statekeep.api.save import check_free, save_folder, wants_folder
from statekeep.distributed.group import Group
from statekeep.distributed.save import JointSave
from statekeep.formats import writing
from statekeep.formats.opening import open_snapshot
from statekeep.native.destination import Destination
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.renaming import Rename
from statekeep.snapshot.selection import NameFilter, Patterns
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

    Raises:
        CorruptCheckpointError: The source is damaged.
        FormatError: The source cannot be read, or the format cannot be written.
        MismatchError: The source has nothing under `root`, or `rename` gives two entries one name.
        UnsupportedValueError: The new format cannot hold an entry. Nothing was written.
        FileNotFoundError: There is no checkpoint at `source`.
        FileExistsError: `dest` exists, and `overwrite` is False.
        ValueError: An argument is not valid.

    Example:
        ```python
        sk.convert("state.safetensors", "release/model.safetensors", root="model", dtype="bfloat16")
        ```
    """
    target = Destination(locate(dest), overwrite, False, compression, options.byte_count(shard_size))
    row = writing.choose_format(target, format)
    wanted = None if dtype is None else _float_dtype(dtype)
    check_free(target)
    stager.wait()
    selection = Selection(root, NameFilter(include, exclude), rename)
    with open_snapshot(locate(source), key=options.key_bytes(decryption_key)) as stored:
        stored.check()
        snapshot = selection.of(stored)
        selection.name_filter.warn_of_unused()
        snapshot = dataclasses.replace(snapshot, metadata=writing.storable_metadata(row, snapshot.metadata))
        if wanted is not None:
            snapshot.tree = trees.map_arrays(
                snapshot.tree,
                lambda array: array.cast(wanted) if array.shape and dtypes.is_float(array.dtype) else array,
            )
        if wants_folder(target.place, row):
            save_folder(JointSave(Group(), target), lambda: snapshot, background=False)
        else:
            writing.write(row, snapshot, target)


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
