"""What a tensor subclass has besides its inner tensors, as JSON text that names classes and never imports them."""

import enum
import json
from collections.abc import Mapping
from typing import Any

import torch

from statekeep.adapters.base import Refused
from statekeep.adapters.torch import instances
from statekeep.snapshot.values import SCALARS, class_name

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "Size": torch.Size}
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class UnknownName(Exception):
    """The text is the dotted name of a class or a function that the program does not vouch for."""


def safe_globals() -> dict[str, Any]:
    """By dotted name, what the program lets `torch.load` make from a file."""
    listed: list[Any] = torch.serialization.get_safe_globals()
    found = (item[0] if type(item) is tuple else item for item in listed)
    return {class_name(item): item for item in found if hasattr(item, "__qualname__")}


def encode(context: object) -> tuple[str, dict[str, Any]]:
    """The text, and the classes and functions that it names."""
    named: dict[str, Any] = {}
    try:
        return json.dumps(_encoded(context, named)), named
    except RecursionError:
        raise Refused("is a tensor subclass whose metadata contains itself. Convert it first") from None


def _encoded(value: Any, named: dict[str, Any]) -> Any:
    def name(thing: Any) -> str:
        named[class_name(thing)] = thing
        return class_name(thing)

    def fields(items: Mapping[Any, Any]) -> list[Any]:
        return [[_encoded(key, named), _encoded(item, named)] for key, item in items.items()]

    cls: Any = type(value)
    if cls in SCALARS:
        return value
    if cls in _SEQUENCES.values():
        return [cls.__name__, [_encoded(item, named) for item in value]]
    if cls is dict:
        return ["dict", fields(value)]
    if isinstance(value, _CONSTANTS):
        return ["torch", str(value).removeprefix("torch.")]
    if isinstance(value, torch.device):
        return ["device", str(value)]
    if isinstance(value, enum.Enum):
        return ["enum", name(cls), value.name]
    if callable(value) and hasattr(value, "__qualname__"):
        return ["name", name(value)]
    if isinstance(value, tuple):
        return ["named tuple", name(cls), [_encoded(item, named) for item in value]]
    if hasattr(value, "__dict__") and cls.__new__ is object.__new__:
        return ["object", name(cls), fields(vars(value))]
    raise Refused(f"is a tensor subclass with a {class_name(cls)} in its metadata. Convert it first")


def decode(text: str, known: Mapping[str, Any]) -> Any:
    """Runs no constructor. Raises `UnknownName` for a name that `known` lacks, and ValueError for bad text."""
    try:
        return _decoded(json.loads(text), known)
    except (LookupError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise ValueError(f"its metadata cannot be read ({error!r})") from error


def _decoded(data: Any, known: Mapping[str, Any]) -> Any:
    if type(data) is not list:
        return data
    tag, first, *rest = data
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([_decoded(item, known) for item in first])
    if tag == "dict":
        return {_decoded(key, known): _decoded(item, known) for key, item in first}
    if tag == "torch":
        if isinstance(vars(torch).get(first), _CONSTANTS):
            return vars(torch)[first]
        tag, first = "name", f"torch.{first}"
    if tag == "device":
        return torch.device(first)
    if first not in known:
        raise UnknownName(first)
    if tag == "name":
        return known[first]
    if tag == "enum":
        return known[first].__members__[rest[0]]
    if tag in ("named tuple", "call"):
        return instances.from_arguments(known[first], [_decoded(item, known) for item in rest[0]])
    return instances.make(known[first], _decoded(["dict", rest[0]], known))
