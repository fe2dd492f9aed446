"""The raw storages that a PyTorch file's tensors are views of."""

from collections.abc import Callable
from typing import Any

from statekeep.errors import FormatError
from statekeep.formats.common.pickle.unpickler import Record
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array, Piece, check_shape
from statekeep.snapshot.dtypes import DType

STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_READ_ONLY = {"QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32", "Untyped": "uint8"}


class Storage:
    """Raw bytes that tensors are views of. `piece` takes the offset at which its reader will stop."""

    def __init__(self, dtype: DType, count: Any) -> None:
        self.dtype = dtype
        self.size = check_shape([count], dtype)[0] * dtype.itemsize
        self.piece: Callable[[int], Piece] | None = None
        self.big_endian = False
        self.views: dict[Any, Array] = {}


def storage_dtype(cls: Any, where: str) -> DType:
    stem = cls.name.rpartition(".")[2].removesuffix("Storage")
    if stem not in STORAGES and stem not in _READ_ONLY:
        raise FormatError(f"{where} holds a {cls.name!r}, which statekeep does not read.")
    return dtypes.parse(STORAGES.get(stem) or _READ_ONLY[stem])


def storage_record(storage: Storage, first: int = 0) -> Record:
    """What stands for a storage in the pickle. Very old files refer to parts of one, from element `first`."""
    return Record("torch storage", (storage, first))


def sizes(raw: Any) -> list[Any]:
    """A view's shape or strides, which are pickled as a tuple or as a `torch.Size`."""
    return list(raw.args[0] if type(raw) is Record else raw)
