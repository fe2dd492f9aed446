"""Take a part of a snapshot: `root`, `include`, `exclude` and `rename`, in that order."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from statekeep.errors import MismatchError, printable, warn
from statekeep.snapshot import tree as trees
from statekeep.snapshot.origin import Origin
from statekeep.snapshot.renaming import Rename, rename_parameter_records, renamed, renamer
from statekeep.snapshot.tree import Branch, Node, Snapshot, key_name, prefix_of

Patterns: TypeAlias = str | Iterable[str] | None

_ABSENT = object()


class NameFilter:
    """Shell globs on names. A pattern that matches a branch matches everything in it."""

    def __init__(self, include: Patterns = None, exclude: Patterns = None) -> None:
        self._include = None if include is None else _compile("include", include)
        self._exclude = _compile("exclude", exclude or ())
        self._used: set[tuple[str, str]] = set()

    def __bool__(self) -> bool:
        return self._include is not None or bool(self._exclude)

    @property
    def exclusions(self) -> list[str]:
        return [pattern for _, pattern in self._exclude]

    def narrowed_to(self, include: Iterable[str]) -> "NameFilter":
        """A filter that includes only these, with the same exclusions."""
        return NameFilter(include, self.exclusions)

    def selects(self, name: str) -> bool:
        included = self._include is None or self._matches(self._include, name)
        return not self._matches(self._exclude, name) and included

    def excludes(self, name: str) -> bool:
        """Whether nothing at or under `name` is selected."""
        return self._matches(self._exclude, name)

    def _matches(self, patterns: dict[tuple[str, str], re.Pattern[str]], name: str) -> bool:
        hits = [key for key, regex in patterns.items() if regex.match(name)]
        self._used.update(hits)
        return bool(hits)

    def warn_of_unused(self) -> None:
        for key in (*(self._include or ()), *self._exclude):
            if key not in self._used:
                self._used.add(key)
                warn(f'{key[0]}="{key[1]}" matches nothing. Names are paths, like "model/fc.weight".')


def renamed_branch(rename: Callable[[str], str], name: str) -> str:
    """A pattern may be written for the entry, or for those below it."""
    return new if (new := rename(name)) != name else rename(f"{name}/").removesuffix("/")


def _compile(option: str, patterns: str | Iterable[str]) -> dict[tuple[str, str], re.Pattern[str]]:
    return {
        (option, pattern): re.compile(
            f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '/*')}|{re.escape(pattern)}(/|\\Z)"
        )
        for pattern in ([patterns] if isinstance(patterns, str) else patterns)
    }


def select(
    snapshot: Snapshot, root: str | None = None, name_filter: NameFilter | None = None, rename: Rename = None
) -> Snapshot:
    """The chosen part of a snapshot. What the filter drops is added to its `excluded`."""
    if root := (root or "").rstrip("/"):
        snapshot = _rooted(snapshot, root)
    if name_filter:
        dropped: list[str] = []
        tree = _filtered(snapshot.tree, None, name_filter, dropped)
        origin = snapshot.origin if snapshot.origin.is_renamed_by_user else Origin(snapshot.origin.root)
        snapshot = dataclasses.replace(snapshot, tree=tree, excluded=snapshot.excluded + dropped, origin=origin)
    if rename:
        origin = dataclasses.replace(snapshot.origin, is_renamed_by_user=True)
        snapshot = renamed(dataclasses.replace(snapshot, origin=origin), renamer(rename))
    return snapshot


def for_rank(snapshot: Snapshot, rank: int) -> Snapshot:
    """One process's view: each per-rank branch is replaced by that rank's child.

    A rank that has no child gets the lowest rank's where the branch allows it, and otherwise the name counts
    as excluded.
    """
    if not any(branch.kind == "ranks" for _, branch in trees.branches(snapshot.tree)):
        return snapshot
    absent: list[str] = []
    tree = _for_rank(snapshot.tree, None, rank, absent)
    tree = Branch("dict", {}) if tree is _ABSENT else tree
    return dataclasses.replace(snapshot, tree=tree, excluded=snapshot.excluded + absent)


def _for_rank(node: Node, name: str | None, rank: int, absent: list[str]) -> Node:
    if type(node) is not Branch:
        return node
    if node.kind == "ranks":
        if rank in node.items or (node.attrs.get("shared") and node.items):
            return _for_rank(node.items.get(rank, next(iter(node.items.values()))), name, rank, absent)
        absent.append(name or "")
        return _ABSENT
    items = {key: _for_rank(child, prefix_of(name) + key_name(key), rank, absent) for key, child in node.items.items()}
    return node.with_items({key: child for key, child in items.items() if child is not _ABSENT})


def subtree(tree: Node, name: str) -> Node:
    """The node of that name, or a dict of all that lies under it in flat keys. KeyError if there is none."""
    under: dict[Any, Node] = {}
    for key, node in tree.items.items() if type(tree) is Branch else ():
        text = key_name(key)
        if text == name:
            return node
        if text.startswith(name + "/"):
            under[text[len(name) + 1 :]] = node
        elif name.startswith(text + "/"):
            try:
                return subtree(node, name[len(text) + 1 :])
            except KeyError:
                continue
    if not under:
        raise KeyError(name)
    return Branch("dict", under)


def _rooted(snapshot: Snapshot, root: str) -> Snapshot:
    try:
        tree = subtree(snapshot.tree, root)
    except KeyError:
        tops = list(dict.fromkeys(name.partition("/")[0] for name in trees.leaves(snapshot.tree)))
        shown = ", ".join(map(printable, tops[:12])) + (", ..." if len(tops) > 12 else "")
        raise MismatchError(
            f'{snapshot.source} has nothing under root="{root}". Its top level holds: {shown}.'
        ) from None

    def relative(name: str) -> str | None:
        return name[len(root) + 1 :] if name.startswith(root + "/") else None

    excluded = [short for name in snapshot.excluded if (short := relative(name)) is not None]
    tree = rename_parameter_records(tree, relative)
    return dataclasses.replace(snapshot, tree=tree, excluded=excluded, origin=Origin(root))


def _filtered(node: Node, name: str | None, name_filter: NameFilter, dropped: list[str]) -> Node:
    if type(node) is not Branch or not node.items:
        if name is None or name_filter.selects(name):
            return node
        dropped.append(name)
        return _ABSENT
    items = {
        key: kept
        for key, child in node.items.items()
        if (kept := _filtered(child, prefix_of(name) + key_name(key), name_filter, dropped)) is not _ABSENT
    }
    return node.with_items(items) if items or name is None else _ABSENT
