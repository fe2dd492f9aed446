"""Find each of an optimizer's parameters and groups in the file."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from statekeep.adapters.torch.optimizer.record import Form, Record
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.index import NameIndex
from statekeep.snapshot.tree import Node


class Misfit(Exception):
    """The optimizer cannot take any of the file's state."""

    def __init__(self, name: str, reason: str | None) -> None:
        self.name = name
        self.reason = reason
        """None if the file lacks the name."""


class StoredParameter(NamedTuple):
    position: int
    group: int
    key: Any
    """What its slots are stored under."""
    name: str | None
    form: Form | None


def stored_keys(stored: NameIndex, groups_name: str, own_groups: Sequence[dict[str, Any]]) -> list[list[Any]]:
    """Each stored group's `params`. If they were excluded, the target's stand in."""
    if (branch := stored.branches.get(groups_name)) is None and not stored.is_excluded(groups_name):
        raise Misfit(groups_name, None)
    if branch is not None:
        groups = [stored.branches.get(f"{groups_name}/{number}") for number in range(len(branch.items))]
        keys = [_as_list(group.items.get("params")) if group else None for group in groups]
        if None not in keys:
            return [group or [] for group in keys]
    return [group["params"] for group in own_groups]


def _as_list(node: Node) -> list[Any] | None:
    if type(node) is Array:
        return list(node.numpy().reshape(-1).tolist())
    return list(node) if isinstance(node, list | tuple) else None


def stored_parameters(keys: list[list[Any]], record: Record) -> list[StoredParameter]:
    places = [(number, key) for number, group in enumerate(keys) for key in group]
    described = zip(places, record.names(len(places)), record.forms(len(places)), strict=True)
    return [StoredParameter(at, *place, name, form) for at, (place, name, form) in enumerate(described)]


def named_by_their_keys(
    stored: NameIndex, in_file: list[StoredParameter], names: list[str | None]
) -> list[StoredParameter]:
    """DCP and DeepSpeed keep slots under a parameter's name within its model. `names` are those in the target."""
    if any(each.name or type(each.key) is not str for each in in_file):
        return in_file
    own = {name for name in names if name}
    for prefix in sorted({name[: name.rfind("/") + 1] for name in own}):
        if all(prefix + each.key in own or prefix + each.key in stored.leaves for each in in_file):
            return [each._replace(name=prefix + each.key) for each in in_file]
    return in_file


def find_by_name(
    stored: NameIndex, in_file: list[StoredParameter], names: list[str | None]
) -> list[StoredParameter | None]:
    """`names` are those that the parameters have in the target."""
    leaves = stored.leaves
    by_name = {each.name: each for each in in_file if each.name}
    # A tied parameter may have another first name in the target than in the file.
    by_array = {array: each for each in in_file if type(array := leaves.get(each.name)) is Array}

    def find(name: str) -> StoredParameter | None:
        array = leaves.get(name)
        return by_name.get(name, by_array.get(array) if type(array) is Array else None)

    return [find(name) if name else None for name in names]


def pair_parameters(
    stored: NameIndex, groups_name: str, in_file: list[StoredParameter], names: list[str | None], groups: int
) -> list[StoredParameter]:
    """For each parameter, the stored one: by name where both have a name, and by position for the rest."""
    if len(in_file) != len(names):
        reason = f"{len(in_file)} parameters in the file, {len(names)} in the target"
        if in_file and in_file[-1].group >= groups:
            reason += "; the file has more groups, as add_param_group makes"
        raise Misfit(groups_name, reason)
    found = find_by_name(stored, in_file, names)
    claimed = {each.position for each in found if each}
    unclaimed = (each for each in in_file if each.position not in claimed)
    pairs = [each or next(unclaimed) for each in found]
    for name, pair, by_name in zip(names, pairs, found, strict=True):
        if by_name is None and name in stored.leaves and pair.name in stored.leaves:
            raise Misfit(groups_name, f"{name} is in the target's optimizer, and {pair.name} in the file's")
    return pairs


def pair_groups(
    groups_name: str, groups: Sequence[dict[str, Any]], pairs: list[StoredParameter], stored_count: int
) -> list[int]:
    """For each group, the stored group that held its parameters."""
    remaining, found = iter(pairs), []
    for number, group in enumerate(groups):
        stored_groups = {next(remaining).group for _ in group["params"]} or {number}
        found.append(min(stored_groups) if len(stored_groups) == 1 else -1)
    if sorted(found) != list(range(stored_count)):
        raise Misfit(groups_name, "the parameters are grouped otherwise in the file than in the target")
    return found


def first_shared_groups(groups: Sequence[dict[str, Any]], pairs: list[StoredParameter | None]) -> list[int | None]:
    """For each group, the first stored group that it shares a parameter with."""
    remaining = iter(pairs)
    shared = [[pair.group for _ in group["params"] if (pair := next(remaining))] for group in groups]
    return [numbers[0] if numbers else None for numbers in shared]
