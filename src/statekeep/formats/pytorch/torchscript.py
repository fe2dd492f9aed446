"""A TorchScript program's `state_dict`. Its source is searched as text for the names of parameters and buffers."""

import functools
import re
from typing import Any

from statekeep.formats.common import zips
from statekeep.formats.common.pickle.interpreter import Interpreter, attributes
from statekeep.formats.common.pickle.unpickler import Record
from statekeep.formats.common.unread import warn_of_unread
from statekeep.snapshot import tree as trees
from statekeep.snapshot.tree import Node

_MODULE_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\]\n)?", re.MULTILINE
)


def state_dict(archive: zips.Archive, folder: str, raw: Any, interpreter: Interpreter) -> Node:
    @functools.cache
    def classes_in(module: str) -> dict[str, list[str]]:
        """By the name of each class of modules, the names of its parameters and buffers."""
        path = f"{folder}code/{module.replace('.', '/')}.py"
        text = archive.member(path).read().decode() if path in archive.members else ""
        return {name: re.findall(r'"([^"]*)"', own + buffers) for name, own, buffers in _MODULE_CLASS.findall(text)}

    def weights_of(item: Any) -> list[str] | None:
        """None for what is no module."""
        module, _, name = item.name.rpartition(".") if type(item) is Record else ("", "", "")
        return classes_in(module).get(name)

    def visit(module: Record, names: list[str], prefix: str) -> None:
        state = attributes(module)
        limits.enter(module, 1 + len(state), prefix)
        found.update({prefix + name: state[name] for name in names if state.get(name) is not None})
        if not state:  # It has a `__getstate__`, as a quantized layer's packed weights do.
            interpreter.left_out.append((prefix.removesuffix("."), module.state))
        for name, item in state.items():
            if (inner := weights_of(item)) is None:
                interpreter.left_out.append((prefix + name, item))
            else:
                visit(item, inner, f"{prefix}{name}.")
        limits.leave(module)

    limits, found = trees.Limits(), dict[str, Any]()
    visit(raw, weights_of(raw) or [], "")
    if count := sum(name.startswith(f"{folder}constants/") for name in archive.members):
        warn_of_unread(interpreter.where, [("constants", f"{count} unnamed tensors, such as a frozen model's weights")])
    return interpreter.tree(found)
