"""Take an object of an ordinary class apart, and make one from its attributes without running any of its code."""

import dataclasses
import enum
import inspect
import types
from collections.abc import Mapping, Sequence
from typing import Any

from statekeep.adapters.base import WRAPPED_KEY

_ARGUMENTS = "args"
"""A pickle holds an enum's member or a named tuple as the call that makes it."""

_OWN_WAYS = ("__new__", "__del__", "__reduce__", "__reduce_ex__", "__setstate__")


def can_make(cls: type) -> bool:
    """Whether its attributes are all there is to an instance."""
    if issubclass(cls, enum.Enum) or _is_named_tuple(cls):
        return True
    own_ways = {name for name in _OWN_WAYS if getattr(cls, name, None) is not getattr(object, name, None)}
    if dataclasses.is_dataclass(cls):
        own_ways.discard("__setstate__")  # One that is frozen and has slots is given this.
    has_attributes = any("__dict__" in vars(base) or "__slots__" in vars(base) for base in cls.__mro__)
    return has_attributes and not own_ways and not inspect.isabstract(cls)


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _slots(cls: type) -> dict[str, types.MemberDescriptorType]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if type(member) is types.MemberDescriptorType}


def attributes_of(value: Any) -> dict[str, Any]:
    if isinstance(value, enum.Enum):
        return {WRAPPED_KEY: value.value}
    if _is_named_tuple(type(value)):
        return dict(zip(value._fields, value, strict=True))
    in_slots = {name: getattr(value, name) for name in _slots(type(value)) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **in_slots}


def set_attributes(value: object, attributes: Mapping[str, Any]) -> None:
    """No property and no `__setattr__` is run."""
    slots = _slots(type(value))
    for name, item in attributes.items():
        if name in slots:
            slots[name].__set__(value, item)
        else:
            vars(value)[name] = item


def from_arguments(cls: Any, arguments: Sequence[Any]) -> Any:
    """An enum's member by its value, or a named tuple. Raises ValueError for any other class."""
    if issubclass(cls, enum.Enum) and len(arguments) == 1:
        return cls(arguments[0])
    if _is_named_tuple(cls) and len(arguments) == len(cls._fields):
        return tuple.__new__(cls, arguments)
    raise ValueError(f"a {cls.__qualname__} cannot be made from {len(arguments)} values")


def make(cls: Any, attributes: Mapping[str, Any]) -> Any:
    """From what `attributes_of` gave, or a pickle's fields. Raises ValueError if they are not this class's."""
    try:
        if issubclass(cls, enum.Enum) or _is_named_tuple(cls):
            names = cls._fields if _is_named_tuple(cls) else (WRAPPED_KEY,)
            is_by_name = attributes.keys() == set(names)
            return from_arguments(cls, [attributes[name] for name in names] if is_by_name else attributes[_ARGUMENTS])
        made = object.__new__(cls)
        set_attributes(made, attributes)
        for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
            if field.init:
                object.__getattribute__(made, field.name)
        return made
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"the stored attributes are not those of a {cls.__qualname__} ({error!r})") from None
