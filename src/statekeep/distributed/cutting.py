"""Cut from a checkpoint's tree what is other ranks' alone, and put its groups in the order of this rank's."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from statekeep.distributed import optimizers, schedulers
from statekeep.distributed.optimizers import Parameter
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node, key_name, prefix_of

_GONE: Node = object()


def claim(name: str, parameter: str = "") -> int:
    """To an entry, or to the slots of a parameter in the optimizer of that name."""
    return xxh3_64_intdigest(f"{name}\0{parameter}".encode(errors="surrogatepass"))


class Others(NamedTuple):
    """What tells that an entry is another rank's."""

    claims: Collection[int]
    """To all that the ranks have a place for."""
    not_held: Collection[str]
    """The names that this rank did not have at the save."""
    is_same_size: bool

    def have(self, name: str) -> bool:
        return name in self.not_held or claim(name) in self.claims


class _Grouping(NamedTuple):
    stored_number: int
    members: list[Parameter]


class Cutter:
    """Without `others`, nothing is cut, and only the schedulers' lists are put in order."""

    def __init__(self, stored: Branch, target: Node, others: Others | None) -> None:
        self._others = others or Others((), (), False)
        self._stored, self._own = trees.leaves(stored), trees.leaves(target)
        self._own_branches = dict(trees.branches(target))
        self._optimizers, self._own_optimizers = optimizers.find(stored), optimizers.find(target)
        self._lists = schedulers.StoredLists(stored, schedulers.lists_in(target, self._own_optimizers))
        self._names_of: dict[Array, list[str]] = {}
        for name, leaf in self._stored.items():
            if type(leaf) is Array:
                self._names_of.setdefault(leaf, []).append(name)
        self._groups: dict[str, list[int]] = {}
        """For each group of each of the target's optimizers, the stored one that it takes after."""
        both = (name for name in self._optimizers if name in self._own_optimizers)
        self._cut_optimizers = {name: self._cut_optimizer(self._optimizers[name], name) for name in both}

        self.placeholders: list[str] = []
        """The names at which the target has None, and other ranks have state."""
        self.tree = trees.replaced(self._cut(stored, None) if others else stored, self._lists.in_order(self._groups))
        self.lists_left_in_place = self._lists.left_in_place(self._groups)

    def _cut(self, node: Node, name: str | None) -> Node:
        if name is not None:
            is_own = name in self._own or name in self._own_branches
            if name in self._own and self._own[name] is None:
                return self._for_placeholder(node, name)
            if name in self._cut_optimizers:
                return self._cut_optimizers[name]
            if type(node) is not Branch or not node.items:
                return _GONE if not is_own and self._others.have(name) else node
            if name in self._optimizers and name not in self._own_branches:
                return _GONE if self._others.have(f"{name}/param_groups/0/params") else node
            if schedulers.is_scheduler(node) and not is_own:
                return _GONE if any(self._others.have(f"{name}/{inner}") for inner in trees.leaves(node)) else node
        prefix = prefix_of(name)
        items = {key: self._cut(child, prefix + key_name(key)) for key, child in node.items.items()}
        items = {key: child for key, child in items.items() if child is not _GONE}
        return node.with_items(items) if items or name in self._own_branches or name in self._own else _GONE

    def _for_placeholder(self, node: Node, name: str) -> Node:
        """None otherwise takes whatever the file has, so it is left alone only for what others have a place for."""
        leaves = {f"{name}/{inner}".rstrip("/"): leaf for inner, leaf in trees.leaves(node).items()}
        is_object = name in self._optimizers or schedulers.is_scheduler(node)
        was_own = self._others.is_same_size and not any(each in self._others.not_held for each in leaves)
        if type(node) is not Branch or (was_own and not is_object):
            leaves = {each: leaf for each, leaf in leaves.items() if type(leaf) is Array}
        if not any(map(self._others.have, leaves)):
            return node
        self.placeholders.append(name)
        return _GONE

    def _tied_names(self, name: str | None) -> list[str]:
        """In the checkpoint."""
        leaf = self._stored.get(name or "")
        return self._names_of[leaf] if type(leaf) is Array else [name] if name else []

    def _cut_optimizer(self, stored: Branch, name: str) -> Branch:
        wanted = optimizers.names_by_group(self._own_optimizers[name])
        own = {each for names in wanted for each in names if each}
        own_arrays = {id(leaf) for each in own if type(leaf := self._own.get(each)) is Array}
        kept, dropped = [], set()
        for parameter in optimizers.parameters_of(stored):
            names = self._tied_names(parameter.name)
            if found := [parameter._replace(name=each) for each in names if each in own]:
                kept.append(found[0])
            elif any(self._is_trained_elsewhere(name, each, own_arrays) for each in names):
                dropped.add(parameter.key)
            else:
                kept.append(parameter)
        groups = optimizers.groups_of(stored)
        settings = [optimizers.settings_hash(group, self._lists.of_group(name, n)) for n, group in enumerate(groups)]
        as_own = _grouped_as(wanted, settings, kept)
        if as_own is not None:
            self._groups[name] = [each.stored_number for each in as_own]
        if not dropped and optimizers.JOINED not in stored.attrs and not self._others.claims:
            return stored
        state = stored.items["state"]
        slots = {key: slots for key, slots in state.items.items() if key not in dropped}
        grouping = as_own or _grouped_as_stored(len(groups), kept)
        new_groups = [(groups[number], members) for number, members in grouping]
        return optimizers.with_groups(stored, Branch(state.kind, slots, state.attrs), new_groups)

    def _is_trained_elsewhere(self, optimizer: str, name: str, own_arrays: Collection[int]) -> bool:
        """On another rank, or here under another name: two stages' copies of a weight are one in a single process."""
        if name in self._own:
            return id(self._own[name]) in own_arrays or claim(optimizer, name) in self._others.claims
        return self._others.have(name)


def _grouped_as(
    wanted: Iterable[list[str | None]], settings: Sequence[int], parameters: list[Parameter]
) -> list[_Grouping] | None:
    """None unless these are just the stored parameters, and those of each group were saved with equal settings."""
    by_name, found = {each.name: each for each in parameters}, []
    for number, names in enumerate(wanted):
        members = [by_name.pop(name) for name in names if name in by_name]
        if len(members) < len(names) or len({settings[each.group] for each in members}) > 1:
            return None
        found.append(_Grouping(members[0].group if members else min(number, len(settings) - 1), members))
    return found if sum(len(each.members) for each in found) == len(parameters) else None


def _grouped_as_stored(count: int, parameters: list[Parameter]) -> list[_Grouping]:
    found = [_Grouping(number, [each for each in parameters if each.group == number]) for number in range(count)]
    return [each for each in found if each.members]
