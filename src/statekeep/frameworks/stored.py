"""The stored side of a restore: entries by name, and an account of which were used."""

from typing import Any

from statekeep.state import tree as trees
from statekeep.state.selection import Filter
from statekeep.state.tree import Branch, Node, Snapshot, key_name, prefix_of


class Stored:
    def __init__(self, snapshot: Snapshot, keep: Filter) -> None:
        self.leaves: dict[Any, Node] = trees.leaves(snapshot.tree)
        self.branches = dict(trees.branches(snapshot.tree))
        """Every branch by name, with those that only the slashes in a flat file's keys imply."""
        self.unused = dict.fromkeys(self.leaves)
        self._keep = keep
        self._gaps = set(snapshot.excluded)
        self._above_gaps = {name[:at] for name in self._gaps for at, char in enumerate(name) if char == "/"}
        for name, branch in list(self.branches.items()):
            for key, node in branch.items.items():
                if type(key) is str and "/" in key:
                    self._imply(prefix_of(name), key.split("/"), node)

    def _imply(self, prefix: str, parts: list[str], node: Node) -> None:
        for cut in reversed(range(1, len(parts))):
            name = prefix + "/".join(parts[:cut])
            known = self.branches.get(name)
            if known is None:
                node = self.branches[name] = Branch("dict", {parts[cut]: node}, _IMPLIED)
                continue
            if known.attrs is _IMPLIED:
                known.items.setdefault(parts[cut], node)
            return

    def node(self, name: str | None) -> Node:
        """KeyError if the file has nothing by that name."""
        if name is None:
            return self.branches[None] if None in self.branches else self.leaves[""]
        return self.leaves[name] if name in self.leaves else self.branches[name]

    def names_under(self, name: str | None, node: Node) -> list[str]:
        if type(node) is not Branch or not node.items:
            return [name or ""]
        prefix = prefix_of(name)
        return [found for key, child in node.items.items() for found in self.names_under(prefix + key_name(key), child)]

    def is_gap(self, name: str) -> bool:
        """Whether this name was left out on purpose, when it was saved or now."""
        if name in self._above_gaps or (self._keep and not self._keep.keeps(name)):
            return True
        while self._gaps and name:
            if name in self._gaps:
                return True
            name = name.rpartition("/")[0]
        return "" in self._gaps


_IMPLIED = {"implied": True}
