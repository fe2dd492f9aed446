"""Look a snapshot's entries and branches up by name."""

from typing import Any

from statekeep.snapshot import tree as trees
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import Branch, Node, Snapshot, key_name, prefix_of

_IMPLIED = {"implied": True}


class NameIndex:
    """The root's name is None. `name_filter` is the one that the snapshot was selected with."""

    def __init__(self, snapshot: Snapshot, name_filter: NameFilter) -> None:
        self.leaves: dict[Any, Node] = trees.leaves(snapshot.tree)
        self.branches = dict(trees.branches(snapshot.tree))
        """Every branch by name, with those that only the slashes in a flat file's keys imply."""
        self._name_filter, self._origin = name_filter, snapshot.origin
        self._excluded = set(snapshot.excluded)
        self._parents_of_excluded = {
            name[:at] for name in self._excluded for at, char in enumerate(name) if char == "/"
        }
        for name, branch in list(self.branches.items()):
            for key, node in branch.items.items():
                if type(key) is str and "/" in key:
                    self._add_implied_branches(prefix_of(name), key.split("/"), node)

    def _add_implied_branches(self, prefix: str, parts: list[str], node: Node) -> None:
        for cut in reversed(range(1, len(parts))):
            name = prefix + "/".join(parts[:cut])
            known = self.branches.get(name)
            if known is None:
                node = self.branches[name] = Branch("dict", {parts[cut]: node}, _IMPLIED)
                continue
            if known.attrs is _IMPLIED:
                known.items.setdefault(parts[cut], node)
            return

    def replace_items(self, name: str | None, items: dict[Any, Node]) -> list[str]:
        """Change a branch, and return the names of its new entries."""
        branch = self.branches[name]
        for old in names_under(name, branch):
            self.leaves.pop(old, None)
        branch.items = items
        new = {prefix_of(name) + key: leaf for key, leaf in trees.leaves(branch).items()}
        self.leaves |= new
        self.branches |= trees.branches(branch, name)
        return list(new)

    def __contains__(self, name: str | None) -> bool:
        return name is None or name in self.leaves or name in self.branches

    def __getitem__(self, name: str | None) -> Node:
        if name is None:
            return self.branches[None] if None in self.branches else self.leaves[""]
        return self.leaves[name] if name in self.leaves else self.branches[name]

    def is_excluded(self, name: str) -> bool:
        """Whether this name was left out on purpose, when it was saved or now."""
        return self._is_listed(name) or (bool(self._name_filter) and self._is_filtered(name))

    def may_stay_unused(self, name: str) -> bool:
        """For an entry that the snapshot has. `include` chose it, and is not asked again under its new name."""
        return self._is_listed(name) or self._name_filter.excludes(name)

    def _is_filtered(self, name: str) -> bool:
        """`exclude` may also name a place that only the target has."""
        name_filter, earlier = self._name_filter, self._origin.earlier_name(name)
        if name_filter.excludes(name) or name_filter.excludes(earlier):
            return True
        return not name_filter.selects(earlier) and not name_filter.selects(name)

    def _is_listed(self, name: str) -> bool:
        if name in self._parents_of_excluded:
            return True
        while self._excluded and name:
            if name in self._excluded:
                return True
            name = name.rpartition("/")[0]
        return "" in self._excluded


def names_under(name: str | None, node: Node) -> list[str]:
    """The names of the entries at or below a node that has this name."""
    if type(node) is not Branch or not node.items:
        return [name or ""]
    prefix = prefix_of(name)
    return [found for key, child in node.items.items() for found in names_under(prefix + key_name(key), child)]
