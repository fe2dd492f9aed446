"""`open` and `verify`."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from statekeep.api import options
from statekeep.api.reading import read_with
from statekeep.distributed.group import Group
from statekeep.distributed.own_values import warn_of_rank_0s_values
from statekeep.errors import CorruptCheckpointError, name_listing, printable
from statekeep.formats.common.unread import warn_of_unread
from statekeep.formats.opening import open_snapshot
from statekeep.snapshot import transfer
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.dtypes import DType
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.locating import Location, locate


@dataclasses.dataclass(frozen=True)
class ArrayInfo:
    """What a checkpoint says of one array, without reading it.

    Attributes:
        dtype: A NumPy dtype. Types such as bfloat16 are those of ml_dtypes.
        shape: The whole array's, however many ranks saved it.
        nbytes: Its size in memory.

    Example:
        ```python
        with sk.open("state.safetensors") as checkpoint:
            print(checkpoint.arrays["model/head.weight"].shape)
        ```
    """

    dtype: DType
    shape: tuple[int, ...]
    nbytes: int


class Checkpoint:
    """A lazy, read-only view of a checkpoint, which `open` makes. Close it, or use it in a `with` block.

    `checkpoint[name]` reads and checks one array, as NumPy, or gives one plain value. Iterating gives every name.

    Attributes:
        format: The format's name, such as `"statekeep"` or `"torch"`.
        metadata: What `save` was given as `metadata`, or what the format has in its place.
        arrays: Each array's `ArrayInfo`, by name.

    Raises:
        KeyError: From `checkpoint[name]`, if there is no such entry.
        CorruptCheckpointError: From `checkpoint[name]`, if the entry is damaged.

    Example:
        ```python
        with sk.open("state.safetensors") as checkpoint:
            print(checkpoint["model/head.bias"].mean(), checkpoint.values["epoch"])
        ```
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._leaves = trees.leaves(snapshot.tree)
        self._check = functools.cache(snapshot.check)
        self.format = snapshot.format
        self.metadata = snapshot.metadata
        self.arrays: Mapping[str, ArrayInfo] = {
            name: ArrayInfo(leaf.dtype, leaf.shape, leaf.nbytes)
            for name, leaf in self._leaves.items()
            if type(leaf) is Array and leaf.kind != "bytes"
        }

    @functools.cached_property
    def values(self) -> Mapping[str, Any]:
        """Every entry that is not an array, by name."""
        return {name: self[name] for name in self._leaves if name not in self.arrays}

    def __getitem__(self, name: str) -> Any:
        """Read one array, as NumPy, or give one plain value."""
        if name not in self._leaves:
            raise KeyError(f"{self._snapshot.source} has no entry {printable(name)}; see .arrays and .values")
        leaf = self._leaves[name]
        if type(leaf) is not Array:
            return trees.plain_value(leaf)
        self._check()
        return leaf.numpy().tobytes() if leaf.kind == "bytes" else leaf.numpy()

    def __contains__(self, name: object) -> bool:
        return name in self._leaves

    def __iter__(self) -> Iterator[str]:
        return iter(self._leaves)

    def __repr__(self) -> str:
        return f"<Checkpoint {printable(self._snapshot.source)}: {self.format}, {len(self.arrays)} arrays>"

    def close(self) -> None:
        """Close the files. No array can be read after this."""
        self._snapshot.resources.close()

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open(source: Location, *, decryption_key: bytes | str | None = None) -> Checkpoint:
    """Open a checkpoint of any format, to list its entries or read a few. Where the format allows, no array is read.

    Args:
        source: A path, a URL or a binary file object. A run's folder means its latest step.
        decryption_key: The key of an encrypted file.

    Returns:
        A view of the checkpoint. Close it, or use it in a `with` block.

    Raises:
        CorruptCheckpointError: Its header or manifest is damaged.
        FormatError: Its format is unknown or too new, or needs an extra or a key.
        FileNotFoundError: There is no checkpoint at `source`.

    Example:
        ```python
        with sk.open("state.safetensors") as checkpoint:
            print(checkpoint.format, list(checkpoint.arrays))
        ```
    """
    key = options.key_bytes(decryption_key)
    with contextlib.ExitStack() as on_error:
        snapshot = on_error.enter_context(open_snapshot(locate(source), key=key))
        options.warn_if_not_encrypted(snapshot, key)
        warn_of_rank_0s_values(snapshot)
        on_error.pop_all()
    return Checkpoint(snapshot)


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `verify` read, when it found no damage.

    Attributes:
        format: The format's name.
        checksummed: Whether the format has checksums. Without them, only its structure could be checked.
        arrays: How many distinct arrays were read.
        nbytes: Their size in memory.
        step: The number of the step that was read, if the checkpoint is one of a run's.

    Example:
        ```python
        if not sk.verify("state.safetensors").checksummed:
            print("A flipped bit would have gone unnoticed.")
        ```
    """

    format: str
    checksummed: bool
    arrays: int
    nbytes: int
    step: int | None = None


def verify(source: Location, *, decryption_key: bytes | str | None = None) -> Verification:
    """Read all of a checkpoint, and check it against the checksums that its format has.

    Args:
        source: A path, a URL or a binary file object. A run's folder means its latest step alone.
        decryption_key: The key of an encrypted file.

    Returns:
        What was read, which step that was, and whether there were checksums.

    Raises:
        CorruptCheckpointError: The checkpoint is damaged. The message names each damaged entry.
        FormatError: Its format is unknown or too new, or needs an extra or a key.
        FileNotFoundError: There is no checkpoint at `source`.

    Example:
        ```python
        print(sk.verify("state.safetensors").arrays, "arrays are sound")
        ```
    """
    key = options.key_bytes(decryption_key)

    def read(stored: Snapshot) -> Verification:
        options.warn_if_not_encrypted(stored, key)
        return _verify(stored)

    return read_with(locate(source), Group(), read, key=key)


def _verify(snapshot: Snapshot) -> Verification:
    snapshot.check()
    arrays = trees.arrays(snapshot.tree)
    differing = snapshot.ranks.differing if snapshot.ranks else {}
    stands_for = {differing[array].every_copy() if array in differing else array: array for array in arrays}
    if damage := {stands_for[array]: error for array, error in transfer.find_damage(stands_for).items()}:
        names = [name for name, leaf in trees.leaves(snapshot.tree).items() if type(leaf) is Array and leaf in damage]
        first = next(damage[array] for array in arrays if array in damage)
        raise CorruptCheckpointError(f"{first}\nThe damaged entries are:\n{name_listing(names, len(names))}")
    warn_of_unread(snapshot.source, snapshot.unread())
    for open_sibling in snapshot.siblings:
        with open_sibling() as sibling:
            _verify(sibling)
    return Verification(
        snapshot.format, snapshot.checksummed, len(arrays), sum(a.nbytes for a in arrays), snapshot.step
    )
