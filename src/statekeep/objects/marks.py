"""Where a `Shard` marks an optimizer's parameter, the slots of that parameter's shape are cut in the same way."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from statekeep.adapters import shard as shards
from statekeep.adapters import table as adapters
from statekeep.adapters.base import LiveBranch
from statekeep.adapters.shard import Shard
from statekeep.snapshot import composites
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node, key_name, prefix_of


class _Mark(NamedTuple):
    name: str | None
    shard: Shard[Any]


def identity_of(value: object) -> Hashable:
    """That of an array, or of the one that a `Shard` marks."""
    return adapters.identity(shards.unmarked(value))


def cut_slots(tree: Node, live: dict[Branch, LiveBranch]) -> None:
    """Change a tree that has just been captured. `live` has what each of its branches was made from."""
    if not any(each.parameters for each in live.values()) or not any(map(_has_a_shard, live.values())):
        return
    branches, marks = list(_shared_branches(tree, None)), dict[Hashable, _Mark]()
    for name, branch in branches:
        for (key, node), value in zip(branch.items.items(), live[branch].items.values(), strict=True):
            if isinstance(value, Shard) and type(node) is Array:
                marks.setdefault(identity_of(value), _Mark(prefix_of(name) + key_name(key), value))
    for _, branch in branches:
        own = {id(mark.value): _Mark(None, mark) for mark in live[branch].marks if mark}
        found = [marks.get(identity_of(each)) or own.get(id(each)) for each in live[branch].parameters or ()]
        if any(found):
            _cut_optimizer(branch, found, live)


def _has_a_shard(live: LiveBranch) -> bool:
    return any(live.marks) or any(issubclass(cls, Shard) for cls in set(map(type, live.items.values())))


def _shared_branches(node: Node, name: str | None) -> Iterator[tuple[str | None, Branch]]:
    if type(node) is Branch and node.kind != "ranks" and not composites.description(node):
        yield name, node
        for key, child in node.items.items():
            if type(child) is Branch:
                yield from _shared_branches(child, prefix_of(name) + key_name(key))


def _cut_optimizer(optimizer: Branch, found: list[_Mark | None], live: dict[Branch, LiveBranch]) -> None:
    attrs, blank = optimizer.attrs, [None] * len(found)
    pairs = zip(found, attrs.get("parameters", blank), strict=True)
    names = [(mark and mark.name) or name for mark, name in pairs]
    forms = [
        [form[0], *mark.shard.shape] if mark and form else form
        for mark, form in zip(found, attrs.get("forms", blank), strict=True)
    ]
    optimizer.attrs = {**attrs, "forms": forms} | ({"parameters": names} if any(names) else {})
    for _, part in _shared_branches(optimizer, None):
        if len(keys := _parameter_keys(part)) == len(found):
            _cut_state(part.items["state"], {k: mark.shard for k, mark in zip(keys, found, strict=True) if mark}, live)


def _parameter_keys(part: Branch) -> list[Any]:
    """What each parameter's slots are under. A branch without PyTorch's layout has none."""
    if not all(type(part.items.get(key)) is Branch for key in ("state", "param_groups")):
        return []
    lists = (group.items.get("params") for group in part.items["param_groups"].items.values() if type(group) is Branch)
    return [key for keys in lists if type(keys) is list for key in keys]


def _cut_state(state: Branch, marks: dict[Any, Shard[Any]], live: dict[Branch, LiveBranch]) -> None:
    """A rank with no part of a parameter may never step it, so its counters are left to the ranks that do."""
    for key in marks.keys() & state.items.keys():
        if shards.is_all_elsewhere(marks[key]):
            del state.items[key]
        else:
            state.items[key] = _cut(state.items[key], marks[key])
    items = {key: item for key, item in live[state].items.items() if key in state.items or key not in marks}
    live[state] = dataclasses.replace(live[state], items=items)


def _cut(slot: Node, shard: Shard[Any]) -> Node:
    if type(slot) is Array and slot.shape == tuple(shard.value.shape) != shard.shape:
        return shards.placement_of(shard).of(slot)
    if type(slot) is Branch and slot.kind != "ranks" and not composites.description(slot):
        slot.items.update({key: _cut(item, shard) for key, item in slot.items.items()})
    return slot
