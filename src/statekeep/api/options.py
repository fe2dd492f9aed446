"""Arguments that several functions share."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

import numpy as np

from statekeep.adapters import table as adapters
from statekeep.adapters.shard import Shard
from statekeep.distributed.group import Group
from statekeep.errors import UnsupportedValueError, printable, warn
from statekeep.native.encryption import KEY_SIZE, fingerprint
from statekeep.native.patches.base import Base
from statekeep.objects.capture import capture
from statekeep.objects.ledger import Findings
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Place, as_path
from statekeep.storage.locating import Location, locate

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}


def is_file_per_rank(location: Location) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(location, str | os.PathLike) and "{rank}" in os.fsdecode(location)


def ranks_that_share(location: Location, group: Group) -> Group:
    """Ranks that each have a file of their own have nothing to agree on."""
    return Group() if is_file_per_rank(location) else group


def place_for(location: Location, group: Group) -> Place:
    """With `{rank}` filled in."""
    if not is_file_per_rank(location):
        return locate(location)
    text = os.fsdecode(location)
    if group.is_local:
        raise ValueError(f"{text} holds {{rank}}, which needs a group to fill it in.")
    return locate(text.replace("{rank}", str(group.rank)))


def writer_ranks(writers: Iterable[int] | None, group: Group) -> frozenset[int] | None:
    if writers is None:
        return None
    ranks = frozenset(writers)
    if group.is_local:
        raise ValueError("writers needs a group.")
    if not ranks or not ranks <= set(range(group.size)):
        raise ValueError(f"writers must name ranks from 0 to {group.size - 1}, not {sorted(ranks)}.")
    return ranks


def byte_count(size: int | str | None) -> int | None:
    if size is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]i?|)b?", str(size).strip().lower())
    if not match or (count := int(float(match[1]) * _UNITS[match[2]])) < 1:
        raise ValueError(f'shard_size must be a number of bytes, or text such as "5GB", not {size!r}.')
    return count


def key_bytes(key: bytes | str | None) -> bytes | None:
    """Text from the environment gives the bytes that it was made of."""
    return key.encode(errors="surrogateescape") if isinstance(key, str) else key and bytes(key)


def encryption_key(key: bytes | str | None) -> bytes | None:
    """No error shows it."""
    if key is None:
        return None
    if not isinstance(key, bytes | bytearray | memoryview | str):
        raise TypeError(f"encryption_key must be {KEY_SIZE} bytes, not a {type(key).__name__}.")
    data = key_bytes(key) or b""
    if len(data) != KEY_SIZE:
        raise ValueError(
            f"encryption_key must be {KEY_SIZE} random bytes, as from os.urandom({KEY_SIZE}), and has {len(data)}. "
            "For hex digits, use bytes.fromhex."
        )
    fingerprint(data)  # This raises now if the extra is missing.
    return data


def base_for(dest: Place, location: Location | None, key: bytes | None, *, keeps_result: bool) -> Base | None:
    """A bare name is looked for beside `dest`."""
    if location is None:
        return None
    patch, base = as_path(dest, "base"), as_path(locate(location), "base")
    if str(base).rstrip("/") == base.name:
        base = patch.parent / base.name
    real = as_path(locate(base.canonical()), "base")  # A link such as `latest` will lead elsewhere one day.
    for each in (real, base):
        if each.parent.canonical() == patch.parent.canonical():
            return Base(patch.parent / each.name, patch, key, keeps_result=keeps_result)
    raise ValueError(f"A patch's readers look for its base in the same folder, and {base} is not beside {patch}.")


def float_dtype(dtype: Any) -> dtypes.DType | None:
    if dtype is None:
        return None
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


def warn_if_not_encrypted(stored: Snapshot, key: bytes | None) -> None:
    if key and not stored.is_encrypted:
        warn(f"{stored.source} is not encrypted, so the key does not show who wrote it. If that is right, pass no key.")


def copied_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    if not metadata:
        return {}
    if not all(type(key) is str for key in metadata):
        raise UnsupportedValueError("The keys of metadata must be text.")

    def as_value(leaf: trees.Node) -> Any:
        if type(leaf) is not Array:
            return trees.plain_value(leaf)
        if leaf.shape:
            raise UnsupportedValueError("metadata holds plain values. Put arrays in the state.")
        return leaf.numpy().item()

    return dict(trees.to_containers(capture({"metadata": metadata}, NameFilter()).tree, as_value)["metadata"])


def refuse_shards(snapshot: Snapshot) -> Snapshot:
    """Without a group, this process must hold every array whole."""
    for name, leaf in trees.leaves(snapshot.tree).items():
        if type(leaf) is Array and leaf.boxes is not None:
            raise _sharded_error(name, leaf.kind)
    return snapshot


def refuse_sharded_targets(findings: Findings) -> None:
    """For a restore without a group. A `Shard` needs none, nor do the slots that are cut as it is."""
    has_marks = any(isinstance(findings.arrays.get(name), Shard) for name in findings.sharded)
    for name in reversed(findings.sharded):
        array_type = adapters.array_type(findings.arrays.get(name))
        if array_type.needs_group_to_restore if array_type else not has_marks:
            raise _sharded_error(name)


def _sharded_error(name: str, kind: str | None = None) -> UnsupportedValueError:
    group = '"jax"' if kind == "jax" else "torch.distributed.group.WORLD"
    return UnsupportedValueError(
        f"{printable(name)} is sharded across processes, so no one of them has it whole. "
        f"Call this on every rank, with group={group} and one path for all."
    )
