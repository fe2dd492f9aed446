"""The tree of a snapshot, and the names of its leaves."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from statekeep.errors import UnsupportedValueError, printable
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.origin import Origin
from statekeep.snapshot.ranks import Described, Ranks
from statekeep.snapshot.values import class_name, is_key, is_plain, untagged

MAX_DEPTH = 100
MAX_ENTRIES = 1_000_000

Node: TypeAlias = Any
"""A `Branch`, an `Array` or a plain value."""

SEQUENCES = frozenset({"list", "tuple", "deque"})


class Branch:
    """A container of nodes, by key; a sequence's keys are its positions.

    `kind` is what it comes back as: "dict", "ordered", "counter", "defaultdict", "list", "tuple", "deque",
    "namespace" (argparse's), "simple-namespace", "object" (its fields, as a dict) or "ranks" (one child for
    each process). `attrs` holds plain facts about it that are not part of the state; docs/format.md has them.
    """

    __slots__ = ("attrs", "items", "kind")

    def __init__(self, kind: str, items: dict[Any, Node], attrs: Mapping[str, Any] | None = None) -> None:
        self.kind = kind
        self.items = items
        self.attrs = attrs or {}

    def __repr__(self) -> str:
        return f"Branch({self.kind!r}, {self.items!r})"

    def with_items(self, items: dict[Any, Node]) -> "Branch":
        """This branch with other children. A sequence that lost positions becomes a dict of the rest."""
        has_holes = self.kind in SEQUENCES and list(items) != list(range(len(items)))
        return Branch("dict" if has_holes else self.kind, items, self.attrs)


@dataclasses.dataclass
class Snapshot:
    """A whole state, as it passes between the layers. One that was read from files must be closed."""

    tree: Node
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    excluded: list[str] = dataclasses.field(default_factory=list)
    """The names that were left out on purpose."""
    format: str = ""
    """For messages and users only. Code asks for a property, such as the next, and never for this name."""
    exact_types: bool = False
    """Whether plain values have the types that they were saved with. Other formats store a number as an array, say."""
    saved_types: str = ""
    """Without `exact_types`: the file's note of the tree that it is a copy of, if it has one."""
    source: str = ""
    """Where it was read from, for messages."""
    checksummed: bool = False
    is_encrypted: bool = False
    bases: list[str] = dataclasses.field(default_factory=list)
    """If it is a patch: the names of the checkpoints beside it that it rests on, nearest first."""
    identity: str = ""
    """Differs between any two saves of different states, where the format can tell."""
    step: int | None = None
    """Its number, if it is a step of a run."""
    other_steps: list[int] = dataclasses.field(default_factory=list)
    """If it was opened as the latest step of another tool's run."""
    origin: Origin = dataclasses.field(default_factory=Origin)
    ranks: Ranks | None = None
    """If it was saved by several."""
    describe: Callable[[str], Described] | None = None
    """For a state that several ranks are about to save: what the entry of this name is to the program."""
    check: Callable[[], None] = lambda: None
    """Tests a checksum that covers the whole file, for a format that has no finer ones. A patch finds its bases."""
    siblings: "list[Callable[[], Snapshot]]" = dataclasses.field(default_factory=list)
    """Each opens a file that was saved with it and is no part of its tree. `verify` reads those too."""
    unread: Callable[[], list[tuple[str, str]]] = list
    """Names and remarks for what only `verify` tells of: what is costly to find, or likely the same weights again."""
    resources: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.resources.close()


def key_name(key: object) -> str:
    return key if type(key) is str else str(untagged(key))


def prefix_of(name: str | None) -> str:
    """What the names of a branch's children start with. The root's name is None, since "" is a valid key."""
    return "" if name is None else name + "/"


def place_in_tree(name: str | None) -> str:
    """The subject of an error message about this name."""
    return "The state" if not name else f"The entry {printable(name)}"


def leaves(tree: Node) -> dict[str, Node]:
    """Every leaf by name, in order. An empty branch counts as a leaf, except at the top."""
    if type(tree) is not Branch:
        return {"": tree}
    found: dict[str, Node] = {}
    _add_leaves(tree, "", found)
    return found


# The walks here are not nested functions that call themselves. Such a function is a reference cycle, which would keep
# the caller's arrays alive until the cycle collector runs.


def _add_leaves(branch: Branch, prefix: str, found: dict[str, Node], closed: str = "") -> None:
    for key, node in branch.items.items():
        name = prefix + (key if type(key) is str else key_name(key))
        if type(node) is Branch and node.items and node.kind != closed:
            _add_leaves(node, name + "/", found, closed)
        elif name in found:
            raise UnsupportedValueError(f"Two entries have the name {printable(name)}. Rename one of them.")
        else:
            found[name] = node


def shared_leaves(tree: Node) -> dict[str, Node]:
    """As `leaves`, except that a per-rank branch counts as one leaf."""
    found: dict[str, Node] = {}
    if type(tree) is not Branch or tree.kind == "ranks":
        return {"": tree}
    _add_leaves(tree, "", found, closed="ranks")
    return found


def replaced(tree: Node, nodes: Mapping[str, Node]) -> Node:
    """The tree with these nodes in place of the entries or branches of their names. It shares the other branches."""
    if "" in nodes and (type(tree) is not Branch or tree.kind == "ranks"):
        return nodes[""]
    parents = {name[:at] for name in nodes for at, char in enumerate(name) if char == "/"}
    return _replaced(tree, "", nodes, parents) if nodes and type(tree) is Branch else tree


def _replaced(branch: Branch, prefix: str, nodes: Mapping[str, Node], parents: set[str]) -> Branch:
    items = dict(branch.items)
    for key, node in branch.items.items():
        if (name := prefix + key_name(key)) in nodes:
            items[key] = nodes[name]
        elif name in parents and type(node) is Branch:
            items[key] = _replaced(node, name + "/", nodes, parents)
    return Branch(branch.kind, items, branch.attrs)


def branches(tree: Node, name: str | None = None) -> Iterator[tuple[str | None, Branch]]:
    """Every branch with its name, parents first."""
    if type(tree) is Branch:
        yield name, tree
        for key, node in tree.items.items():
            if type(node) is Branch:
                yield from branches(node, prefix_of(name) + key_name(key))


def arrays(tree: Node) -> dict[Array, str]:
    """Every distinct array, with its first name."""
    found: dict[Array, str] = {}
    for name, node in leaves(tree).items():
        if type(node) is Array:
            found.setdefault(node, name)
    return found


def map_arrays(tree: Node, change: Callable[[Array], Node]) -> Node:
    """The tree with each array replaced. Ties stay ties."""
    return _map_arrays(tree, change, {})


def with_arrays(tree: Node, new: dict[Array, Node]) -> Node:
    """As `map_arrays`, where `new` has every array's replacement."""
    return _map_arrays(tree, new.__getitem__, new)


def _map_arrays(node: Node, change: Callable[[Array], Node], changed: dict[Array, Node]) -> Node:
    if type(node) is Branch:
        items = {
            key: changed[child] if type(child) is Array and child in changed else _map_arrays(child, change, changed)
            for key, child in node.items.items()
        }
        return Branch(node.kind, items, node.attrs)
    if type(node) is not Array:
        return node
    if node not in changed:
        changed[node] = change(node)
    return changed[node]


def to_containers(tree: Node, convert: Callable[[Node], Any] = lambda leaf: leaf) -> Any:
    """The tree as dicts, lists and tuples, with `convert` applied to each leaf."""
    if type(tree) is not Branch:
        return convert(tree)
    items = {key: to_containers(child, convert) for key, child in tree.items.items()}
    return {"list": list, "tuple": tuple}[tree.kind](items.values()) if tree.kind in ("list", "tuple") else items


def plain_value(leaf: Node) -> Any:
    """A leaf that is not an array, as users see it in a listing."""
    if type(leaf) is Branch:
        return [] if leaf.kind in SEQUENCES else {}
    return untagged(leaf)


class Limits:
    """Stops a walk over a state that is cyclic, too deep or too large."""

    def __init__(self) -> None:
        self._inside: set[int] = set()
        self._entries = 0

    def enter(self, container: object, size: int, name: str | None) -> None:
        self._entries += size
        if id(container) in self._inside:
            problem = "contains itself. Break the cycle"
        elif len(self._inside) >= MAX_DEPTH:
            problem = f"is nested more than {MAX_DEPTH} levels deep. Flatten it"
        elif self._entries > MAX_ENTRIES:
            problem = f"takes the state past {MAX_ENTRIES:,} entries. Join small ones into arrays"
        else:
            self._inside.add(id(container))
            return
        raise UnsupportedValueError(f"{place_in_tree(name and name[:200])} {problem}.")

    def leave(self, container: object) -> None:
        self._inside.remove(id(container))


KINDS: dict[type, str] = {
    dict: "dict",
    collections.OrderedDict: "ordered",
    collections.Counter: "counter",
    collections.defaultdict: "defaultdict",
    list: "list",
    tuple: "tuple",
    collections.deque: "deque",
}


def from_containers(value: object) -> Node:
    """A tree from standard containers of nodes and NumPy arrays, as a format's reader makes them."""
    limits = Limits()
    seen: dict[int, Array] = {}

    def visit(node: Any, name: str | None) -> Node:
        if type(node) is Array or is_plain(node):
            return node
        if isinstance(node, np.ndarray | np.generic):
            if id(node) not in seen:
                seen[id(node)] = Array.of(np.asarray(node), "numpy" if node is np.asarray(node) else "scalar")
            return seen[id(node)]
        if type(node) is Branch:
            kind, items, attrs = node.kind, node.items, node.attrs
        elif type(node) in KINDS:
            kind, attrs = KINDS[type(node)], None
            items = dict(enumerate(node)) if kind in SEQUENCES else node
        else:
            raise UnsupportedValueError(f"{place_in_tree(name)} is a {class_name(type(node))}.")
        if not all(map(is_key, items)):
            raise UnsupportedValueError(f"{place_in_tree(name)} has a key that is not a plain value.")
        limits.enter(node, len(items), name)
        prefix = prefix_of(name)
        children = {key: visit(child, prefix + key_name(key)) for key, child in items.items()}
        limits.leave(node)
        return Branch(kind, children, attrs)

    return visit(value, None)
