"""PyTorch's sparse tensors, which are read as dense arrays."""

import math
from typing import Any

import numpy as np

from statekeep.errors import FormatError
from statekeep.formats.common.pickle.interpreter import Interpreter
from statekeep.formats.common.pickle.unpickler import Record
from statekeep.formats.common.pieces import LazyPiece, check_expansion
from statekeep.formats.pytorch.storages import sizes
from statekeep.snapshot.arrays import Array, check_shape
from statekeep.snapshot.dtypes import NDArray


def dense_array(interpreter: Interpreter, record: Record) -> Array:
    layout, data = record.args[0], record.args[1]
    layout = (layout.args[0] if type(layout) is Record else layout.name).rpartition("_")[2]
    if layout not in ("coo", "csr", "csc", "bsr", "bsc"):
        raise FormatError(
            f"{interpreter.where} holds a sparse tensor in the layout {layout!r}, which statekeep does not read."
        )
    count = 2 if layout == "coo" else 3
    *indices, values = parts = [interpreter.value(part) for part in data[:count]]
    shape = check_shape(sizes(data[count]), values.dtype)
    check_expansion(math.prod(shape) * values.dtype.itemsize, sum(part.nbytes for part in parts), interpreter.where)

    def dense() -> NDArray:
        out, where, stored = np.zeros(shape, values.dtype), [index.numpy() for index in indices], values.numpy()
        if layout == "coo":
            np.add.at(out, tuple(where[0]), stored)
            return out
        for batch in np.ndindex(where[0].shape[:-1]):
            _fill(out[batch], layout, where[0][batch], where[1][batch], stored[batch])
        return out

    return Array(values.dtype, shape, (LazyPiece(dense, interpreter.where),), "torch")


def _fill(matrix: NDArray, layout: str, compressed: NDArray, plain: NDArray, values: NDArray) -> None:
    lengths = np.diff(compressed)
    if lengths.min(initial=0) < 0 or compressed[-1] - compressed[0] != len(plain):
        raise ValueError("a sparse tensor's rows do not add up")
    where: Any = np.repeat(np.arange(len(lengths)), lengths), plain
    if layout.startswith("b"):
        (rows, columns, *rest), (height, width) = matrix.shape, values.shape[1:3]
        if not height or not width:
            raise ValueError("a sparse tensor's blocks are empty")
        matrix = matrix.reshape(rows // height, height, columns // width, width, *rest).swapaxes(1, 2)
    matrix[where if layout.endswith("r") else where[::-1]] = values
