"""Which of a state's arrays are its weights, and a mark that changes when they do."""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from statekeep.adapters import containers
from statekeep.adapters import table as adapters
from statekeep.adapters.base import LiveBranch, Refused, Role
from statekeep.adapters.samples import spread_hash
from statekeep.adapters.training import with_what_they_hold
from statekeep.adapters.views import View
from statekeep.distributed import fingerprints
from statekeep.errors import CheckpointError
from statekeep.run.state.parts import Parts, Path, name_of
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import Branch, Node
from statekeep.snapshot.values import IMMUTABLE

_MOST_ITEMS = 1000
_DEEPEST = 32


class WeightsMark(NamedTuple):
    """The **main** weights are the models' parameters, or else the array of floats that was largest on entering."""

    sample: int
    """Of the main weights. It is cheap, and can miss a change."""
    main: int | None = None
    of_all: int | None = None
    """Hashes of every byte of the main weights, and of all that may be weights. None if they were not taken."""

    def has_main_weights_of(self, other: "WeightsMark") -> bool:
        return self.sample == other.sample and (self.main == other.main or None in (self.main, other.main))


class Found(NamedTuple):
    """All that may be weights."""

    of_models: list[Any]
    held: list[Any]
    """The arrays of floats in the attributes of objects that only a save may ask for their state."""
    named: dict[Path, Any]
    """The other arrays of floats."""

    def arrays(self) -> list[Array]:
        return arrays_of([*self.of_models, *self.held, *self.named.values()])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for array in self.arrays() for part in array.local_parts())


class Weights:
    """Every method works on one rank alone."""

    def __init__(self, parts: Parts, name_filter: NameFilter, *, has_other_ranks: bool) -> None:
        self._parts, self._name_filter = parts, name_filter
        self._has_other_ranks = has_other_ranks
        """If so, an object's `state_dict` may wait for them."""
        floats = {} if _parameters(parts.all()) else self._arrays_of_floats(parts.all(), [])
        self._largest_array = max(floats, key=lambda path: floats[path].nbytes, default=())

    def find(self) -> Found:
        parts, closed = self._parts.all(), list[Any]()
        of_models = [
            tensor
            for path, model in self._parts.training_objects().items()
            if not isinstance(parts[path], View)
            for name, tensor in model.named_tensors().items()
            if not self._name_filter.excludes(name_of((*path, name)))
        ]
        reached = filter(None, map(adapters.as_training_object, _stateful(parts)))
        of_models = _distinct([*of_models, *(tensor for found in reached for tensor in found.trained_tensors())])
        named = self._arrays_of_floats(parts, closed)
        holders = (each for each in with_what_they_hold(closed) if not adapters.as_training_object(each))
        attributes: dict[Path, Any] = {
            (number,): getattr(each, "__dict__", None) for number, each in enumerate(holders)
        }
        return Found(of_models, list(self._arrays_of_floats(attributes, None).values()), named)

    def mark(self, found: Found | None = None) -> WeightsMark:
        """With `found`, every byte is hashed."""
        parts = self._parts.all()
        if not (main := _parameters(parts)):
            path = self._largest_array
            on_the_way = {key: part for key, part in parts.items() if key == path[: len(key)]}
            main = [self._arrays_of_floats(on_the_way, []).get(path)]
        sample = spread_hash(main, waits_for_devices=True)
        if found is None:
            return WeightsMark(sample)
        is_main = set(map(id, main)) if found.of_models else {id(found.named.get(self._largest_array))}
        every = (*found.of_models, *found.held, *found.named.values())
        first, rest = (arrays_of(each for each in every if (id(each) in is_main) == side) for side in (True, False))
        hashes = fingerprints.of_boxes([*first, *rest], ())
        return WeightsMark(sample, _hash([hashes[array] for array in first]), _hash(list(hashes.values())))

    def _arrays_of_floats(self, parts: Mapping[Path, Any], closed: list[Any] | None) -> dict[Path, Any]:
        """Also those inside a part. `closed` gathers the stateful objects that are not opened; with None, none is."""
        found = {}
        for path, value in parts.items():
            if type(value) in IMMUTABLE:
                continue
            if (array_type := adapters.array_type(value)) is not None:
                if not array_type.has_parts(value) and _is_float_dtype(value.dtype) and hasattr(value, "nbytes"):
                    found[path] = value
            elif len(path) < _DEEPEST and (live := self._open(value, closed)):
                found |= self._arrays_of_floats({(*path, key): item for key, item in live.items.items()}, closed)
        return found

    def _open(self, value: Any, closed: list[Any] | None) -> LiveBranch | None:
        if isinstance(value, Sequence | Mapping) and len(value) > _MOST_ITEMS:
            return None
        if closed is None:
            return containers.as_branch(value) if isinstance(value, list | tuple | dict) else None
        if hasattr(value, "state_dict"):
            if hasattr(value, "__iter__"):  # In the middle of an item, a loader must not be asked for its state.
                return None
            if self._has_other_ranks or any(map(adapters.as_training_object, with_what_they_hold([value]))):
                closed.append(value)
                return None
        with contextlib.suppress(Refused, CheckpointError):  # The save says so.
            live = adapters.as_branch(value)
            return live if live and live.role is not Role.PER_RANK and not live.differs_by_rank else None
        return None


def node_of(array: Any) -> Node:
    """None for one that has no values."""
    with contextlib.suppress(Refused):
        return array_type.capture_node(array) if (array_type := adapters.array_type(array)) else None
    return None


def arrays_of(values: Iterable[Any]) -> list[Array]:
    """A sparse or quantized tensor has several."""
    return list(trees.arrays(Branch("list", dict(enumerate(map(node_of, values))))))


def _parameters(parts: dict[Path, Any]) -> list[Any]:
    """Those of the models and optimizers in the state, and of any that its other objects hold."""
    reached = list(filter(None, map(adapters.as_training_object, _stateful(parts))))
    of_models = (weight for found in reached for weight in found.weights())
    return _distinct([*of_models, *(weight for found in reached for weight in found.updated_weights())])


def _stateful(parts: dict[Path, Any]) -> list[Any]:
    return with_what_they_hold([value for value in parts.values() if hasattr(type(value), "state_dict")])


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())


def _hash(numbers: list[list[int]]) -> int:
    return xxh3_64_intdigest(str(numbers).encode())


@functools.lru_cache(maxsize=256)
def _is_float_dtype(dtype: object) -> bool:
    return "float" in str(dtype)
