"""A tree's outline: its names, and the form of what stands at each, without the values."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import msgspec

from statekeep.snapshot import composites
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node, key_name, prefix_of
from statekeep.snapshot.values import Tagged

ADDED, REMOVED = "nothing", "something"
"""What a `Difference` says stood there at first, for such an entry."""

_UNKNOWN = ("unknown",)


class Form(msgspec.Struct, frozen=True):
    kind: tuple[Any, ...]
    """Equal for two nodes if a restore can fill one from the other, in place and with no conversion."""
    children: dict[str, "Form"] | None = None


class Difference(NamedTuple):
    name: str
    """Of an entry that was added, removed or replaced. That of a branch whose order changed ends in a slash."""
    before: str
    """What stood there at first, as text that is the same in any process."""


Differences: TypeAlias = set[Difference]


def form_of(node: Node) -> Form:
    kind = type(node)
    if kind is Array:
        return Form(("array", node.kind, node.dtype, node.shape))
    if kind is not Branch:
        if isinstance(node, Exception):  # An array with no values yet, say.
            return Form(_UNKNOWN)
        return Form((node.tag,) if kind is Tagged else ("value", kind.__name__ if kind in (list, tuple, set) else ""))
    if (groups := optimizer_groups(node)) is not None:  # Its slots come and go as it likes.
        return Form(("optimizer", groups))
    children = {key_name(key): form_of(child) for key, child in node.items.items()}
    fields = tuple(children) if node.kind == "object" else ()
    made_as = composites.description(node) or node.attrs.get("type")
    return Form((node.kind, fields, node.attrs.get("maxlen"), made_as), children)


def optimizer_groups(branch: Branch) -> list[list[str | None]] | None:
    """The names of each group's parameters, if the branch is an optimizer's."""
    if len(branch.items) != 2 or "state" not in branch.items or type(branch.items.get("param_groups")) is not Branch:
        return None
    names = iter(branch.attrs.get("parameters", ()))
    groups = branch.items["param_groups"].items.values()
    keys: list[Any] = [group.items.get("params") if type(group) is Branch else None for group in groups]
    return [[next(names, None) for _ in group] for group in keys] if all(type(k) is list for k in keys) else None


def differences(before: Form, after: Form) -> Differences:
    """Between two branches. Nothing is listed below an entry that differs as a whole."""
    return set(_among_children(before.children or {}, after.children or {}, None))


def _among_children(before: dict[str, Form], after: dict[str, Form], parent: str | None) -> Iterator[Difference]:
    prefix = prefix_of(parent)
    if list(before) != list(after):
        yield from (Difference(prefix + key, ADDED) for key in after if key not in before)
        yield from (Difference(prefix + key, REMOVED) for key in before if key not in after)
        if [key for key in before if key in after] != [key for key in after if key in before]:
            yield Difference(f"{parent or ''}/", "another order")
    for key, old in before.items():
        new = after.get(key, old)
        if new is old or (new.children is None and new == old) or _UNKNOWN in (old.kind, new.kind):
            continue
        if old.kind != new.kind or (new.children and not old.children):
            yield Difference(prefix + key, str(tuple(map(str, old.kind))))
        elif old.children:
            yield from _among_children(old.children, new.children or {}, prefix + key)
