"""Where each array and each block goes in a file. That depends on the arrays' names and forms, and on no value."""

from collections.abc import Container, Mapping, Sequence
from typing import TypeAlias

import msgspec

from statekeep.native import container, manifest
from statekeep.native.codecs import table as codecs
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.boxes import Shape
from statekeep.snapshot.dtypes import DType

Outline: TypeAlias = list[tuple[str, DType, Shape, str]]
"""Each array's name, dtype, shape and kind, in the order of the manifest's table."""

_TORCH_LEAD, _NUMPY_LEAD = 64, 16


def outline_of(names: Mapping[Array, str]) -> Outline:
    return [(name, array.dtype, array.shape, array.kind) for array, name in names.items()]


def _lead_for(arrays: Sequence[Array]) -> int:
    """As far as the framework's large arrays start past a page on Linux, so that direct I/O can read into them."""
    if (total := sum(array.nbytes for array in arrays)) < BLOCK:
        return 0
    return _TORCH_LEAD if 2 * sum(array.nbytes for array in arrays if array.kind == "torch") >= total else _NUMPY_LEAD


class Batch:
    """Neighbouring blocks that one thread handles in one buffer: one full block, or many small arrays."""

    __slots__ = ("blocks", "capacity", "first_block", "number", "offset", "size")

    def __init__(self, number: int, first_block: int, offset: int) -> None:
        self.number, self.first_block = number, first_block
        self.offset = offset
        """Where it starts after the header, if no array has a codec."""
        self.size = 0
        self.capacity = 0
        """The most that it can take once encoded."""
        self.blocks: list[tuple[int, int, int]] = []
        """Each block's array, its offset there, and its size."""


class Layout:
    """An array is known here by its place in the outline, so that the layout serves any save with that outline."""

    def __init__(self, names: Mapping[Array, str], *, compress: bool = False, patched: Container[str] = ()) -> None:
        arrays = list(names)
        self.outline = outline_of(names)
        self.sizes = [array.nbytes for array in arrays]
        found = (
            codecs.for_patching(array) if name in patched else codecs.for_writing(array, compress=compress)
            for array, name in names.items()
        )
        self.codecs = {number: codec for number, codec in enumerate(found) if codec is not None}
        self.order = sorted(range(len(arrays)), key=list(map(container.packing_order, arrays)).__getitem__)
        if self.codecs:  # Encoded arrays have any length, so they go last, where they misalign no other.
            self.order.sort(key=self.codecs.__contains__)
        self.batches, self.most_lengths = self._cut_into_batches()
        self.lead = 0 if self.codecs else _lead_for(arrays)
        """How far past a page the data starts."""
        self._records: msgspec.Raw | None = None
        self._table: bytes | None = None

    def _cut_into_batches(self) -> tuple[list[Batch], list[int]]:
        """The batches, and the most bytes that each block can take in the file."""
        batches: list[Batch] = []
        lengths: list[int] = []
        batch = None
        for number in self.order:
            codec, nbytes = self.codecs.get(number), self.sizes[number]
            for at in range(0, nbytes, BLOCK):
                size = min(BLOCK, nbytes - at)
                if batch is None or batch.size + size > BLOCK:
                    batch = Batch(len(batches), len(lengths), batch.offset + batch.size if batch else 0)
                    batches.append(batch)
                lengths.append(codec.max_encoded_size(size) if codec else size)
                batch.blocks.append((number, at, size))
                batch.size += size
                batch.capacity += lengths[-1]
        return batches, lengths

    def name_of(self, number: int) -> str:
        return self.outline[number][0]

    def records(self, names: Mapping[Array, str], where: str) -> msgspec.Raw:
        """The manifest's table, encoded. `names` has this outline."""
        if self._records is None:
            records = [manifest.record_of(array, name) for array, name in names.items()]
            self._records = msgspec.Raw(container.to_json(records, where))
        return self._records

    def table(self, lengths: Sequence[int], where: str) -> bytes:
        """The table of tensors, encoded. `lengths` has each block's stored size."""
        if self._table is not None and not self.codecs:
            return self._table
        table = {}
        block = position = 0
        for number in self.order:
            name, dtype, shape, _ = self.outline[number]
            size, code = self.sizes[number], container.code_of(dtype)
            count = -(-size // BLOCK)
            if number in self.codecs:
                code, size = None, sum(lengths[block : block + count])
            table[name] = container.TensorInfo(code or "U8", shape if code else (size,), (position, position + size))
            block, position = block + count, position + size
        self._table = container.encode_table(table, where)
        return self._table
