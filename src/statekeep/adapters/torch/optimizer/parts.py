"""Find the parts of an optimizer's state dict that have PyTorch's layout. A wrapper has them under its own keys."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import torch

from statekeep.adapters.torch.optimizer import live

Path: TypeAlias = tuple[Any, ...]
"""The keys that lead to a part."""

KEYS = ("state", "param_groups")

_DEEPEST = 4


class Part(NamedTuple):
    optimizer: torch.optim.Optimizer
    """The whole, or one of several that it combines."""
    state: dict[str, Any]
    """Some wrappers report their slots under other keys. Their `state` is empty here."""


def find(optimizer: torch.optim.Optimizer, state: Any) -> dict[Path, Part]:
    members, found = live.members_of(optimizer), {}
    for path, item in _with_groups(state, ()):
        owner = next((each for each in (optimizer, *members) if _reports(each, item["param_groups"])), None)
        if owner is None or not isinstance(item.get("state", {}), dict):
            continue
        found[path] = Part(owner, {"state": {}, **item})
        if owner is not optimizer:
            members.remove(owner)
    return found


def _with_groups(value: Any, path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    if is_part := isinstance(value, dict) and _are_groups(value.get("param_groups")):
        yield path, value
    for key, item in live.items_of(value).items():
        if type(item) in (dict, list) and not (is_part and key in KEYS) and len(path) < _DEEPEST:
            yield from _with_groups(item, (*path, key))


def _are_groups(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(g, dict) and isinstance(g.get("params"), list) for g in value)


def _reports(optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]]) -> bool:
    return [len(group["params"]) for group in groups] == live.group_sizes(optimizer)
