"""Note which of a state's small values a stretch of code changes, so that it can be given the same ones again."""

import collections
import contextlib
import enum
import functools
from collections.abc import Collection, Iterable, Sized
from typing import Any, TypeAlias

import msgspec

from statekeep.adapters import table as adapters
from statekeep.run.state.frozen import freeze, thaw
from statekeep.run.state.parts import ABSENT, Parts, Path, name_of, weights_among
from statekeep.snapshot.values import SCALARS

_MOST_BYTES = 64 << 10
_MOST_ITEMS = 1024
_MOST_ARRAYS = 32


class Was(enum.IntEnum):
    ABSENT = 0
    DATA = 1
    """A plain value, a container or an array of floats."""
    SOURCE = 2
    """What an order or a random number may come from: a generator, another stateful object, or integers."""
    LARGE = 3


class Earlier(msgspec.Struct, array_like=True):
    """A part of the state, as it was before some code changed it."""

    path: Path
    was: Was
    frozen: bytes | None = None
    layout: list[list[int]] | None = None
    """Of a model or an optimizer."""


class _Seen(msgspec.Struct, frozen=True):
    was: Was
    frozen: bytes | None = None
    layout: list[list[int]] | None = None
    identity: tuple[int, object] | None = None
    """Its `id` and its length or layout, for a value that is or may hold an object."""

    def has_value_of(self, other: "_Seen") -> bool:
        return self.was is other.was and self.frozen == other.frozen and self.layout == other.layout


_UNREAD = _Seen(Was.LARGE)

Reading: TypeAlias = dict[Path, _Seen]


class SmallValues:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._found_large: dict[Path, int] = {}
        """The `id` of each part that was too large once, and is not looked at again."""
        self._scalars: dict[Path, tuple[object, _Seen]] = {}
        self._objects_on_entering = {path: value for path, value in parts.all().items() if _is_object(value)}

    def forget_objects_on_entering(self) -> None:
        self._objects_on_entering = {}

    def read(self, skip: Collection[Path] = ()) -> Reading:
        parts = self._parts.all()
        for path in skip:
            parts.pop(path, None)
        weights = weights_among(parts.values())
        read = {path: self._read_part(path, parts[path], weights) for path in _worth_reading(parts)}
        return dict.fromkeys(parts, _UNREAD) | read

    def _read_part(self, path: Path, value: Any, weights: list[Any]) -> _Seen:
        if type(value) in SCALARS:
            if path not in self._scalars or self._scalars[path][0] is not value:
                self._scalars[path] = value, _Seen(Was.DATA, freeze(value, _MOST_BYTES))
            return self._scalars[path][1]
        if (found := adapters.as_training_object(value)) is not None:
            layout = found.layout(weights)
            return _Seen(Was.LARGE, layout=layout, identity=(id(value), layout))
        is_array = (array_type := adapters.array_type(value)) is not None
        length = len(value) if isinstance(value, list | tuple | dict | set | collections.deque) else None
        frozen = None
        nbytes = getattr(value, "nbytes", 0) if array_type and not array_type.has_parts(value) else 0
        may_be_small = nbytes <= _MOST_BYTES and (length or 0) <= _MOST_ITEMS
        if may_be_small and self._found_large.get(path) != id(value):
            with contextlib.suppress(Exception):  # An object need not be able to give its state between save points.
                frozen = freeze(value, _MOST_BYTES)
        if frozen is None:
            self._found_large[path] = id(value)
        is_source = _is_array_of_integers(value) if is_array else _is_object(value)
        was = Was.LARGE if frozen is None else Was.SOURCE if is_source else Was.DATA
        return _Seen(was, frozen, identity=None if is_array else (id(value), length))

    def rewind(self, values: Iterable[Earlier], *, sources_only: bool = False) -> None:
        """With `sources_only`, data is left as it is, unless it is gone."""
        now = self._parts.all()
        for earlier in values:
            path, value = earlier.path, now.get(earlier.path, ABSENT)
            if earlier.was in (Was.SOURCE, Was.LARGE) and (value is ABSENT or value is None):
                self._parts.put(path, value := self._objects_on_entering.get(path, value))
            if earlier.was is Was.LARGE:
                if earlier.layout is not None and (found := adapters.as_training_object(value)):
                    found.take_layout(earlier.layout, self._parts.weights())
            elif sources_only and earlier.was is not Was.SOURCE and value is not ABSENT:
                continue
            elif earlier.frozen is not None:
                self._parts.put(path, thaw(earlier.frozen, None if value is ABSENT else value))
            elif earlier.was is Was.ABSENT:
                self._parts.put(path, ABSENT)


def changed(before: Reading, after: Reading) -> list[Earlier]:
    """The earlier values of the parts that differ."""
    found = [
        Earlier(path, seen.was, seen.frozen, seen.layout)
        for path, seen in before.items()
        if (now := after.get(path)) is None or not now.has_value_of(seen)
    ]
    return [*(Earlier(path, Was.ABSENT) for path in after if path not in before), *found]


def made(before: Reading, after: Reading) -> list[str]:
    """The names of the parts that are other objects than they were, or have grown."""
    return [
        name_of(path)
        for path, seen in after.items()
        if seen.identity and (path not in before or before[path].identity != seen.identity)
    ]


def _worth_reading(parts: dict[Path, Any]) -> list[Path]:
    """A state may hold a model's weights one by one, so only a few arrays are read, and those of integers first."""
    not_arrays: list[Path] = []
    integers: list[Path] = []
    other_arrays: list[Path] = []
    for path, value in parts.items():
        if adapters.array_type(value) is None:
            not_arrays.append(path)
        elif _is_array_of_integers(value):
            integers.append(path)
        else:
            other_arrays.append(path)
    return not_arrays + (integers + other_arrays)[:_MOST_ARRAYS]


def _is_array_of_integers(array: object) -> bool:
    return _is_integer_dtype(getattr(array, "dtype", None))


@functools.cache
def _is_integer_dtype(dtype: object) -> bool:
    return "int" in str(dtype).lower()


def _is_object(value: object) -> bool:
    if adapters.as_training_object(value) is not None or hasattr(value, "state_dict"):
        return True
    is_key = "key" in str(getattr(value, "dtype", ""))  # One of JAX's.
    is_data = (
        isinstance(value, Sized) or adapters.array_type(value) or adapters.as_plain(value) is not adapters.NOT_PLAIN
    )
    return is_key or not is_data
