"""What each entry of a live state is to the program: a parameter, an optimizer's slot, a buffer."""

import functools
from collections.abc import Callable

from statekeep.adapters import table as adapters
from statekeep.adapters.base import LiveBranch
from statekeep.adapters.base import Role as LiveRole
from statekeep.objects.capture import Walked
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.ranks import Described, Role
from statekeep.snapshot.tree import Branch, Node, key_name, prefix_of


def describer(walked: Walked) -> Callable[[str], Described]:
    """It looks at the state only once it is asked, since most saves find no entry that differs between ranks."""
    roles = functools.cache(lambda: _Roles(walked).by_name)
    return lambda name: roles().get(name, Described(Role.LOOSE))


class _Roles:
    def __init__(self, walked: Walked) -> None:
        self._live = walked.live
        self.by_name: dict[str, Described] = {}
        self._of_tensors: dict[int, Described] = {}
        """By the `id` of a model's tensor."""
        for live in walked.live.values():
            self._note_tensors(live)
        if type(walked.tree) is Branch:
            self._visit(walked.tree, None, Role.LOOSE)
        for _, branch in trees.branches(walked.tree):
            for name in filter(None, branch.attrs.get("parameters", ())):
                if self.by_name.get(name, Described(Role.LOOSE)).role is not Role.PARAMETER:
                    self.by_name[name] = Described(Role.PARAMETER)

    def _note_tensors(self, live: LiveBranch) -> None:
        if live.owner is not None and (model := adapters.as_training_object(live.owner)):
            found = {id(tensor): Described(Role.BUFFER) for tensor in model.named_tensors().values()}
            found |= {id(weight): Described(Role.PARAMETER) for weight in model.weights()}
            found |= {id(weight): Described(Role.PARAMETER, ranks) for weight, ranks in model.synchronised_weights()}
            self._of_tensors |= found

    def _visit(self, branch: Branch, name: str | None, around: Role) -> None:
        live = self._live.get(branch)
        if {"state", "param_groups"} <= branch.items.keys() or (live and live.parameters is not None):
            around = Role.SLOT
        elif around is Role.LOOSE and live and live.role is not LiveRole.CONTAINER:
            around = Role.IN_OBJECT
        values = live.items.values() if live else [None] * len(branch.items)
        for (key, node), value in zip(branch.items.items(), values, strict=True):
            child = prefix_of(name) + key_name(key)
            self.by_name[child] = described = self._describe(node, value, around)
            if type(node) is Branch:
                self._visit(node, child, described.role)

    def _describe(self, node: Node, value: object, around: Role) -> Described:
        if id(value) in self._of_tensors:
            return self._of_tensors[id(value)]
        array_type = adapters.array_type(value) if type(node) is Array else None
        return Described(Role.PARAMETER if array_type and "parameter" in array_type.traits(value).split() else around)
