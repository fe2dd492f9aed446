"""A scheduler keeps lists with an item for each group of its optimizer. They follow the groups between layouts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from statekeep.distributed import optimizers
from statekeep.snapshot import tree as trees
from statekeep.snapshot.tree import Branch, Node, key_name, prefix_of
from statekeep.snapshot.values import is_plain

_SCHEDULES = "schedules"
"""A scheduler's attribute: the name of its optimizer."""
_BY_GROUP = "by group"
"""The attribute of a list whose keys are the numbers of a joined optimizer's groups."""

_FOR_EACH_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"}
_FOR_EACH_PHASE = {"_schedulers", "_milestones", "_schedule_phases"}


class GroupList(NamedTuple):
    optimizer: str
    items: list[Node]
    is_known: bool
    """If not, it is a subclass's own, and may only happen to be as long as the groups."""


def is_scheduler(node: Node) -> bool:
    return type(node) is Branch and _SCHEDULES in node.attrs


def are_in(tree: Node) -> bool:
    return any(True for _ in _schedulers(tree, None))


def lists_in(tree: Node, found: Mapping[str, Branch]) -> dict[str, GroupList]:
    """By name, in a live state whose optimizers are `found`."""
    lists = {}
    for name, scheduler in _schedulers(tree, None) if found else ():
        if (optimizer := scheduler.attrs[_SCHEDULES]) in found:
            count = len(optimizers.groups_of(found[optimizer]))
            for at, branch in trees.branches(scheduler, name):
                for key, node in branch.items.items():
                    if key not in _FOR_EACH_PHASE and len(items := [*_items_of(node).values()]) == count:
                        lists[prefix_of(at) + key_name(key)] = GroupList(optimizer, items, key in _FOR_EACH_GROUP)
    return lists


def _schedulers(node: Node, name: str | None) -> Iterator[tuple[str | None, Branch]]:
    if is_scheduler(node):
        yield name, node
    elif type(node) is Branch and node.kind != "ranks" and "parameters" not in node.attrs:
        for key, child in node.items.items():
            if type(child) is Branch:
                yield from _schedulers(child, prefix_of(name) + key_name(key))


def _is_by_group(node: Node) -> bool:
    return type(node) is Branch and _BY_GROUP in node.attrs


def _items_of(node: Node) -> dict[int, Node]:
    if type(node) is Branch:
        return node.items if node.kind == "list" or _is_by_group(node) else {}
    return dict(enumerate(node)) if type(node) is list else {}


def _known(lists: Mapping[str, GroupList], optimizer: str) -> dict[str, list[Node]]:
    return {name: each.items for name, each in lists.items() if each.is_known and each.optimizer == optimizer}


# A save.


def items_by_group(tree: Node, found: Mapping[str, Branch], optimizer: str) -> list[list[Node]]:
    lists = _known(lists_in(tree, found), optimizer).values()
    return [[items[number] for items in lists] for number in range(len(optimizers.groups_of(found[optimizer])))]


def renumbered(tree: Node, found: Mapping[str, Branch], groups: Mapping[str, Sequence[int]]) -> dict[str, Node]:
    """The lists, with their items under the numbers that each optimizer's groups have on all ranks."""
    lists = lists_in(tree, found)
    return {
        name: Branch("dict", dict(zip(numbers, items, strict=True)), {_BY_GROUP: True})
        for optimizer, numbers in groups.items()
        for name, items in _known(lists, optimizer).items()
    }


def filled_in(union: Node) -> dict[str, Node]:
    """The unions of the ranks' renumbered lists, as lists again. One with holes stays as it is."""
    return {
        name: Branch("list", branch.items, branch.attrs)
        for top, scheduler in _schedulers(union, None)
        for name, branch in trees.branches(scheduler, top)
        if name and _is_by_group(branch) and list(branch.items) == list(range(len(branch.items)))
    }


# A restore.


class StoredLists:
    """The checkpoint's lists that go with those of a target. `found` are the checkpoint's optimizers."""

    def __init__(self, stored: Node, found: Mapping[str, Branch], own: Mapping[str, GroupList]) -> None:
        self._own = {name: each for name, each in own.items() if each.optimizer in found}
        self._joined = {name for name, each in found.items() if optimizers.JOINED in each.attrs}
        self._nodes: dict[str | None, Node] = dict(
            [*trees.leaves(stored).items(), *trees.branches(stored)] if own else []
        )
        self._by_group = {
            name: _items_of(node)
            for name, each in self._own.items()
            if each.is_known and _goes_by_groups_of(node := self._nodes.get(name), found[each.optimizer])
        }

    def of_group(self, optimizer: str, number: int) -> list[Node]:
        return [self._by_group[name].get(number) for name in _known(self._own, optimizer) if name in self._by_group]

    def in_order(self, groups: Mapping[str, Sequence[int]]) -> dict[str, Node]:
        """`groups` has, for each group that each optimizer is to have, the stored one that it takes after."""
        found: dict[str, Node] = {}
        for name, stored in self._by_group.items():
            if (numbers := groups.get(self._own[name].optimizer)) is not None and stored.keys() >= set(numbers):
                items = [stored[number] for number in numbers]
                found[name] = items if is_plain(items) else Branch("list", dict(enumerate(items)))
        return found

    def left_in_place(self, groups: Mapping[str, Sequence[int]]) -> list[str]:
        """The names of the other lists that may have needed to follow the groups."""
        moved = {name for name, numbers in groups.items() if list(numbers) != list(range(len(numbers)))}
        moved |= self._joined
        return [
            name
            for name, each in self._own.items()
            if name not in self._by_group
            and each.optimizer in groups
            and (stored := list(_items_of(self._nodes.get(name)).values()))
            and (each.optimizer in moved or len(stored) != len(each.items))
            and optimizers.hash_of(stored) != optimizers.hash_of(each.items)
        ]


def _goes_by_groups_of(node: Node, optimizer: Branch) -> bool:
    """A list is shorter if the optimizer was given a group after the scheduler was made."""
    if optimizers.JOINED in optimizer.attrs:
        return _is_by_group(node)
    return len(_items_of(node)) == len(optimizers.groups_of(optimizer))
