"""A snapshot to new objects, in three steps: reserve memory, fill it, and make the values."""

import importlib
from collections.abc import Callable
from typing import Any

from statekeep.errors import CheckpointError
from statekeep.frameworks import containers, ndarrays
from statekeep.frameworks.base import BOX, Target
from statekeep.state import registry
from statekeep.state.arrays import Array, LivePiece
from statekeep.state.registry import PerRank
from statekeep.state.tree import Branch, Node
from statekeep.state.values import Tagged, untagged

_MODULES = {"torch": "torch_tensors", "jax": "jax_objects", "torch values": "torch_objects"}


class Builder:
    def __init__(self, where: str, into: str | None = None, device: object = None, rank: int | None = None) -> None:
        if into not in (None, "numpy", "torch", "jax"):
            raise ValueError(f'into must be "numpy", "torch" or "jax", not {into!r}.')
        self._where, self._into, self._device, self._rank = where, into, device, rank
        self._makers: dict[str, Callable[[Array, Any], Target | None]] = {}
        self._targets: dict[Array, Target] = {}
        self._made: dict[Array, Any] = {}
        self.jobs: list[tuple[Array, LivePiece]] = []

    def _adapter(self, kind: str) -> Any:
        try:
            return importlib.import_module(f"statekeep.frameworks.{_MODULES[kind]}")
        except ImportError as error:
            package = kind.split()[0]
            raise CheckpointError(
                f'{self._where} would load as {package} arrays, and {package} is not installed. Pass into="numpy".'
            ) from error

    def reserve(self, node: Node) -> None:
        if type(node) is Branch:
            for child in self._children(node).values():
                self.reserve(child)
        elif type(node) is Array and node not in self._targets:
            kind = "numpy" if node.kind in ("scalar", "bytes") else self._into or node.kind
            if kind not in self._makers:
                self._makers[kind] = ndarrays.new if kind == "numpy" else self._adapter(kind).new
            node.check()
            target = self._targets[node] = self._makers[kind](node, self._device) or ndarrays.new(node)
            self.jobs.append((node, target.piece))

    def _children(self, branch: Branch) -> dict[Any, Node]:
        if branch.kind == "ranks" and self._rank is not None:
            return {key: child for key, child in branch.items.items() if key == self._rank}
        return branch.items

    def value(self, node: Node) -> Any:
        if type(node) is Array:
            if node not in self._made:
                finish = self._targets[node].finish
                self._made[node] = finish and finish()
            return self._made[node]
        if type(node) is Branch:
            items = {
                key if type(key) is str else self._plain(key): self.value(child)
                for key, child in self._children(node).items()
            }
            return self._branch(node, items)
        return self._plain(node)

    def _plain(self, value: Any) -> Any:
        if type(value) is Tagged and value.tag.startswith("torch.") and self._into in (None, "torch"):
            try:
                return self._adapter("torch values").untag(value)
            except CheckpointError:
                pass
        return untagged(value)

    def _branch(self, branch: Branch, items: dict[Any, Any]) -> Any:
        if branch.kind == "ranks" and self._rank is not None:
            return PerRank(items.get(self._rank))
        if not branch.attrs:
            return containers.build(branch, items)
        state = items[BOX] if branch.attrs.get("boxed") and BOX in items else containers.build(branch, items)
        if (known := registry.by_name.get(str(branch.attrs.get("type")))) is not None:
            return known.from_state(state)
        if "prng" in branch.attrs and self._into in (None, "jax") and "key_data" in items:
            return self._adapter("jax").build_key(items, branch.attrs["prng"])
        return state
