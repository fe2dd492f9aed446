"""joblib's pickles, in which each array's bytes follow the object that describes it."""

import math
from typing import IO

from statekeep.errors import FormatError
from statekeep.formats.common.pickle import ndarrays, unpickler
from statekeep.formats.common.pickle.interpreter import Rule, attributes
from statekeep.formats.common.pickle.unpickler import Record
from statekeep.formats.common.pieces import FilePiece, c_strides, view_of
from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import check_shape
from statekeep.storage.files import Reader

_MODULES = ("joblib.numpy_pickle", "sklearn.externals.joblib.numpy_pickle")

RULES: dict[str, Rule] = {
    f"{module}.NumpyArrayWrapper": lambda interpreter, record: interpreter.value(record.args[0]) for module in _MODULES
}


def take_array(reader: Reader, stream: IO[bytes], record: Record) -> None:
    """Call this when an object has got its state. If it describes an array, it gets that, and the stream moves on."""
    if record.name.endswith("NDArrayWrapper") and "joblib" in record.name:
        raise FormatError(
            f"{reader.name} is from joblib before 0.10, which kept arrays in other files. Load and dump it with joblib."
        )
    if record.name not in RULES:
        return
    fields = attributes(record)
    dtype, is_fortran = ndarrays.dtype(fields["dtype"]), fields["order"] == "F"
    if dtype.hasobject:
        record.args = (unpickler.load(stream, reader.size),)
        return
    if fields.get("numpy_array_alignment_bytes") is not None:
        stream.read(stream.read(1)[0])
    shape = check_shape(fields["shape"], dtype)
    reader.check_range(offset := stream.tell(), size := math.prod(shape) * dtype.itemsize)
    if dtype.kind in "SU":
        record.args = (ndarrays.leaf(ndarrays.from_bytes(stream.read(size), dtype, shape, is_fortran)),)
        return
    dtypes.name_of(dtypes.little(dtype))
    strides = c_strides(shape[::-1])[::-1] if is_fortran else None
    record.args = (view_of(FilePiece(reader, offset), size, dtype, shape, reader.name, strides=strides),)
    stream.seek(offset + size)
