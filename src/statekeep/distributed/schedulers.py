"""A scheduler keeps lists with an item for each group of its optimizer. They follow the groups between layouts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from statekeep.distributed import optimizers
from statekeep.snapshot import tree as trees
from statekeep.snapshot.tree import Branch, Node, key_name, prefix_of
from statekeep.snapshot.values import is_plain

_SCHEDULES = "schedules"
"""A scheduler's attribute: the name of its optimizer's first parameter."""
_BY_GROUP = "by group"
"""The attribute of a list that is on its way to being joined."""

_FOR_EACH_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"}
_FOR_EACH_PHASE = {"_schedulers", "_milestones", "_schedule_phases"}


class GroupList(NamedTuple):
    optimizer: str
    items: list[Node]
    is_known: bool
    """If not, it is a subclass's own, and may only happen to be as long as the groups."""


def is_scheduler(node: Node) -> bool:
    return type(node) is Branch and _SCHEDULES in node.attrs


def lists_in(tree: Node, found: Mapping[str, Branch]) -> dict[str, GroupList]:
    """By name, in a live state whose optimizers are `found`."""
    by_first: dict[str | None, list[str]] = {}
    for name, optimizer in found.items():
        by_first.setdefault(optimizer.attrs["parameters"][0], []).append(name)
    lists = {}
    for name, scheduler in _schedulers(tree, None) if found else ():
        if len(owners := by_first.get(scheduler.attrs[_SCHEDULES], [])) == 1:
            count = len(optimizers.groups_of(found[owners[0]]))
            for prefix, branch in ((prefix_of(at), each) for at, each in trees.branches(scheduler, name)):
                for key, node in branch.items.items():
                    if key not in _FOR_EACH_PHASE and len(items := _items_of(node)) == count:
                        lists[prefix + key_name(key)] = GroupList(owners[0], [*items.values()], key in _FOR_EACH_GROUP)
    return lists


def _schedulers(node: Node, name: str | None) -> Iterator[tuple[str | None, Branch]]:
    if is_scheduler(node):
        yield name, node
    elif type(node) is Branch and node.kind != "ranks" and "parameters" not in node.attrs:
        for key, child in node.items.items():
            if type(child) is Branch:
                yield from _schedulers(child, prefix_of(name) + key_name(key))


def are_in(tree: Node) -> bool:
    return any(True for _ in _schedulers(tree, None))


def _items_of(node: Node) -> dict[int, Node]:
    if type(node) is Branch:
        return node.items if node.kind == "list" or _BY_GROUP in node.attrs else {}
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


def filled_in(branches: Mapping[str | None, Branch]) -> dict[str, Node]:
    """The unions of the ranks' renumbered lists, as lists again. One with holes stays as it is."""
    return {
        name: Branch("list", dict(sorted(branch.items.items())))
        for name, branch in branches.items()
        if name and _BY_GROUP in branch.attrs and len(branch.items) == max(branch.items) + 1
    }


# A restore.


class StoredLists:
    """The checkpoint's lists that go with those of a target."""

    def __init__(self, stored: Node, own: Mapping[str, GroupList]) -> None:
        nodes = {**trees.leaves(stored), **dict(trees.branches(stored))} if own else {}
        self._own = own
        self._stored = {name: items for name in own if (items := _items_of(nodes.get(name)))}

    def of_group(self, optimizer: str, number: int) -> list[Node]:
        return [self._stored[name].get(number) for name in _known(self._own, optimizer) if name in self._stored]

    def in_order(self, groups: Mapping[str, Sequence[int]]) -> dict[str, Node]:
        """`groups` has, for each group of each optimizer, the stored one that it takes after."""
        found: dict[str, Node] = {}
        for optimizer, numbers in groups.items():
            for name, own in _known(self._own, optimizer).items():
                if stored := self._stored.get(name):
                    items = [stored.get(number, item) for number, item in zip(numbers, own, strict=True)]
                    found[name] = items if is_plain(items) else Branch("list", dict(enumerate(items)))
        return found

    def left_in_place(self, groups: Mapping[str, Sequence[int]]) -> list[str]:
        """The names of a subclass's lists that may have needed to follow the groups."""
        moved = {name for name, numbers in groups.items() if list(numbers) != list(range(len(numbers)))}
        return [
            name
            for name, each in self._own.items()
            if not each.is_known
            and (stored := list(self._stored.get(name, {}).values()))
            and each.optimizer in groups
            and (each.optimizer in moved or len(stored) != len(each.items))
            and optimizers.hash_of(stored) != optimizers.hash_of(each.items)
        ]
