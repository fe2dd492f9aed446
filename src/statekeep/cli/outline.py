"""A checkpoint's entries as a tree that fits a screen: numbered siblings of one structure are shown once."""

import dataclasses
import re
from collections.abc import Iterator, Mapping

from statekeep.cli import output

_MOST_CHILDREN = 40


@dataclasses.dataclass
class Leaf:
    text: str
    """It describes the entry. Two entries are folded into one only if their texts are equal."""
    nbytes: int = 0


@dataclasses.dataclass
class _Node:
    entry: Leaf | None = None
    children: "dict[str, _Node]" = dataclasses.field(default_factory=dict)
    nbytes: int = 0
    pattern: int = 0

    def summarise(self) -> None:
        for child in self.children.values():
            child.summarise()
        self.nbytes = sum(part.nbytes for part in (self.entry, *self.children.values()) if part)
        inner = frozenset((key, child.pattern) for key, child in self.children.items())
        self.pattern = hash((self.entry and self.entry.text, inner))


def lines(entries: Mapping[str, Leaf], *, fold: bool) -> Iterator[tuple[str, str]]:
    """Each line's label, with its guides, and its description."""
    root = _Node()
    for name, entry in entries.items():
        node = root
        for part in re.split(r"(?<=[./])(?=.)", name, maxsplit=50):
            node = node.children.setdefault(part, _Node())
        node.entry = entry
    root.summarise()
    return _lines(root, "", fold)


def _lines(parent: _Node, guides: str, fold: bool) -> Iterator[tuple[str, str]]:
    rows = _folded(parent.children) if fold else [(key, node, 1) for key, node in parent.children.items()]
    hidden = rows[_MOST_CHILDREN:] if fold and len(rows) > _MOST_CHILDREN + 1 else []
    for number, (label, node, copies) in enumerate(rows[: len(rows) - len(hidden)], 1):
        while node.entry is None and len(node.children) == 1:
            ((key, node),) = node.children.items()
            label += key
        last = number == len(rows)
        total = output.size(node.nbytes) if node.nbytes else ""
        text = "  ".join(
            filter(None, [node.entry.text if node.entry else "", total, f"each of {copies}" * (copies > 1)])
        )
        yield guides + ("└─ " if last else "├─ ") + (label.rstrip("./") or label or '""'), text
        yield from _lines(node, guides + ("   " if last else "│  "), fold)
    if hidden:
        yield f"{guides}└─ ... {sum(copies for _, _, copies in hidden):,} more", "--all lists them"


def _folded(children: dict[str, _Node]) -> list[tuple[str, _Node, int]]:
    groups: dict[object, list[tuple[str, str]]] = {}
    for key, node in children.items():
        match = re.fullmatch(r"(\D*)(\d{1,18})(\D*)", key)
        groups.setdefault((match[1], match[3], node.pattern) if match else key, []).append(
            (key, match[2] if match else "")
        )
    rows = []
    for members in groups.values():
        key, first = members[0]
        numbers = sorted(int(number) for _, number in members) if len(members) > 1 else []
        if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
            span = f"{numbers[0]}..{numbers[-1]}"
        else:
            span = ",".join(map(str, numbers[:3])) + ",..." * (len(numbers) > 3)
        rows.append((key.replace(first, f"{{{span}}}") if numbers else key, children[key], len(members)))
    return rows
