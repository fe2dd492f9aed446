"""An optimizer that DCP saved with `flatten_optimizer_state_dict`.

Its keys are `state.<parameter>.<slot>` and `param_groups.<parameter>.<setting>`, which do not tell its groups.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node
from statekeep.snapshot.values import is_same


def nested(branch: Branch, group_sizes: Sequence[int]) -> dict[str, Node] | None:
    """Its items as DCP has them otherwise, in the target's groups if its settings allow. None for any other branch."""
    keys = [str(key).partition(".") for key in branch.items]
    if not keys or not all(part in ("state", "param_groups") and "." in rest for part, _, rest in keys):
        return None
    settings: dict[str, dict[str, Node]] = {}
    for (part, _, rest), node in zip(keys, branch.items.values(), strict=True):
        if part == "param_groups":
            settings.setdefault(rest.rpartition(".")[0], {})[rest.rpartition(".")[2]] = node
    state: dict[str, dict[str, Node]] = {}
    for (part, _, rest), node in zip(keys, branch.items.values(), strict=True):
        if part == "state":
            if (name := rest.rpartition(".")[0]) not in settings:
                return None
            state.setdefault(name, {})[rest.rpartition(".")[2]] = node
    groups = [{**settings[names[0]], "params": names} for names in _groups(settings, group_sizes)]
    return dict(trees.from_containers({"state": state, "param_groups": groups}).items)


def _groups(settings: dict[str, dict[str, Node]], sizes: Sequence[int]) -> list[list[str]]:
    """The parameters are in the order of their groups."""
    starts = set(itertools.accumulate(sizes)) if sum(sizes) == len(settings) else set()
    groups: list[list[str]] = []
    for position, (name, own) in enumerate(settings.items()):
        if not groups or position in starts or not is_same(_values(own), _values(settings[groups[-1][0]])):
            groups.append([])
        groups[-1].append(name)
    return groups


def _values(settings: dict[str, Node]) -> Any:
    return trees.to_containers(Branch("dict", settings), lambda at: at.numpy().tolist() if type(at) is Array else at)
