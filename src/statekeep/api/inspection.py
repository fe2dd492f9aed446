"""`open` and `verify`."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from statekeep.api import options
from statekeep.api.reading import read_with
from statekeep.distributed.group import Group
from statekeep.errors import CorruptCheckpointError, listing, printable
from statekeep.formats.opening import open_snapshot
from statekeep.state import transfer
from statekeep.state import tree as trees
from statekeep.state.arrays import Array
from statekeep.state.dtypes import DType
from statekeep.state.tree import Snapshot
from statekeep.storage import Location, locate


@dataclasses.dataclass(frozen=True)
class ArrayInfo:
    dtype: DType
    shape: tuple[int, ...]
    nbytes: int


class Checkpoint:
    """A lazy, read-only view of a checkpoint. Close it, or use it in a `with` block."""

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
        """Every leaf that is not an array, by name."""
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
        self._snapshot.resources.close()

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open(source: Location, *, decryption_key: bytes | str | None = None) -> Checkpoint:
    """Open a checkpoint of any format, reading no array data where the format allows."""
    return Checkpoint(open_snapshot(locate(source), key=options.key_bytes(decryption_key)))


@dataclasses.dataclass(frozen=True)
class Verification:
    format: str
    checksummed: bool
    """Whether the format had checksums. Without them, only the structure could be checked."""
    arrays: int
    nbytes: int


def verify(source: Location, *, decryption_key: bytes | str | None = None) -> Verification:
    """Read everything. Raises `CorruptCheckpointError`, naming each damaged entry."""
    return read_with(locate(source), Group(), verify_snapshot, key=options.key_bytes(decryption_key))


def verify_snapshot(snapshot: Snapshot) -> Verification:
    snapshot.check()
    arrays = trees.arrays(snapshot.tree)
    if damage := transfer.find_damage(arrays):
        rows = [
            (name, "") for name, leaf in trees.leaves(snapshot.tree).items() if type(leaf) is Array and leaf in damage
        ]
        first = next(damage[array] for array in arrays if array in damage)
        raise CorruptCheckpointError(f"{first}\nThe damaged entries are:\n{listing(rows, len(rows))}")
    return Verification(snapshot.format, snapshot.checksummed, len(arrays), sum(a.nbytes for a in arrays))
