"""Take a part of a snapshot: `root`, `include`, `exclude` and `rename`, in that order."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from statekeep.errors import MismatchError, printable, warn
from statekeep.state import tree as trees
from statekeep.state.tree import RUN_KEY, Branch, Node, Snapshot, key_name, prefix_of

Patterns: TypeAlias = str | Iterable[str] | None
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str] | None
_Path: TypeAlias = tuple[tuple[Branch, Any], ...]


class Filter:
    """Shell globs on names. A pattern that matches a branch matches everything in it."""

    def __init__(self, include: Patterns = None, exclude: Patterns = None) -> None:
        self._include = None if include is None else _compile("include", include)
        self._exclude = _compile("exclude", exclude or ())
        self._used: set[tuple[str, str]] = set()

    def __bool__(self) -> bool:
        return self._include is not None or bool(self._exclude)

    def within(self, include: Iterable[str]) -> "Filter":
        """A filter with the same exclusions."""
        return Filter(include, [pattern for _, pattern in self._exclude])

    def keeps(self, name: str) -> bool:
        included = self._include is None or self._matches(self._include, name)
        return not self._matches(self._exclude, name) and included

    def excludes(self, name: str) -> bool:
        """Whether nothing at or under `name` is kept."""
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


def _compile(option: str, patterns: str | Iterable[str]) -> dict[tuple[str, str], re.Pattern[str]]:
    return {
        (option, pattern): re.compile(
            f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '/*')}|{re.escape(pattern)}(/|\\Z)"
        )
        for pattern in ([patterns] if isinstance(patterns, str) else patterns)
    }


def select(snapshot: Snapshot, root: str | None = None, keep: Filter | None = None, rename: Rename = None) -> Snapshot:
    """The chosen part of a snapshot. What the filter drops is added to its `excluded`."""
    if root := (root or "").rstrip("/"):
        snapshot = _rooted(snapshot, root)
    if keep:
        dropped: list[str] = []
        tree = _filtered(snapshot.tree, None, keep, dropped)
        snapshot = dataclasses.replace(snapshot, tree=tree, excluded=snapshot.excluded + dropped)
    if rename:
        snapshot = renamed(snapshot, renamer(rename))
    return snapshot


def without_run(snapshot: Snapshot) -> Snapshot:
    """The user's state alone, without a run's own counters and generators."""
    tree = snapshot.tree
    if type(tree) is not Branch or RUN_KEY not in tree.items:
        return snapshot
    items = {key: node for key, node in tree.items.items() if key != RUN_KEY}
    return dataclasses.replace(snapshot, tree=tree.holding(items))


def for_rank(snapshot: Snapshot, rank: int) -> Snapshot:
    """One process's view: each per-rank branch is replaced by that rank's child.

    A rank that the save did not have gets rank 0's where the branch allows it, and otherwise a known gap.
    """
    gaps: list[str] = []

    def visit(node: Node, name: str | None) -> Node:
        if type(node) is not Branch:
            return node
        if node.kind == "ranks":
            if rank in node.items or (node.attrs.get("shared") and node.items):
                return visit(node.items.get(rank, node.items.get(0)), name)
            gaps.append(name or "")
            return _ABSENT
        items = {key: visit(child, prefix_of(name) + key_name(key)) for key, child in node.items.items()}
        return node.holding({key: child for key, child in items.items() if child is not _ABSENT})

    if not any(branch.kind == "ranks" for _, branch in trees.branches(snapshot.tree)):
        return snapshot
    tree = visit(snapshot.tree, None)
    tree = Branch("dict", {}) if tree is _ABSENT else tree
    return dataclasses.replace(snapshot, tree=tree, excluded=snapshot.excluded + gaps)


_ABSENT = object()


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
    return dataclasses.replace(snapshot, tree=_follow_names(tree, relative), excluded=excluded)


def _filtered(node: Node, name: str | None, keep: Filter, dropped: list[str]) -> Node:
    if type(node) is not Branch or not node.items:
        if name is None or keep.keeps(name):
            return node
        dropped.append(name)
        return _ABSENT
    items = {
        key: kept
        for key, child in node.items.items()
        if (kept := _filtered(child, prefix_of(name) + key_name(key), keep, dropped)) is not _ABSENT
    }
    return node.holding(items) if items or name is None else _ABSENT


def renamer(rename: Rename) -> Callable[[str], str]:
    if callable(rename):
        return rename
    try:
        rules = [(re.compile(pattern), replacement) for pattern, replacement in (rename or {}).items()]
        for regex, replacement in rules:
            regex.sub(replacement, "")
    except re.error as error:
        raise ValueError(f"rename holds a bad regular expression, {error.pattern!r}: {error}.") from None

    def apply(name: str) -> str:
        for regex, replacement in rules:
            name = regex.sub(replacement, name)
        return name

    return apply


def renamed(snapshot: Snapshot, rename: Callable[[str], str]) -> Snapshot:
    """Move each leaf to its new name. Containers keep their kind where the path through them survives."""
    tree = snapshot.tree
    if type(tree) is not Branch:
        name = rename("")
        return dataclasses.replace(snapshot, tree=Branch("dict", {name: tree}) if name else tree)
    root = Branch(tree.kind, {}, tree.attrs)
    origins: dict[str, str] = {}

    def visit(branch: Branch, prefix: str, path: _Path) -> None:
        for key, node in branch.items.items():
            name, steps = prefix + key_name(key), (*path, (branch, key))
            if type(node) is Branch and node.items:
                visit(node, name + "/", steps)
                continue
            new = rename(name)
            if origins.setdefault(new, name) != name:
                raise MismatchError(
                    f"{snapshot.source}: rename gives both {printable(origins[new])} and {printable(name)} "
                    f"the name {printable(new)}."
                )
            _insert(root, _moved(steps, new), node)

    visit(tree, "", ())
    excluded = [rename(name) for name in snapshot.excluded]
    return dataclasses.replace(snapshot, tree=_follow_names(root, rename), excluded=excluded)


def _moved(path: _Path, name: str) -> _Path:
    """A path that spells `name`, made of as much of the old one as still fits at its two ends."""
    head, tail = list(path), list[tuple[Branch, Any]]()
    while head and (name == (text := key_name(head[-1][1])) or name.endswith("/" + text)):
        tail.insert(0, head.pop())
        if name == text:
            return tuple(tail)
        name = name[: -len(text) - 1]
    start: list[tuple[Branch, Any]] = []
    while head and name.startswith((text := key_name(head[0][1])) + "/"):
        start.append(head.pop(0))
        name = name[len(text) + 1 :]
    keys = [name] if len(head) == 1 and "/" in key_name(head[0][1]) else name.split("/")
    models = [branch for branch, _ in head] if len(head) == len(keys) else [Branch("dict", {})] * len(keys)
    return (*start, *zip(models, keys, strict=True), *tail)


def _insert(branch: Branch, path: _Path, leaf: Node) -> None:
    for depth, (_, key) in enumerate(path[:-1]):
        model = path[depth + 1][0]
        child = branch.items.setdefault(key, Branch(model.kind, {}, model.attrs))
        if type(child) is not Branch:  # A leaf has this name too, so the rest of the path becomes one key.
            branch.items["/".join(key_name(key) for _, key in path[depth:])] = leaf
            return
        branch = child
    key = path[-1][1]
    if type(inner := branch.items.pop(key, None)) is Branch:
        branch.items.update({f"{key_name(key)}/{key_name(k)}": node for k, node in inner.items.items()})
    branch.items[key] = Branch(leaf.kind, {}, leaf.attrs) if type(leaf) is Branch else leaf


def _follow_names(node: Node, rename: Callable[[str], str | None]) -> Node:
    """Keep each optimizer's record of its parameters' names true."""
    if type(node) is not Branch:
        return node
    branch = node.holding({key: _follow_names(child, rename) for key, child in node.items.items()})
    if names := node.attrs.get("parameters"):
        branch.attrs = {**node.attrs, "parameters": [name and rename(name) for name in names]}
    return branch
