"""`ShardedTensor`, which came before `DTensor`: a rank has any number of boxes, each a tensor of its own."""

import sys
from typing import Any

import torch

from statekeep.adapters.base import ArrayType, ReadTarget, Refused
from statekeep.adapters.placements import Placement
from statekeep.adapters.torch import private, tensors
from statekeep.snapshot.arrays import Array, Piece


def is_sharded_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get(private.SHARDED_TENSORS), "ShardedTensor", ()))


class _ShardedTensor(ArrayType):
    is_decided_by_class = True

    def capture(self, value: Any) -> Array:
        shape = tuple(value.size())
        held = [(tuple(each.metadata.shard_offsets), each.tensor) for each in value.local_shards()]
        held = [(start, tensor) for start, tensor in held if tensor.numel()]
        nothing = (0,) * len(shape)
        pieces: list[Piece] = []
        for start, tensor in held or [(nothing, torch.empty(nothing, dtype=value.dtype))]:
            pieces += Placement(shape, start, None).of(tensors.TENSOR.capture(tensor)).pieces
        return Array(tensors.numpy_dtype(value.dtype), shape, pieces, "torch")

    def fills_in_place(self, value: Any) -> bool:
        return True

    def is_on_host(self, value: Any) -> bool:
        return all(each.tensor.is_cpu for each in value.local_shards())

    def target(self, value: Any, *, copy: bool) -> ReadTarget:
        if copy:
            raise Refused("is a ShardedTensor, which can only be filled in place. Use statekeep.restore")
        array = self.capture(value)
        return ReadTarget(array, array.pieces[0])  # type: ignore[arg-type]


SHARDED_TENSOR = _ShardedTensor()
