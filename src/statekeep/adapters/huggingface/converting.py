"""Arrays that a function of tensors makes from stored ones, when they are read."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import torch

from statekeep.adapters.torch.tensors import numpy_dtype, torch_dtype
from statekeep.runtime import copying
from statekeep.snapshot.arrays import Array, Piece

Tensors: TypeAlias = dict[str, torch.Tensor]
Convert: TypeAlias = Callable[[Tensors], Tensors]


class Conversions:
    """Those of one model. They share a read queue, so that only one's tensors are in memory at a time."""

    def __init__(self) -> None:
        self._latest: tuple[Convert | None, dict[str, memoryview]] = None, {}

    def plan(self, convert: Convert, sources: Mapping[str, Array]) -> dict[str, Array]:
        """The results, by name. This raises whatever `convert` raises for such shapes."""
        try:
            results = convert({key: _on_meta(array) for key, array in sources.items()})
        except (NotImplementedError, RuntimeError):  # It may need the values.
            results = convert({key: read_tensor(array) for key, array in sources.items()})
        return {
            name: Array(numpy_dtype(new.dtype), tuple(new.shape), (_Result(self, convert, sources, name),), "torch")
            for name, new in results.items()
        }

    def results(self, convert: Convert, sources: Mapping[str, Array]) -> dict[str, memoryview]:
        if self._latest[0] is not convert:
            self._latest = None, {}
            results = convert({key: read_tensor(array) for key, array in sources.items()})
            self._latest = convert, {name: _bytes_of(tensor) for name, tensor in results.items()}
        return self._latest[1]


class _Result(Piece):
    __slots__ = ("_conversions", "_convert", "_name", "_sources")

    def __init__(self, conversions: Conversions, convert: Convert, sources: Mapping[str, Array], name: str) -> None:
        self.box = None
        self._conversions, self._convert, self._sources, self._name = conversions, convert, sources, name

    @property
    def read_queue(self) -> object:
        return self._conversions

    def read_into(self, offset: int, out: memoryview) -> None:
        result = self._conversions.results(self._convert, self._sources)[self._name]
        copying.copy(out, result[offset : offset + len(out)])


def read_tensor(array: Array) -> torch.Tensor:
    raw = torch.from_numpy(array.numpy().reshape(-1).view(np.uint8))
    return raw.view(_on_meta(array).dtype).reshape(array.shape)


def _on_meta(array: Array) -> torch.Tensor:
    return torch.empty(array.shape, dtype=torch_dtype(array.dtype), device="meta")


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
