"""Which of a state's arrays are its weights: a mark that changes when they do, and a copy of them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sized
from typing import Any, NamedTuple

import numpy as np

from statekeep.adapters import table as adapters
from statekeep.adapters.base import LiveBranch, Refused, Role
from statekeep.adapters.samples import sample_hash, spread_hash
from statekeep.adapters.training import TrainingObject, with_what_they_hold
from statekeep.adapters.views import View
from statekeep.errors import CheckpointError
from statekeep.objects.capture import Walked
from statekeep.run.state.parts import Parts, Path, name_of
from statekeep.snapshot import transfer
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, NumpyPiece
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import Branch, Node
from statekeep.snapshot.values import IMMUTABLE

_MOST_ITEMS = 1000
_DEEPEST = 32


class WeightsMark(NamedTuple):
    sample: int
    is_certain: bool
    """False if the state has no model, so that the array of floats that was largest on entering stands for them."""
    of_all: int
    """A sample of all that may be weights. If it is the same, they surely are."""


class WeightsCopy:
    """A model's tensors are known by the objects themselves, since only a save may ask a model for their names."""

    def __init__(self, tensors: list[Any], loose: dict[Path, Any]) -> None:
        jobs: list[tuple[Array, NumpyPiece]] = []

        def copy(array: Array) -> Array:
            own = array.local_part()
            piece = NumpyPiece(np.empty(own.shape, own.dtype))
            jobs.append((own, piece))
            return Array(array.dtype, array.shape, (NumpyPiece(piece.view(), array.shard),), array.kind)

        self._tensors = [(tensor, trees.map_arrays(_node_of(tensor), copy)) for tensor in tensors]
        self._loose = {name_of(path): trees.map_arrays(_node_of(array), copy) for path, array in loose.items()}
        transfer.fill(jobs)

    def differs_from(self, loose: Callable[[], dict[Path, Any]]) -> bool:
        """Only a model's tensors count, if there are any. A lone number, such as the best loss so far, never does."""
        if self._tensors:
            return any(_differing(_node_of(tensor), copy) for tensor, copy in self._tensors)
        pairs = ((_node_of(array), self._loose.get(name_of(path))) for path, array in loose().items())
        return any(array.nbytes > array.dtype.itemsize for node, copy in pairs for array, _ in _differing(node, copy))

    def earlier_arrays(self, walked: Walked, snapshot_tree: Branch) -> dict[str, Array]:
        """By name, the copies of those of the snapshot's arrays that have changed since."""
        leaves, nodes = trees.leaves(snapshot_tree), _nodes_by_identity(walked)
        pairs = [(nodes.get(_identity(tensor)), copy) for tensor, copy in self._tensors]
        pairs += [(leaves.get(name), copy) for name, copy in self._loose.items()]
        names = trees.arrays(snapshot_tree)
        return {names[now]: then for node, copy in pairs for now, then in _differing(node, copy) if now in names}


class Weights:
    """Every method works on one rank alone."""

    def __init__(self, parts: Parts, name_filter: NameFilter, *, has_other_ranks: bool) -> None:
        self._parts, self._name_filter = parts, name_filter
        self._has_other_ranks = has_other_ranks
        """If so, an object's `state_dict` may wait for them."""
        found = parts.all()
        floats = {} if _parameters(found) else self._arrays_of_floats(found, opens_objects=True)
        self._largest_array = max(floats, key=lambda path: floats[path].nbytes, default=())

    def mark(self) -> WeightsMark:
        parts = self._parts.all()
        if parameters := _parameters(parts):
            sample = spread_hash(parameters, waits_for_devices=True)
            return WeightsMark(sample, is_certain=True, of_all=sample)
        floats = self._arrays_of_floats(parts, opens_objects=True)
        sample = sample_hash(floats.get(self._largest_array), waits_for_devices=True)
        return WeightsMark(sample, is_certain=False, of_all=spread_hash([*floats.values()], waits_for_devices=True))

    def plan_copy(self) -> tuple[int, Callable[[], WeightsCopy]]:
        """The size of a copy, and what makes it."""
        parts = self._parts.all()
        tensors = [
            tensor
            for path, model in self._parts.training_objects().items()
            if not isinstance(parts[path], View)
            for name, tensor in model.named_tensors().items()
            if not self._name_filter.excludes(name_of((*path, name)))
        ]
        tensors = _distinct([*tensors, *(tensor for found in _reached(parts) for tensor in found.trained_tensors())])
        loose = self._arrays_of_floats(parts, opens_objects=not tensors)
        nodes = Branch("list", dict(enumerate(map(_node_of, [*tensors, *loose.values()]))))
        nbytes = sum(array.local_part().nbytes for array in trees.arrays(nodes))
        return nbytes, lambda: WeightsCopy(tensors, loose)

    def differ_from(self, copy: WeightsCopy) -> bool:
        return copy.differs_from(lambda: self._arrays_of_floats(self._parts.all(), opens_objects=True))

    def _arrays_of_floats(self, parts: dict[Path, Any], *, opens_objects: bool) -> dict[Path, Any]:
        """Also those inside a part, such as a list or Flax's `TrainState`."""
        found = {}
        for path, value in parts.items():
            if type(value) in IMMUTABLE:
                continue
            if (array_type := adapters.array_type(value)) is not None:
                if not array_type.has_parts(value) and _is_float_dtype(value.dtype) and hasattr(value, "nbytes"):
                    found[path] = value
            elif len(path) < _DEEPEST and (live := self._open(value, opens_objects=opens_objects)):
                inner = {(*path, key): item for key, item in live.items.items()}
                found |= self._arrays_of_floats(inner, opens_objects=opens_objects)
        return found

    def _open(self, value: Any, *, opens_objects: bool) -> LiveBranch | None:
        is_loader = hasattr(value, "__iter__")  # In the middle of an item, it must not be asked for its state.
        if hasattr(value, "state_dict"):
            if not opens_objects or self._has_other_ranks or is_loader:
                return None
        elif isinstance(value, Sized) and len(value) > _MOST_ITEMS:
            return None
        with contextlib.suppress(Refused, CheckpointError):  # The save says so.
            live = adapters.as_branch(value)
            return live if live and live.role is not Role.PER_RANK and not live.differs_by_rank else None
        return None


def _parameters(parts: dict[Path, Any]) -> list[Any]:
    reached = _reached(parts)
    of_models = (weight for found in reached for weight in found.weights())
    return _distinct([*of_models, *(weight for found in reached for weight in found.updated_weights())])


def _reached(parts: dict[Path, Any]) -> list[TrainingObject]:
    """The models and optimizers in the state, and those that its other objects hold."""
    objects = with_what_they_hold([value for value in parts.values() if hasattr(type(value), "state_dict")])
    return [found for value in objects if (found := adapters.as_training_object(value))]


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())


@functools.lru_cache(maxsize=256)
def _is_float_dtype(dtype: object) -> bool:
    return "float" in str(dtype)


def _node_of(array: Any) -> Node:
    """None for one that has no values."""
    with contextlib.suppress(Refused):
        return array_type.capture_node(array) if (array_type := adapters.array_type(array)) else None
    return None


def _identity(value: Any) -> object:
    return array_type.identity(value) if (array_type := adapters.array_type(value)) else None


def _nodes_by_identity(walked: Walked) -> dict[object, Node]:
    return {
        identity: node
        for branch, live in walked.live.items()
        for value, node in zip(live.items.values(), branch.items.values(), strict=True)
        if type(node) in (Array, Branch) and (identity := _identity(value)) is not None
    }


def _differing(now: Node, then: Node) -> list[tuple[Array, Array]]:
    """A sparse or quantized tensor has several arrays."""
    earlier = trees.leaves(then)
    pairs = ((array, earlier.get(name)) for array, name in trees.arrays(now).items())
    return [(a, b) for a, b in pairs if type(b) is Array and not transfer.same_bytes(a.local_part(), b.local_part())]
