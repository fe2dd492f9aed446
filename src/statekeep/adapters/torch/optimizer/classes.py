"""The classes that a restore may make an optimizer's objects from. A file only chooses among them."""

import functools
import sys
from typing import Any

import torch

from statekeep.adapters.torch import composite_context, instances
from statekeep.adapters.torch.optimizer import live
from statekeep.errors import printable
from statekeep.snapshot import composites
from statekeep.snapshot import instances as stored_instances
from statekeep.snapshot import tree as trees
from statekeep.snapshot.tree import Branch, Node
from statekeep.snapshot.values import Tagged, class_name

_NOT_ITS_OWN = ("torch", *sys.stdlib_module_names)


class Classes:
    """Those of the optimizer's own packages, those that its modules import, and PyTorch's safe globals."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        names = {cls.__module__ for each in live.optimizers_in(optimizer) for cls in type(each).__mro__}
        self._modules = {name for name in names if _package(name) not in _NOT_ITS_OWN}
        self._packages = set(map(_package, self._modules))

    @functools.cached_property
    def _others(self) -> dict[str, Any]:
        imported = (item for name in self._modules for item in _members(sys.modules.get(name)).values())
        classes = {class_name(item): item for item in imported if issubclass(type(item), type)}
        third_party = {name: cls for name, cls in classes.items() if _package(name) not in _NOT_ITS_OWN}
        return composite_context.safe_globals() | third_party

    def find(self, name: str) -> type | None:
        found = _imported(name) if _package(name) in self._packages else self._others.get(name)
        # The name must be its own, or a module's `import` would lead anywhere.
        return found if isinstance(found, type) and class_name(found) == name else None

    def can_make(self, cls: type) -> bool:
        return self.find(class_name(cls)) is cls and instances.can_make(cls)

    def obstacle(self, node: Node, *, is_in_object: bool = False) -> str | None:
        """Why the objects at and below a stored node cannot be made, if they cannot."""
        if type(node) is Tagged and node.tag == "class" and is_in_object and self.find(str(node.value)) is None:
            return f"it holds {printable(node.value)}, which is no class of the optimizer's own"
        if type(node) is not Branch or "type" in node.attrs or composites.description(node):
            return None
        if node.kind == "object" and (found := self._own_obstacle(node)):
            return found
        is_in_object |= node.kind == "object"
        return next(
            filter(None, (self.obstacle(item, is_in_object=is_in_object) for item in node.items.values())), None
        )

    def _own_obstacle(self, node: Branch) -> str | None:
        if (name := stored_instances.class_of(node)) is None:
            return "the file does not have its class with all its attributes"
        if (cls := self.find(name)) is None:
            return f"{printable(name)} is not the optimizer's own, nor passed to torch.serialization.add_safe_globals"
        if not instances.can_make(cls):
            return f"{printable(name)} is made or unpickled by code of its own"
        try:
            instances.make(cls, trees.to_containers(node))
        except ValueError as error:
            return printable(error)
        return None


def _package(name: str) -> str:
    return name.partition(".")[0]


def _members(holder: object) -> dict[str, Any]:
    """Not by `getattr`, on which a lazy module imports."""
    return dict(getattr(holder, "__dict__", {}))


def _imported(name: str) -> Any:
    parts = name.split(".")
    for cut in reversed(range(1, len(parts))):
        if (found := sys.modules.get(".".join(parts[:cut]))) is not None:
            for part in parts[cut:]:
                found = _members(found).get(part)
            return found
    return None
