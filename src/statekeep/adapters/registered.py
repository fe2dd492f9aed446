"""Types that users teach statekeep, and the marker for state that differs between processes."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from statekeep.adapters.base import WRAPPED_KEY, Adapter, Attrs, LiveBranch, Role, as_items

T = TypeVar("T")


@dataclasses.dataclass
class PerRank(Generic[T]):
    """Marks state that differs between processes: each rank saves its own value, and gets its own back.

    Without a group, `load` gives such state as a dict by rank, and `restore` takes rank 0's.

    Args:
        value: Any state. Read it and set it as `.value`.

    Example:
        ```python
        state = {"model": model, "samples_seen": sk.PerRank(0)}
        state["samples_seen"].value += 32
        ```
    """

    value: T


class Registration(NamedTuple):
    cls: type
    name: str
    to_state: Callable[[Any], Any]
    from_state: Callable[[Any], Any]


by_class: dict[type, Registration] = {}
by_name: dict[str, Registration] = {}


def register(cls: type[T], *, name: str, to_state: Callable[[T], Any], from_state: Callable[[Any], T]) -> None:
    """Teach statekeep to save and load a type of your own. A program that has not registered it loads its state.

    Args:
        cls: The type. Its subclasses are not included.
        name: What files call the type. Keep it the same when the class moves or is renamed.
        to_state: Turns an instance into anything that statekeep can save.
        from_state: Turns that back into an instance.

    Raises:
        ValueError: Another class has been registered under `name`.

    Example:
        ```python
        from fractions import Fraction

        sk.register(Fraction, name="fraction", to_state=str, from_state=Fraction)
        sk.save({"share": Fraction(1, 3)}, "share.safetensors")
        ```
    """
    other = by_name.get(name)
    # A class that is defined again, as in a notebook, may take its name again.
    if other and (other.cls.__module__, other.cls.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(f"The name {name!r} is already registered for {other.cls}. Choose another.")
    by_class[cls] = by_name[name] = Registration(cls, name, to_state, from_state)


class RegisteredAdapter(Adapter):
    def as_branch(self, value: Any) -> LiveBranch | None:
        if (known := by_class.get(type(value))) is not None:
            items, attrs = as_items(known.to_state(value))
            return LiveBranch("object", items, Role.OPAQUE, attrs={**attrs, "type": known.name})
        if isinstance(value, PerRank):
            return LiveBranch(
                "ranks",
                {WRAPPED_KEY: value.value},
                Role.PER_RANK,
                load=lambda items, _: setattr(value, "value", items[WRAPPED_KEY]),
                rebuild=lambda items: PerRank(items[WRAPPED_KEY]),
            )
        return None

    def from_branch(self, state: Any, attrs: Attrs) -> Callable[[], Any] | None:
        known = by_name.get(str(attrs.get("type")))
        return None if known is None else lambda: known.from_state(state)
