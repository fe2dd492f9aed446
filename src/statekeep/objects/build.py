"""A snapshot to new objects, in three steps: allocate the arrays, read them, and make the values."""

from collections.abc import Callable
from typing import Any

from statekeep.adapters import containers, numpy
from statekeep.adapters import table as adapters
from statekeep.adapters.base import WRAPPED_ATTRS, WRAPPED_KEY, Adapter, ReadTarget
from statekeep.adapters.registered import PerRank
from statekeep.errors import CheckpointError
from statekeep.runtime.collector import gc_paused
from statekeep.snapshot import running, transfer
from statekeep.snapshot.arrays import Array, LivePiece
from statekeep.snapshot.tree import Branch, Node
from statekeep.snapshot.values import Tagged, untagged


class Builder:
    """Makes arrays of the framework `into`, or else of the one that they were saved from.

    With a `rank`, per-rank state comes back as that rank's `PerRank`, and otherwise as a dict by rank. `find_class`
    may turn a class's dotted name into the class.
    """

    def __init__(
        self,
        where: str,
        into: str | None = None,
        device: object = None,
        rank: int | None = None,
        find_class: Callable[[str], type | None] | None = None,
    ) -> None:
        if into is not None and into not in list(adapters.frameworks()):
            *others, last = (f'"{name}"' for name in adapters.frameworks())
            raise ValueError(f"into must be {', '.join(others)} or {last}, not {into!r}.")
        self._where, self._into, self._device, self._rank, self._find_class = where, into, device, rank, find_class
        self._adapters: dict[str, Adapter] = {}
        self._targets: dict[Array, ReadTarget] = {}
        self._made: dict[Array, Any] = {}
        self.reads: list[tuple[Array, LivePiece]] = []
        """What must be read between `allocate` and `make`."""
        self.finishers: dict[int, Callable[[Any], Any]] = {}
        """By a node's `id`, what turns the value that is made of it into the one that is wanted."""

    def build(self, tree: Node) -> Any:
        """All three steps."""
        with gc_paused():
            self.allocate(tree)
            transfer.fill(self.reads)
            return self.make(tree)

    def allocate(self, node: Node) -> None:
        if type(node) is Branch:
            for child in self._children(node).values():
                self.allocate(child)
        elif type(node) is Array and node not in self._targets:
            adapter = None if node.kind in ("scalar", "bytes") else self._adapter(self._into or node.kind)
            node.check()
            target = (adapter.new_array(node, self._device) if adapter else None) or numpy.new_array(node)
            self._targets[node] = target
            self.reads += [(node, piece) for piece in target.pieces]

    def will_make(self, array: Array) -> bool:
        return array in self._targets

    def make(self, node: Node) -> Any:
        if type(node) is Array:
            if node not in self._made:
                finish = self._targets[node].finish
                self._made[node] = self._finished(node, finish and finish())
            return self._made[node]
        if type(node) is Branch:
            items = {
                key if type(key) is str else self._plain(key): self.make(child)
                for key, child in self._children(node).items()
            }
            return self._finished(node, self._branch(node, items))
        return self._finished(node, self._plain(node)) if type(node) is Tagged else self._plain(node)

    def _finished(self, node: Node, value: Any) -> Any:
        finish = self.finishers.get(id(node))
        return finish(value) if finish else value

    def _adapter(self, framework: str) -> Adapter:
        if framework not in self._adapters:
            try:
                self._adapters[framework] = adapters.adapter_of(adapters.frameworks()[framework])
            except ImportError as error:
                raise CheckpointError(
                    f"{self._where} would load as {framework} arrays, and {framework} is not installed. "
                    'Pass into="numpy".'
                ) from error
        return self._adapters[framework]

    def _may_use(self, framework: str | None) -> bool:
        return framework is None or self._into in (None, framework)

    def _children(self, branch: Branch) -> dict[Any, Node]:
        if branch.kind == "ranks" and self._rank is not None:
            return {key: child for key, child in branch.items.items() if key == self._rank}
        return running.own_items(branch)

    def _plain(self, value: Any) -> Any:
        made = self._from_tagged(value) if type(value) is Tagged else None
        return untagged(value) if made is None else made

    def _from_tagged(self, value: Tagged) -> Any:
        if value.tag == "class" and self._find_class:
            return self._find_class(str(value.value))
        framework = value.tag.partition(".")[0]
        if framework not in adapters.frameworks() or not self._may_use(framework):
            return None
        try:
            return self._adapter(framework).from_tagged(value)
        except CheckpointError:  # Without the framework, such a value is still of use as text.
            return None

    def _branch(self, branch: Branch, items: dict[Any, Any]) -> Any:
        if branch.kind == "ranks" and self._rank is not None:
            return PerRank(items.get(self._rank))
        if not branch.attrs:
            return containers.build(branch, items)
        is_wrapped = WRAPPED_ATTRS.items() <= branch.attrs.items() and WRAPPED_KEY in items
        state = items[WRAPPED_KEY] if is_wrapped else containers.build(branch, items)
        for row in adapters.rows_in_use():
            if self._may_use(row.framework) and (make := adapters.adapter_of(row).from_branch(state, branch.attrs)):
                return make()
        return state
