"""A quick look at a state: what its containers hold, with no model or optimizer asked for its `state_dict`."""

import collections
import functools
from collections.abc import Iterable, Sized
from typing import Any, TypeAlias

from statekeep.adapters import containers
from statekeep.adapters import table as adapters
from statekeep.adapters.base import LiveBranch
from statekeep.adapters.training import TrainingObject
from statekeep.objects.capture import stateful_objects
from statekeep.runtime.collector import gc_paused
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.values import IMMUTABLE

Path: TypeAlias = tuple[str | int, ...]

ABSENT: Any = object()

_MOST_KEYS = 1000
_DEEPEST = 8
_MOST_OBJECTS_IN_A_LIST = 64


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


class Parts:
    """A part is a value in one of the state's dicts, dataclasses or namespaces, or in a list of models."""

    def __init__(self, state: object, name_filter: NameFilter) -> None:
        self._state, self._name_filter = state, name_filter
        self._objects: list[Any] = []
        self._objects_found_among: list[int] | None = None

    def all(self) -> dict[Path, Any]:
        found = _parts_of(self._state)
        if not self._name_filter:
            return found
        return {path: value for path, value in found.items() if not self._name_filter.excludes(name_of(path))}

    def put(self, path: Path, value: object) -> None:
        """ABSENT removes the part. Nothing happens if the container that should hold it is gone."""
        holder: Any = self._state
        for key in path[:-1]:
            holder = live.items.get(key) if (live := _open_container(holder, is_root=True)) else None
        if path and (live := _open_container(holder, is_root=True)) and live.load:
            items = {**live.items, path[-1]: value}
            live.load({key: item for key, item in items.items() if item is not ABSENT}, {})

    def training_objects(self) -> dict[Path, TrainingObject]:
        return {path: found for path, value in self.all().items() if (found := adapters.as_training_object(value))}

    def objects_and_arrays(self) -> list[Any]:
        """Every stateful object in the state, and the parts that are arrays. Every rank must call this."""
        parts = [value for value in _parts_of(self._state).values() if type(value) not in IMMUTABLE]
        arrays = [value for value in parts if adapters.array_type(value)]
        others = [id(value) for value in parts if hasattr(value, "state_dict")]
        if others != self._objects_found_among:  # The full walk is slow.
            self._objects, self._objects_found_among = stateful_objects(self._state), others
        return [*self._objects, *arrays]

    def weights(self) -> list[Any]:
        return weights_among(self.all().values())


def weights_among(values: Iterable[Any]) -> list[Any]:
    return [weight for value in values if (found := adapters.as_training_object(value)) for weight in found.weights()]


def _parts_of(state: object) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    with gc_paused():
        if root := _open_container(state, is_root=True):
            _add_parts(root, (), found)
        else:
            found[()] = state
    return found


def _add_parts(container: LiveBranch, path: Path, found: dict[Path, Any]) -> None:
    may_open = set(filter(_may_be_container, set(map(type, container.items.values())))) if len(path) < _DEEPEST else ()
    for key, item in container.items.items():
        if type(item) in may_open and (inner := _open_container(item)):
            _add_parts(inner, (*path, key), found)
        else:
            found[(*path, key)] = item


@functools.lru_cache(maxsize=1024)
def _may_be_container(cls: type) -> bool:
    if cls in IMMUTABLE or hasattr(cls, "state_dict"):
        return False
    return issubclass(cls, dict | list | tuple) or not issubclass(cls, Sized)


def _open_container(value: Any, *, is_root: bool = False) -> LiveBranch | None:
    """None for a value that is one part."""
    cls: type = type(value)
    if not _may_be_container(cls):
        return None
    if isinstance(value, list | tuple | collections.OrderedDict) and not is_root:  # Their order is part of their value.
        items = value.values() if isinstance(value, dict) else value
        holds_models = len(value) <= _MOST_OBJECTS_IN_A_LIST and any(map(adapters.as_training_object, items))
        return containers.as_branch(value) if holds_models else None
    if isinstance(value, dict) and not is_root and len(value) > _MOST_KEYS:
        return None
    live = containers.as_branch(value)
    is_open = live is not None and live.load is not None and set(map(type, live.items)) <= {str, int}
    return live if is_open else None
