"""Which class a stored model or dataclass had, of those that a pydantic field allows. Nothing is imported."""

import dataclasses
import sys
import typing
from collections.abc import Iterator
from typing import Any, TypeGuard

from statekeep.adapters import containers
from statekeep.adapters.base import CLASS_ATTR
from statekeep.snapshot.tree import Branch, Node
from statekeep.snapshot.values import untagged

ATTR = "model"


def is_model_class(cls: type) -> bool:
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return base in cls.__mro__ and hasattr(base, "model_copy")


def name_of(cls: type) -> str:
    return f"{cls.__module__} {cls.__qualname__}"


def bare_name(name: str) -> str:
    """Of what `name_of` gave. A generic model's arguments are left out."""
    return name.partition(" ")[2].partition("[")[0].rpartition(".")[2]


def is_instance(node: Branch) -> bool:
    """Whether the branch was a model or a dataclass."""
    return ATTR in node.attrs or CLASS_ATTR in node.attrs


def stored_class(node: Branch, annotation: object, current: type | None = None) -> Any:
    """None if there is no choice to make. ValueError if there is one, and the file's class is not on offer."""
    if not is_instance(node):
        return None
    module, _, name = str(node.attrs.get(ATTR, f" {node.attrs.get(CLASS_ATTR)}")).partition(" ")
    named = list(dict.fromkeys(_named_in(annotation)))
    offered = [*([current] if current else []), *named, *(sub for cls in named for sub in _subclasses(cls))]
    if found := [cls for cls in offered if name == (cls.__qualname__ if module else cls.__name__)]:
        return max(found, key=lambda cls: cls.__module__ == module)
    if len(named) > 1 or (current and [current] != named):
        raise ValueError(f"a {name} in the file, which the field's annotation does not name")
    return None  # The field's only class has been renamed.


def has_other_class(value: Any, node: Node, annotation: object) -> bool:
    """Whether the file has another class for this model or dataclass, or for one in this list, tuple or dict."""
    if type(node) is not Branch:
        return False
    if _has_fields(cls := type(value)):
        return stored_class(node, annotation, cls) not in (None, cls)
    items, stored = containers.children(value), {untagged(key): child for key, child in node.items.items()}
    return any(has_other_class(item, stored[key], annotation) for key, item in items.items() if key in stored)


def annotations(cls: Any) -> dict[str, object]:
    """Of the fields of a model or a dataclass."""
    if is_model_class(cls):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    try:
        return typing.get_type_hints(cls)
    except NameError:
        raise ValueError(f"a {cls.__name__} in the file, whose annotations cannot be resolved") from None


def _has_fields(cls: object) -> TypeGuard[type]:
    return isinstance(cls, type) and (is_model_class(cls) or dataclasses.is_dataclass(cls))


def _named_in(annotation: object) -> Iterator[type]:
    if arguments := typing.get_args(annotation):
        for argument in arguments:
            yield from _named_in(argument)
    elif _has_fields(annotation):
        yield annotation
    elif type(annotation).__name__ == "TypeAliasType":
        value = getattr(annotation, "__value__", None)
        yield from (cls for cls in typing.get_args(value) or [value] if _has_fields(cls))


def _subclasses(cls: type) -> Iterator[type]:
    """Of a class that was defined twice, the later comes first."""
    subclass: type
    for subclass in reversed(cls.__subclasses__()):
        yield subclass
        yield from _subclasses(subclass)
