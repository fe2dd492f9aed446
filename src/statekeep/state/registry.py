"""Types that users teach statekeep, and the marker for state that differs between processes."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


@dataclasses.dataclass
class PerRank(Generic[T]):
    """Marks state that differs between processes: each saves its own `value`, and gets its own back."""

    value: T


class Registered(NamedTuple):
    cls: type
    name: str
    to_state: Callable[[Any], Any]
    from_state: Callable[[Any], Any]


by_class: dict[type, Registered] = {}
by_name: dict[str, Registered] = {}


def register(cls: type[T], *, name: str, to_state: Callable[[T], Any], from_state: Callable[[Any], T]) -> None:
    """Teach statekeep a type of your own.

    `to_state` turns an instance into state, and `from_state` turns that back. `name` goes into the file, so
    it must stay the same when the class moves. A program that has not registered it loads the plain state.
    """
    other = by_name.get(name)
    # A class that is defined again, as in a notebook, may take its name again.
    if other and (other.cls.__module__, other.cls.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(f"The name {name!r} is already registered for {other.cls}. Choose another.")
    by_class[cls] = by_name[name] = Registered(cls, name, to_state, from_state)
