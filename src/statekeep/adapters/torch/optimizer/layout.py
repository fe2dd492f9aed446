"""Make what an optimizer's state dict has around its parts of PyTorch's layout: counters, wrappers' keys and such."""

from collections.abc import Mapping
from typing import Any

import torch

from statekeep.adapters.base import MatchContext
from statekeep.adapters.torch.optimizer import live, parts, slots
from statekeep.adapters.torch.optimizer.parts import Path
from statekeep.adapters.torch.optimizer.slots import Planned, SlotReader
from statekeep.adapters.torch.optimizer.standard import StandardPart
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node, key_name, prefix_of
from statekeep.snapshot.values import is_plain, untagged


class Layout:
    """With `may_grow`, a tensor takes the file's shape."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        standard_parts: Mapping[Path, StandardPart],
        context: MatchContext,
        reader: SlotReader,
        *,
        may_grow: bool,
    ) -> None:
        self._parts, self._reader, self._may_grow = standard_parts, reader, may_grow
        self._context, self._stored = context, context.stored
        has_own_loader = any(map(live.has_own_loader, live.layers_of(optimizer)))
        self._takes_other_keys = has_own_loader or live.has_load_hooks(optimizer)

    def plan(self, own: Any, name: str | None, path: Path = ()) -> Planned:
        """A container with fixed keys, such as the state dict itself: its counters, and the parts that it wraps."""
        part, prefix = self._parts.get(path), prefix_of(name)
        planned = {
            key: self._plan_item(item, prefix + key_name(key), (*path, key))
            for key, item in live.items_of(own).items()
            if not (part and key in parts.KEYS)
        }
        if not isinstance(own, dict):
            return lambda: type(own)(slots.values_of(planned).values())
        # PyTorch's own `load_state_dict` would drop the keys that only the file has.
        if self._takes_other_keys:
            known = set(map(key_name, own))
            for key, node in self._stored.branches.get(name, Branch("dict", {})).items.items():
                if key_name(key).partition("/")[0] not in known and key_name(key) not in known:
                    planned[untagged(key)] = self._reader.plan(prefix + key_name(key), node, None)

        def make() -> dict[Any, Any]:
            standard = {key: item for key, item in part.make().items() if key in own} if part else {}
            return {**standard, **slots.values_of(planned)}

        return make

    def _plan_item(self, item: Any, name: str, path: Path) -> Planned:
        node = self._stored.leaves.get(name, self._stored.branches.get(name))
        holds_a_part = any(other[: len(path)] == path for other in self._parts)
        if holds_a_part or (_has_fixed_keys(item) and not _is_empty(node)):
            return self.plan(item, name, path)
        if type(node) is Branch and (isinstance(item, dict) or self._reader.makes_objects(node)):
            return self._reader.plan(name, node, item)
        if type(node) is Array and node.kind == "torch" and (is_plain(item) or self._may_grow):
            return self._reader.plan(name, node, item)
        return self._context.plan_item(name, item)


def _has_fixed_keys(item: object) -> bool:
    """Any other dict holds slots by their parameters' positions, and they come and go."""
    return type(item) is dict and bool(item) and all(type(key) is str for key in item)


def _is_empty(node: Node) -> bool:
    return type(node) is Branch and not node.items
