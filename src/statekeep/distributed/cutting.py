"""Cut from a checkpoint's tree what is other ranks' alone, and put its groups in the order of this rank's."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from statekeep.distributed import optimizers, schedulers
from statekeep.distributed.optimizers import Parameter
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node, key_name, prefix_of

_GONE: Node = object()
_AS_NONE = "\0none"
_AS_BRANCH = "\0branch"
_BESIDE = "\0beside "


def _claim(name: str, detail: str = "") -> int:
    """A hash that says that a rank has a place for this entry.

    A detail says instead that it has None or a branch there, or an optimizer that trains an array or is beside it.
    """
    return xxh3_64_intdigest(f"{name}\0{detail}".encode(errors="surrogatepass"))


def claims_of(target: Node) -> list[int]:
    """Hashes of all that it has a place for."""
    leaves = trees.leaves(target)
    claims = [_claim(name, _AS_NONE if leaf is None else "") for name, leaf in leaves.items()]
    claims += [_claim(name, _AS_BRANCH) for name, _ in trees.branches(target) if name]
    found, ties = optimizers.find(target), _Ties(leaves)
    weights = arrays_outside_optimizers(target) if found else ()
    for name, optimizer in found.items():
        claims += [_claim(name, _BESIDE + weight) for weight in weights]
        claims += [_claim(name, tied) for each in optimizers.parameters_of(optimizer) for tied in ties.of(each.name)]
    return claims


def arrays_outside_optimizers(tree: Node) -> set[str]:
    rest = trees.replaced(tree, dict.fromkeys(optimizers.find(tree)))
    return {name for name, leaf in trees.leaves(rest).items() if type(leaf) is Array}


class _Ties:
    def __init__(self, leaves: dict[str, Node]) -> None:
        self._leaves, self._names = leaves, dict[Array, list[str]]()
        for name, leaf in leaves.items():
            if type(leaf) is Array:
                self._names.setdefault(leaf, []).append(name)

    def of(self, name: str | None) -> list[str]:
        """All the names of this entry."""
        leaf = self._leaves.get(name or "")
        return self._names[leaf] if type(leaf) is Array else [name] if name else []


class Others(NamedTuple):
    """What tells that an entry is another rank's."""

    claims: Collection[int] = ()
    """Those of all ranks. It is empty if they all have the same."""
    not_held: Collection[str] = ()
    """The names that this rank did not have at the save, if that was by as many ranks."""
    is_same_size: bool = False
    own_copies: Collection[Array] = ()
    """This rank's copies of the arrays whose replicas differed."""

    def claim(self, name: str, detail: str = "") -> bool:
        return _claim(name, detail) in self.claims

    def have(self, name: str) -> bool:
        return name in self.not_held or self.claim(name)


class _Grouping(NamedTuple):
    stored_number: int
    members: list[Parameter]


class Cutter:
    def __init__(self, stored: Branch, target: Node, others: Others) -> None:
        self._others, self._own = others, trees.leaves(target)
        self._own_branches = dict(trees.branches(target))
        self._stored = trees.leaves(stored)
        self._stored_ties, self._own_ties = _Ties(self._stored), _Ties(self._own)
        self._optimizers, self._own_optimizers = optimizers.find(stored), optimizers.find(target)
        own_lists = schedulers.lists_in(target, self._own_optimizers)
        self._lists = schedulers.StoredLists(stored, self._optimizers, own_lists)
        self._groups: dict[str, list[int]] = {}
        """For each group that each of the target's optimizers is to have, the stored one that it takes after."""
        both = (name for name in self._optimizers if name in self._own_optimizers)
        self._ready = {name: self._cut_optimizer(self._optimizers[name], name) for name in both}
        self._ready |= self._lists.in_order(self._groups)

        self.placeholders: list[str] = []
        """The names at which the target has None, and other ranks have state."""
        self.tree = self._cut(stored, None) if others.claims or others.not_held else trees.replaced(stored, self._ready)
        self.lists_left_in_place = self._lists.left_in_place(self._groups)

    def _cut(self, node: Node, name: str | None) -> Node:
        is_own = name in self._own or name in self._own_branches
        if name is not None:
            if name in self._own and self._own[name] is None:
                return self._for_placeholder(node, name)
            if name in self._ready:
                return self._ready[name]
            if not is_own and self._is_all_others(node, name):
                return _GONE
            if type(node) is not Branch or not node.items or (name in self._optimizers and not is_own):
                return node
        prefix = prefix_of(name)
        items = {key: self._cut(child, prefix + key_name(key)) for key, child in node.items.items()}
        items = {key: child for key, child in items.items() if child is not _GONE}
        return node.with_items(items) if items or is_own else _GONE

    def _is_all_others(self, node: Node, name: str) -> bool:
        others = self._others
        if others.have(name) or (node is None and others.claim(name, _AS_BRANCH)):
            return True
        if name in self._optimizers or schedulers.is_scheduler(node):  # Some of their entries are in no fresh one.
            return others.claim(name, _AS_NONE) or any(others.have(each) for each, _ in _leaves(node, name))
        return others.claim(name, _AS_NONE) and not any(others.claim(each) for each, _ in _leaves(node, name))

    def _for_placeholder(self, node: Node, name: str) -> Node:
        """None otherwise takes whatever the file has, so it is left alone only for what others have a place for."""
        others, leaves = self._others, list(_leaves(node, name))
        was_own = others.is_same_size and not any(each in others.not_held for each, _ in leaves)
        is_object = name in self._optimizers or schedulers.is_scheduler(node)
        takes_values = type(node) is not Branch or (was_own and not is_object)
        if not any(others.claim(each) for each, leaf in leaves if type(leaf) is Array or not takes_values):
            return node
        self.placeholders.append(name)
        return _GONE

    def _cut_optimizer(self, stored: Branch, name: str) -> Branch:
        wanted = optimizers.names_by_group(self._own_optimizers[name])
        own = {each for names in wanted for each in names if each}
        kept, dropped = [], set()
        for parameter in optimizers.parameters_of(stored):
            names = self._stored_ties.of(parameter.name)
            if found := [parameter._replace(name=each) for each in names if each in own]:
                kept.append(found[0])
            elif any(self._is_trained_elsewhere(name, each, own) for each in names):
                dropped.add(parameter.key)
            else:
                kept.append(parameter)
        groups = optimizers.groups_of(stored)
        settings = [optimizers.settings_hash(group, self._lists.of_group(name, n)) for n, group in enumerate(groups)]
        held = [n for n in range(len(groups)) if f"{name}/param_groups/{n}/params" not in self._others.not_held]
        as_own = _grouped_as(wanted, settings, kept, held)
        stored = self._without_slots_of_others(stored, name, kept) if held and self._others.not_held else stored
        if not dropped and optimizers.JOINED not in stored.attrs and not self._others.claims:
            if as_own is not None and len(as_own) == len(groups):
                self._groups[name] = [each.stored_number for each in as_own]
            return stored
        grouping = as_own or _grouped_as_stored(len(groups), kept)
        self._groups[name] = [each.stored_number for each in grouping]
        state = stored.items["state"]
        slots = {key: slots for key, slots in state.items.items() if key not in dropped}
        new_groups = [(groups[number], members) for number, members in grouping]
        return optimizers.with_groups(stored, Branch(state.kind, slots, state.attrs), new_groups)

    def _without_slots_of_others(self, stored: Branch, name: str, parameters: list[Parameter]) -> Branch:
        """An expert that has had no gradient has no slots yet, though its namesake on another rank has."""
        if optimizers.SPREAD in stored.attrs:
            return stored
        others, state = self._others, stored.items["state"]
        slots = dict(state.items)
        for each in parameters:
            is_own_copy = type(weight := self._stored.get(each.name or "")) is Array and weight in others.own_copies
            was_in_own_optimizer = is_own_copy or optimizers.JOINED not in stored.attrs
            if each.key in slots and each.name not in others.not_held and was_in_own_optimizer:
                slots[each.key] = _without(slots[each.key], f"{name}/state/{key_name(each.key)}", others.not_held)
        own = Branch(state.kind, {key: node for key, node in slots.items() if node is not _GONE}, state.attrs)
        return Branch(stored.kind, stored.items | {"state": own}, stored.attrs)

    def _is_trained_elsewhere(self, optimizer: str, name: str, own: Collection[str]) -> bool:
        """On another rank, or here under another name: two stages' copies of a weight are one in a single process."""
        others = self._others
        if name in self._own:
            return others.claim(optimizer, name) or any(each in own for each in self._own_ties.of(name))
        # A rank that has the weight and the optimizer will say so if they do not fit.
        return others.claim(optimizer, _BESIDE + name) or (name in others.not_held and not others.claim(name))


def _leaves(node: Node, name: str) -> Iterator[tuple[str, Node]]:
    if type(node) is Branch and node.items:
        return ((f"{name}/{inner}", leaf) for inner, leaf in trees.leaves(node).items())
    return iter([(name, node)])


def _without(node: Node, name: str, names: Collection[str]) -> Node:
    if type(node) is not Branch or not node.items:
        return _GONE if name in names else node
    items = {key: _without(child, f"{name}/{key_name(key)}", names) for key, child in node.items.items()}
    return node.with_items(kept) if (kept := {key: n for key, n in items.items() if n is not _GONE}) else _GONE


def _grouped_as(
    wanted: list[list[str | None]], settings: Sequence[int], parameters: list[Parameter], held: list[int]
) -> list[_Grouping] | None:
    """None unless these are just the stored parameters, and those of each group were saved with equal settings.

    An empty group takes after one of the `held` ones that is left over, and if it can, after the one in its place.
    """
    by_name = {each.name: each for each in parameters}
    groups = [[by_name.pop(name) for name in names if name in by_name] for names in wanted]
    if not sum(map(len, wanted)) == sum(map(len, groups)) == len(parameters):
        return None
    if any(len({settings[each.group] for each in members}) > 1 for members in groups):
        return None
    numbers = {place: members[0].group for place, members in enumerate(groups) if members}
    spare = sorted(set(held).difference(numbers.values()))
    numbers |= {place: place for place in spare if place < len(groups) and place not in numbers}
    rest = iter(sorted(set(spare).difference(numbers.values())))
    return [
        _Grouping(numbers[place] if place in numbers else next(rest, 0), members)
        for place, members in enumerate(groups)
    ]


def _grouped_as_stored(count: int, parameters: list[Parameter]) -> list[_Grouping]:
    found = [_Grouping(number, [each for each in parameters if each.group == number]) for number in range(count)]
    return [each for each in found if each.members]
