"""Take the attributes of a trainer or a callback apart into values that can be stored, and those that cannot."""

import collections
import dis
import enum
import functools
import inspect
import io
import itertools
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, TypeAlias

from statekeep.adapters.base import Refused
from statekeep.objects.capture import walk
from statekeep.snapshot import tree as trees
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.values import SCALARS

Path: TypeAlias = tuple[str | int, ...]
"""An attribute's name, and the keys or names that lead on from it."""

_DEEPEST = 8
_METHODS_OF_HANDLES = ("close", "flush", "log", "is_alive", "cancel", "poll", "remove", "elapsed_time")
"""A file, a progress bar, a logger, a thread, a future, a process, a hook and a CUDA event each have one."""


class Kind(enum.Enum):
    VALUE = enum.auto()
    """It can be stored whole."""
    PARENT = enum.auto()
    """A container, or an object of the program's own class, whose items are attributes in turn."""
    HANDLE = enum.auto()
    """A way to something outside training, which each launch opens for itself."""
    OPAQUE = enum.auto()


class Attribute(NamedTuple):
    kind: Kind
    value: Any


def attributes_of(owner: object, passed_over: Collection[int]) -> dict[Path, Attribute]:
    """Parents come first. Left out are what Transformers' classes set, and objects whose `id` is `passed_over`."""
    found: dict[Path, Attribute] = {}
    parents: set[int] = set()
    package = _package_of(type(owner))

    def visit(path: Path, value: Any) -> None:
        if id(value) in passed_over or id(value) in parents:
            return
        if _can_be_stored(value, passed_over, _DEEPEST):
            found[path] = Attribute(Kind.VALUE, value)
        elif len(path) < _DEEPEST and (children := _children(value, package)) is not None:
            found[path] = Attribute(Kind.PARENT, value)
            parents.add(id(value))
            for key, child in children.items():
                visit((*path, key), child)
        else:
            found[path] = Attribute(Kind.HANDLE if _is_handle(value) else Kind.OPAQUE, value)

    for name, value in own_attributes(owner).items():
        visit((name,), value)
    return found


def own_attributes(owner: object) -> dict[str, Any]:
    inherited = set_by_transformers(type(owner))
    return {name: value for name, value in getattr(owner, "__dict__", {}).items() if name not in inherited}


def set_item(parent: Any, key: Any, value: Any) -> None:
    (parent if isinstance(parent, dict | list | collections.deque) else vars(parent))[key] = value


def _can_be_stored(value: Any, passed_over: Collection[int], depth: int) -> bool:
    if type(value) in SCALARS:
        return True
    if id(value) in passed_over or not depth:
        return False
    if isinstance(value, dict | list | tuple | collections.deque):
        items = value.values() if isinstance(value, dict) else value
        if not all(_can_be_stored(item, passed_over, depth - 1) for item in items):
            return False
        if not isinstance(value, dict) or SCALARS.issuperset(map(type, value)):
            return True
    try:
        return not any(type(leaf) is Refused for leaf in trees.leaves(walk([value], NameFilter()).tree).values())
    except Exception:  # The program never offered this object, so its `state_dict` may do anything.
        return False


def _children(value: Any, package: str) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return dict(value) if all(type(key) in (str, int) for key in value) else None
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    classes = (cls for cls in type(value).__mro__ if cls is not object and cls.__module__ not in ("abc", "typing"))
    is_own = isinstance(value, types.SimpleNamespace) or all(_is_the_programs(cls, package) for cls in classes)
    return dict(vars(value)) if is_own and hasattr(value, "__dict__") else None


def _is_the_programs(cls: type, package: str) -> bool:
    """The program itself may be installed, as TRL is."""
    if _package_of(cls) == package:
        return True
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return _package_of(cls) not in sys.stdlib_module_names and not ("site-packages" in file or "dist-packages" in file)


def _is_handle(value: Any) -> bool:
    if isinstance(value, io.IOBase | types.ModuleType):
        return True
    return not isinstance(value, Iterator) and any(hasattr(type(value), name) for name in _METHODS_OF_HANDLES)


def _package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def is_of_transformers(cls: type) -> bool:
    return _package_of(cls) == "transformers" and getattr(sys.modules[cls.__module__], cls.__name__, None) is cls


def set_by_transformers(cls: type) -> frozenset[str]:
    """The attributes that the class's bases in Transformers assign to `self`. Some appear only in mid-training."""
    return frozenset().union(*map(_assigned_to_self, filter(is_of_transformers, cls.__mro__)))


@functools.cache
def _assigned_to_self(cls: type) -> frozenset[str]:
    names = set()
    for code in code_of(cls):
        instructions = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
        for load, store in itertools.pairwise(instructions):
            loaded = load.argval[-1:] if isinstance(load.argval, tuple) else (load.argval,)  # One may load two.
            if store.opname == "STORE_ATTR" and loaded == ("self",):
                names.add(store.argval)
    return frozenset(names)


def code_of(cls: type) -> list[types.CodeType]:
    """Of the class's own methods, and of the functions inside them."""
    found = [inspect.unwrap(each).__code__ for each in vars(cls).values() if inspect.isfunction(each)]
    for code in found:
        found.extend(constant for constant in code.co_consts if inspect.iscode(constant))
    return found
