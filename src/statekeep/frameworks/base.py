"""What an adapter makes of a live object."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from statekeep.state.arrays import Array, LivePiece


class Refused(Exception):
    """This value cannot be saved or filled. The text completes "The entry ... "."""


class Target(NamedTuple):
    """Memory to read an array into."""

    array: Array
    piece: LivePiece
    finish: Callable[[], Any] | None = None
    """Called once the piece is full. Returns what belongs at the target's place."""
    replaces: bool = False
    """Whether that is another object than the one that was there."""


class ArrayType(NamedTuple):
    """How to handle one framework's arrays."""

    tie: Callable[[Any], Hashable]
    """Equal for two arrays that are one memory seen in one way."""
    capture: Callable[[Any], Array]
    target: Callable[[Any, bool], Target]
    """Takes the array, and whether to leave it alone and make another like it."""


@dataclasses.dataclass
class Opened:
    """A live branch, taken apart."""

    kind: str
    items: dict[Any, Any]
    role: Literal["container", "model", "stateful", "opaque", "per-rank"] = "container"
    """A container's items are its own. A model's or a stateful object's are a report of its state, which it
    must be handed back; a model's must match the file's by name, and the other takes what more the file has.
    An opaque one is made anew from whatever the file has."""
    load: Callable[[dict[Any, Any]], object] | None = None
    """Puts a whole set of items into the object."""
    rebuild: Callable[[dict[Any, Any]], Any] | None = None
    """Makes another such object from a whole set of items."""
    attrs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    stored_attrs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The stored branch's, set before `load` is called."""
    loose: frozenset[str] = frozenset()
    """Items that take whatever the file has, in any shape."""
    fixed: frozenset[str] = frozenset()
    """Items that the file must agree with."""
    per_rank: bool = False
    parameters: Sequence[Any] | None = None
    """An optimizer's, in the order of its slots."""
    source: Any = None
    """The model or optimizer itself."""


BOX = "value"


def boxed(state: object) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Items and attrs for a state that need not be a dict."""
    return (dict(state), {}) if isinstance(state, dict) else ({BOX: state}, {"boxed": True})
