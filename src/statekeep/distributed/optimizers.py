"""An optimizer numbers its parameters from 0 on every rank. Across ranks, they and their groups go by name.

A save joins the ranks' optimizers into the one that a single process would have. A restore cuts a rank's part out.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from statekeep.distributed.messages import GroupOutline, Numbers
from statekeep.native import tree_json
from statekeep.snapshot import tree as trees
from statekeep.snapshot.tree import Branch, Node, key_name

JOINED = "joined"
"""The attribute of an optimizer that was put together from several, whose groups are therefore no program's own."""
SPREAD = "spread"
"""The attribute of one that keeps a parameter's slots on only some of the ranks that have it, as ZeRO does."""

_FOR_EACH_PARAMETER = ("parameters", "forms")
_NAMES = "param_names"


class Parameter(NamedTuple):
    key: Any
    """What its slots are stored under."""
    name: str | None
    group: int
    facts: dict[str, Any]
    """Its items of `GroupOutline.lists`."""


def find(tree: Node) -> dict[str, Branch]:
    """The optimizers of PyTorch's layout whose parameters have names, outside per-rank state."""
    found: dict[str, Branch] = {}
    waiting: list[tuple[str | None, Node]] = [(None, tree)]
    for name, node in waiting:
        if type(node) is Branch and node.kind != "ranks":
            if "parameters" not in node.attrs:
                prefix = trees.prefix_of(name)
                waiting += [(prefix + key_name(key), n) for key, n in node.items.items() if type(n) is Branch]
            elif name is not None and parameters_of(node):
                found[name] = node
    return found


def groups_of(optimizer: Branch) -> list[Branch]:
    return list(optimizer.items["param_groups"].items.values())


def parameters_of(optimizer: Branch) -> list[Parameter]:
    """None at all if the branch has another layout, or a part of it is excluded."""
    if not all(type(optimizer.items.get(key)) is Branch for key in ("state", "param_groups")):
        return []
    places = []
    for number, group in enumerate(groups_of(optimizer)):
        if type(group) is not Branch or type(keys := group.items.get("params")) is not list:
            return []
        own_names = names if type(names := group.items.get(_NAMES)) is list and len(names) == len(keys) else None
        places += [(key, number, {_NAMES: own_names[at]} if own_names else {}) for at, key in enumerate(keys)]
    names, forms = (optimizer.attrs.get(key) for key in _FOR_EACH_PARAMETER)
    if type(names) is not list or len(names) != len(places):
        return []
    forms = forms if type(forms) is list and len(forms) == len(places) else [None] * len(places)
    return [
        Parameter(key, name if type(name) is str else None, number, {**facts, "forms": form})
        for (key, number, facts), name, form in zip(places, names, forms, strict=True)
    ]


def settings_hash(group: Branch, scheduled: Sequence[Node] = ()) -> int:
    """`scheduled` are the group's items of its schedulers' lists."""
    settings = Branch("dict", {key: node for key, node in group.items.items() if key not in ("params", _NAMES)})
    return hash_of([settings, *scheduled])


def hash_of(nodes: Sequence[Node]) -> int:
    tree = Branch("list", dict(enumerate(nodes)))
    encoded = tree_json.encode(tree, lambda array: xxh3_64_intdigest(array.numpy().tobytes()))
    return xxh3_64_intdigest(msgspec.json.encode(encoded))


def with_groups(optimizer: Branch, state: Branch, groups: Sequence[tuple[Branch, Sequence[Parameter]]]) -> Branch:
    """Each group has the settings of its branch, and these parameters."""
    items = {}
    for number, (group, members) in enumerate(groups):
        own = {**group.items, "params": [each.key for each in members]}
        if _NAMES in own:
            own[_NAMES] = [each.facts.get(_NAMES) for each in members]
        items[number] = Branch(group.kind, own, group.attrs)
    every = [each for _, members in groups for each in members]
    attrs = {"parameters": [each.name for each in every], "forms": [each.facts.get("forms") for each in every]}
    parts = {"state": state, "param_groups": Branch("list", items)}
    return Branch(optimizer.kind, optimizer.items | parts, {**optimizer.attrs, **attrs})


# A rank's side of a save.


def names_by_group(optimizer: Branch) -> list[list[str | None]]:
    names: list[list[str | None]] = [[] for _ in groups_of(optimizer)]
    for parameter in parameters_of(optimizer):
        names[parameter.group].append(parameter.name)
    return names


def outline_of(optimizer: Branch, scheduled: Sequence[Sequence[Node]]) -> list[GroupOutline]:
    """`scheduled` has what `settings_hash` takes for each group."""
    pairs = zip(groups_of(optimizer), scheduled, strict=True)
    outlines = [GroupOutline([], {}, settings_hash(*pair)) for pair in pairs]
    for parameter in parameters_of(optimizer):
        outlines[parameter.group].parameters.append(parameter.name)
        for key, fact in parameter.facts.items():
            outlines[parameter.group].lists.setdefault(key, []).append(fact)
    return outlines


def renumbered(optimizer: Branch, numbers: Numbers) -> Branch:
    """It no longer says which parameters it has. Rank 0 knows, and fills that in."""
    keys = dict(zip((each.key for each in parameters_of(optimizer)), numbers.parameters, strict=True))
    state = optimizer.items["state"]
    groups = {
        number: Branch(group.kind, {k: [] if k in ("params", _NAMES) else v for k, v in group.items.items()})
        for number, group in zip(numbers.groups, groups_of(optimizer), strict=True)
    }
    attrs = {key: value for key, value in optimizer.attrs.items() if key not in _FOR_EACH_PARAMETER}
    if "strides" in attrs:
        prefixes = {f"state/{old}": f"state/{new}" for old, new in keys.items()}
        cut = ((name.split("/"), strides) for name, strides in attrs["strides"].items())
        attrs["strides"] = {"/".join([prefixes.get(top := "/".join(p[:2]), top), *p[2:]]): found for p, found in cut}
    parts = {
        "state": Branch(state.kind, {keys.get(key, key): slots for key, slots in state.items.items()}, state.attrs),
        "param_groups": Branch("dict", groups),
    }
    return Branch(optimizer.kind, optimizer.items | parts, attrs)


# Rank 0's side.


@dataclasses.dataclass
class Joined:
    """One optimizer of all ranks. Two groups are one if they share a parameter, or else their place and settings."""

    _parameters: dict[str | int, Parameter] = dataclasses.field(default_factory=dict)
    _group_count: int = 0
    _groups: dict[tuple[int, int], int] = dataclasses.field(default_factory=dict)

    def add(self, groups: Sequence[GroupOutline]) -> Numbers:
        numbers, known = Numbers([], []), self._parameters
        for place, group in enumerate(groups):
            first = len(numbers.parameters)
            names = [name or first + at for at, name in enumerate(group.parameters)]
            number = next((known[name].group for name in names if name in known), None)
            number = self._groups.get((place, group.settings_hash)) if number is None else number
            if number is None or number in numbers.groups:
                number, self._group_count = self._group_count, self._group_count + 1
            self._groups.setdefault((place, group.settings_hash), number)
            numbers.groups.append(number)
            for at, name in enumerate(names):
                if name not in known:
                    facts = {key: found[at] for key, found in group.lists.items()}
                    known[name] = Parameter(len(known), group.parameters[at], number, facts)
                numbers.parameters.append(known[name].key)
        return numbers

    def filled_in(self, union: Branch) -> Branch:
        """`union` is that of the ranks' renumbered optimizers."""
        members: Mapping[int, list[Parameter]] = {number: [] for number in range(self._group_count)}
        for parameter in self._parameters.values():
            members[parameter.group].append(parameter)
        groups = [(union.items["param_groups"].items[number], found) for number, found in members.items()]
        return with_groups(Branch(union.kind, union.items, {**union.attrs, JOINED: True}), union.items["state"], groups)
