"""Arguments that several functions share."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from statekeep.distributed.group import Group
from statekeep.errors import UnsupportedValueError, printable
from statekeep.frameworks.capture import capture
from statekeep.state import tree as trees
from statekeep.state.arrays import Array
from statekeep.state.selection import Filter
from statekeep.storage import Location, Place, locate

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}


def place_for(location: Location, group: Group) -> tuple[Place, bool]:
    """The place, and whether it is this rank's own because its name held `{rank}`."""
    if isinstance(location, str | os.PathLike) and "{rank}" in (text := os.fsdecode(location)):
        if group.is_local:
            raise ValueError(f"{text} holds {{rank}}, which needs a group to fill it in.")
        return locate(text.replace("{rank}", str(group.rank))), True
    return locate(location), False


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
    return key.encode() if isinstance(key, str) else key and bytes(key)


def copied_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    if not metadata:
        return {}
    if not all(type(key) is str for key in metadata):
        raise UnsupportedValueError("The keys of metadata must be text.")

    def plain(node: trees.Node) -> Any:
        if type(node) is Array:
            if node.shape:
                raise UnsupportedValueError("metadata holds plain values. Put arrays in the state.")
            return node.numpy().item()
        if type(node) is not trees.Branch:
            return trees.plain_value(node)
        items = {key: plain(child) for key, child in node.items.items()}
        return {"list": list, "tuple": tuple}[node.kind](items.values()) if node.kind in ("list", "tuple") else items

    return dict(plain(capture({"metadata": metadata}, Filter()).tree)["metadata"])


def sharded_error(name: str) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"{printable(name)} is sharded across processes, so no one of them has it whole. "
        "Call this on every rank, with group=torch.distributed.group.WORLD and one path for all."
    )
