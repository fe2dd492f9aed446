"""Give a value that a run restores the class that it was saved from: a named tuple, a dataclass or the like.

The class is looked for among those that the program has defined. Nothing is imported, and no constructor is run.
"""

import argparse
import collections
import dataclasses
import enum
import types
from collections.abc import Callable
from typing import Any

from statekeep.adapters.base import LiveBranch
from statekeep.adapters.configs import pydantic
from statekeep.snapshot.tree import KINDS


def needs_its_class(value: object) -> bool:
    return _fields(type(value)) is not None


def can_be_made(value: object, live: LiveBranch) -> bool:
    """Whether a container can be made again from its items and its class's name."""
    if isinstance(value, collections.defaultdict) and value.default_factory and "factory" not in live.attrs:
        return False
    is_standard = type(value) in KINDS or type(value) in (argparse.Namespace, types.SimpleNamespace)
    return is_standard or _fields(type(value)) == list(live.items)


def description(value: object) -> str:
    return _description(type(value))


def maker(wanted: str) -> Callable[[Any], Any] | None:
    """What turns fields, or an enum's value, into an instance of the class with this description."""
    module, _, rest = wanted.partition(" ")
    name = rest.partition(" ")[0]
    found = [cls for cls in _classes_named(name) if _description(cls).partition(" ")[2] == rest]
    if not found:
        return None
    # A script that a worker imports has another module name. Of a class that was defined twice, the later is meant.
    cls = max(reversed(found), key=lambda cls: cls.__module__ == module)
    if issubclass(cls, enum.Enum):
        return lambda value: _member(cls, value)
    return lambda fields: _instance(cls, fields) if type(fields) is dict else fields


def _fields(cls: type) -> list[str] | None:
    if issubclass(cls, enum.Enum):
        return []
    if issubclass(cls, tuple):
        return list(cls._fields) if hasattr(cls, "_fields") else None
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return pydantic.declared_fields(cls)


def _description(cls: type) -> str:
    return " ".join([cls.__module__, cls.__qualname__, *(_fields(cls) or ())])


def _classes_named(name: str) -> list[type]:
    """The subclasses of one base come in the order of their definition."""
    classes: list[type] = [object]
    seen: set[int] = set()
    for cls in classes:
        subclasses: list[type] = type.__subclasses__(cls)
        new = [subclass for subclass in subclasses if id(subclass) not in seen]
        seen.update(map(id, new))
        classes += new
    return [cls for cls in classes if cls.__qualname__ == name and _fields(cls) is not None]


def _member(cls: type[enum.Enum], value: Any) -> Any:
    try:
        return cls(value)
    except ValueError:  # A member whose value is not plain is stored by its name.
        return cls.__members__.get(value, value)


def _instance(cls: type, fields: dict[str, Any]) -> Any:
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    if not dataclasses.is_dataclass(cls):
        return pydantic.make(cls, fields, fields)
    instance: Any = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance
