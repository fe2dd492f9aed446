"""Give a snapshot's entries new names."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from statekeep.errors import MismatchError, printable
from statekeep.snapshot.tree import Branch, Node, Snapshot, key_name

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str] | None

_Path: TypeAlias = tuple[tuple[Branch, Any], ...]
"""The way from the root to a leaf: each branch on it, with the key that is taken there."""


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
    # A chosen entry may take the name of one that was left out.
    excluded = [new for old in snapshot.excluded if origins.get(new := rename(old), old) == old]
    tree = rename_parameter_records(root, rename)
    return dataclasses.replace(snapshot, tree=tree, excluded=excluded, origin=snapshot.origin.after(origins))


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
    templates = [branch for branch, _ in head] if len(head) == len(keys) else [Branch("dict", {})] * len(keys)
    return (*start, *zip(templates, keys, strict=True), *tail)


def _insert(branch: Branch, path: _Path, leaf: Node) -> None:
    for depth, (_, key) in enumerate(path[:-1]):
        template = path[depth + 1][0]
        child = branch.items.setdefault(key, Branch(template.kind, {}, template.attrs))
        if type(child) is not Branch:  # A leaf has this name too, so the rest of the path becomes one key.
            branch.items["/".join(key_name(key) for _, key in path[depth:])] = leaf
            return
        branch = child
    key = path[-1][1]
    if type(inner := branch.items.pop(key, None)) is Branch:
        branch.items.update({f"{key_name(key)}/{key_name(k)}": node for k, node in inner.items.items()})
    branch.items[key] = Branch(leaf.kind, {}, leaf.attrs) if type(leaf) is Branch else leaf


def rename_parameter_records(node: Node, rename: Callable[[str], str | None]) -> Node:
    """Apply a renaming to each optimizer's record of its parameters' names too."""
    if type(node) is not Branch:
        return node
    branch = node.with_items({key: rename_parameter_records(child, rename) for key, child in node.items.items()})
    if names := node.attrs.get("parameters"):
        branch.attrs = {**node.attrs, "parameters": [name and rename(name) for name in names]}
    return branch
