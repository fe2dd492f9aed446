"""Write a zip that `torch.load` takes with `weights_only=True` and `mmap=True`."""

import pickle
import re
from typing import Any

import numpy as np

from statekeep.formats.base import refuse
from statekeep.formats.common import flat
from statekeep.formats.common.pickle.emitter import Emitter, named
from statekeep.formats.common.pieces import c_strides
from statekeep.formats.common.zips import ZipWriter
from statekeep.formats.pytorch import tensors
from statekeep.formats.pytorch.reader import EXACT_TYPES
from statekeep.formats.pytorch.storages import STORAGES
from statekeep.native.destination import Destination
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node, Snapshot
from statekeep.snapshot.values import Tagged

_TYPED = {name: stem for stem, name in STORAGES.items()}
_UNTYPED = frozenset(
    {"uint16", "uint32", "uint64", "complex32", "float4_e2m1fn_x2", "float8_e8m0fnu"}
    | {"float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"}
)


class _TorchEmitter(Emitter):
    def __init__(self) -> None:
        super().__init__()
        self.storages: list[Array] = []

    def array(self, array: Array, name: str) -> None:
        dtype = dtypes.name_of(array.dtype)
        typed = dtype in _TYPED
        if not typed and dtype not in _UNTYPED:
            raise ValueError(f"dtype {dtype}, which PyTorch lacks")
        self.add(named("torch._utils", f"_rebuild_tensor_v{2 if typed else 3}"), pickle.MARK, pickle.MARK)
        self.plain("storage")
        self.add(named("torch", f"{_TYPED[dtype]}Storage") if typed else named("torch.storage", "UntypedStorage"))
        for part in (str(len(self.storages)), "cpu", array.nbytes // (array.dtype.itemsize if typed else 1)):
            self.plain(part)
        self.add(pickle.TUPLE + pickle.BINPERSID)
        for argument in (0, array.shape, c_strides(tuple(n or 1 for n in array.shape)), False):
            self.plain(argument)
        self.call("collections", "OrderedDict")
        self.add(b"" if typed else named("torch", dtype), pickle.TUPLE + pickle.REDUCE)
        self.storages.append(array)

    def plain(self, value: Any) -> None:
        if type(value) is int and value.bit_length() > 2038:
            raise ValueError("an integer too large for torch.load(weights_only=True)")
        super().plain(value)

    def tagged(self, value: Tagged) -> None:
        if value.tag == "torch.dtype" and tensors.dtype_named(str(value.value)):
            self.add(named("torch", value.value[6:]))
        elif value.tag == "torch.Size" or (value.tag == "torch.device" and re.fullmatch(r"\w+(:\d+)?", value.value)):
            self.call("torch", value.tag[6:], value.value)
        else:
            super().tagged(value)

    def other(self, value: Any) -> None:
        raise ValueError(f"a {type(value).__name__}, which torch.load(weights_only=True) refuses")


class _EspnetEmitter(_TorchEmitter):
    """ESPnet hands `trainer` to Chainer, which wants a flat dict of NumPy arrays."""

    def emit(self, node: Node, name: str | None = None) -> None:
        if name != "trainer":
            super().emit(node, name)
            return
        self.add(pickle.EMPTY_DICT + pickle.MARK)
        for key, leaf in trees.leaves(node).items():
            try:
                entry = flat.flat_value(leaf)
                self.plain(key)
                array = Array.of(np.array(entry)) if isinstance(entry, str) else entry
                self.numpy(array and Array(array.dtype, array.shape, array.pieces))
            except ValueError as error:
                self.problems.append((f"trainer/{key}", str(error)))
        self.add(pickle.SETITEMS)


def write(snapshot: Snapshot, dest: Destination) -> None:
    _write(snapshot.tree, dest, _TorchEmitter(), exact_types=snapshot.exact_types)


def write_espnet(snapshot: Snapshot, dest: Destination) -> None:
    tree = snapshot.tree
    if type(tree) is Branch and any(str(key).startswith("trainer/") for key in tree.items):
        refuse(dest, "espnet", [("trainer", "must be a branch, and this state is flat")])
    _write(tree, dest, _EspnetEmitter())


def _write(tree: Node, dest: Destination, emitter: _TorchEmitter, *, exact_types: bool = False) -> None:
    emitter.emit(tree)
    refuse(dest, "torch", emitter.problems)
    with dest.create() as writer, ZipWriter(writer.stream, compress=False) as archive:
        writer.expect(emitter.size() + sum(array.nbytes + 256 for array in emitter.storages), exact=False)
        archive.add("archive/data.pkl", emitter.size(), emitter.chunks())
        archive.add("archive/byteorder", 6, [b"little"])
        for key, array in enumerate(emitter.storages):
            archive.add(f"archive/data/{key}", array.nbytes, array.blocks())
        archive.add("archive/version", 2, [b"3\n"])
        if exact_types:
            archive.add(f"archive/{EXACT_TYPES}", 1, [b"1"])
