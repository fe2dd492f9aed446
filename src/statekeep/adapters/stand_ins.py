"""Values that can be saved only inside a certain kind of object, which hands out a stand-in for each."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

from statekeep.adapters import containers
from statekeep.adapters.base import Items, LiveBranch
from statekeep.snapshot.tree import KINDS, MAX_DEPTH

TakeApart: TypeAlias = Callable[[Any], LiveBranch | None]


class StandIn:
    """A value, already taken apart."""

    def __init__(self, value: object, branch: LiveBranch) -> None:
        self.value, self.branch = value, branch


def with_stand_ins(live: LiveBranch, take_apart: TakeApart, parents: tuple[int, ...] = ()) -> LiveBranch:
    """The branch with a stand-in for each value that `take_apart` knows, also within its lists, tuples and dicts."""
    found = {key: branch for key, item in live.items.items() if (branch := _branch_of(item, take_apart, parents))}
    if not found:
        return live
    load, rebuild = live.load, live.rebuild
    return dataclasses.replace(
        live,
        items={key: StandIn(item, found[key]) if key in found else item for key, item in live.items.items()},
        load=None if load is None else lambda items, attrs: load(_real(items), attrs),
        rebuild=None if rebuild is None else lambda items: rebuild(_real(items)),
    )


def _branch_of(value: Any, take_apart: TakeApart, parents: tuple[int, ...]) -> LiveBranch | None:
    if type(value) not in KINDS and not isinstance(value, tuple):
        return take_apart(value)
    if id(value) in parents or len(parents) > MAX_DEPTH or (plain := containers.as_branch(value)) is None:
        return None
    changed = with_stand_ins(plain, take_apart, (*parents, id(value)))
    return None if changed is plain else changed


def _real(items: Items) -> Items:
    return {key: item.value if type(item) is StandIn else item for key, item in items.items()}
