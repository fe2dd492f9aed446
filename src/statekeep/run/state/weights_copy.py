"""A copy of the weights, to find later which have changed and what they were."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from statekeep.adapters import shard as shards
from statekeep.adapters import table as adapters
from statekeep.objects.capture import Walked
from statekeep.run.state.parts import name_of
from statekeep.run.state.weights import Found, node_of
from statekeep.snapshot import transfer
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, NumpyPiece
from statekeep.snapshot.tree import Branch, Node


class WeightsCopy:
    """A model's tensors are known by the objects themselves, since only a save may ask a model for their names."""

    def __init__(self, found: Found) -> None:
        originals: list[Array] = []
        targets: list[NumpyPiece] = []

        def copy(array: Array) -> Array:
            parts, boxes = array.local_parts(), array.boxes
            pieces = [NumpyPiece(np.empty(part.shape, part.dtype)) for part in parts]
            originals.extend(parts)
            targets.extend(pieces)
            if boxes:
                pieces = [NumpyPiece(piece.view(), box) for piece, box in zip(pieces, boxes, strict=True)]
            return Array(array.dtype, array.shape, pieces or array.pieces, array.kind)

        self._of_models = [(tensor, trees.map_arrays(node_of(tensor), copy)) for tensor in found.of_models]
        self._held = [(array, trees.map_arrays(node_of(array), copy)) for array in found.held]
        self._named = {name_of(path): trees.map_arrays(node_of(array), copy) for path, array in found.named.items()}
        transfer.copy_to_host(originals, targets)

    def differs_from(self, now: Found) -> bool:
        if list(map(id, now.of_models)) != [id(tensor) for tensor, _ in self._of_models]:
            return True
        named = {name_of(path): node_of(array) for path, array in now.named.items()}
        return any(self._changed(node_of, named, _looks_trained))

    def earlier_arrays(self, walked: Walked, snapshot_tree: Branch) -> dict[str, Array]:
        """By name, the copies of those of the snapshot's arrays that have changed since."""
        nodes, names = _nodes_by_identity(walked), trees.arrays(snapshot_tree)
        changed = self._changed(lambda value: nodes.get(adapters.identity(value)), trees.leaves(snapshot_tree), _differ)
        marked = (
            pair for mark, copy in self._marked(walked) for pair in _pairs(nodes.get(adapters.identity(mark)), copy)
        )
        pairs = (*changed, *(pair for pair in marked if _differ(*pair)))
        return {names[now]: then for now, then in pairs if now in names}

    def _marked(self, walked: Walked) -> Iterator[tuple[shards.Shard[Any], Array]]:
        """Each `Shard` of a model's tensor, with the copy as that part of the larger array."""
        marks = [item for live in walked.live.values() for item in live.items.values() if type(item) is shards.Shard]
        copies = {adapters.identity(tensor): copy for tensor, copy in self._of_models} if marks else {}
        for mark in marks:
            trained, index = shards.view_of(mark)
            if type(copy := copies.get(adapters.identity(trained))) is Array:
                part = copy if index is None else Array.of(copy.pieces[0].view()[index], copy.kind)  # type: ignore[attr-defined]
                if part.shape == tuple(mark.value.shape):
                    yield mark, shards.placement_of(mark).of(part)

    def _changed(
        self, node_for: Callable[[Any], Node], named: dict[str, Node], counts: Callable[[Array, Array], bool]
    ) -> Iterator[tuple[Array, Array]]:
        """Each array as it is now, with its copy. `counts` judges those outside the models."""
        for tensor, copy in self._of_models:
            yield from (pair for pair in _pairs(node_for(tensor), copy) if _differ(*pair))
        others = [(node_for(array), copy) for array, copy in self._held]
        for node, copy in (*others, *((named.get(name), copy) for name, copy in self._named.items())):
            yield from (pair for pair in _pairs(node, copy) if counts(*pair))


def _nodes_by_identity(walked: Walked) -> dict[object, Node]:
    return {
        identity: node
        for branch, live in walked.live.items()
        for value, node in zip(live.items.values(), branch.items.values(), strict=True)
        if type(node) in (Array, Branch) and (identity := adapters.identity(value)) is not None
    }


def _pairs(now: Node, then: Node) -> list[tuple[Array, Array]]:
    earlier = trees.leaves(then)
    return [(array, earlier[name]) for array, name in trees.arrays(now).items() if type(earlier.get(name)) is Array]


def _differ(a: Array, b: Array) -> bool:
    return a.boxes != b.boxes or not all(map(transfer.same_bytes, a.local_parts(), b.local_parts()))


def _looks_trained(a: Array, b: Array) -> bool:
    """It has kept its shape, and several of its elements differ, or all. A loss that is noted in an array is one."""
    if (a.dtype, a.shape, a.boxes) != (b.dtype, b.shape, b.boxes) or not a.shape:
        return False
    count, element = 0, np.dtype((np.void, a.dtype.itemsize))
    for first, second in zip(a.local_parts(), b.local_parts(), strict=True):
        for x, y in zip(first.blocks(), second.blocks(), strict=True):
            if (count := count + int((np.frombuffer(x, element) != np.frombuffer(y, element)).sum())) > 1:
                return True
    return count == math.prod(a.shape) == 1
