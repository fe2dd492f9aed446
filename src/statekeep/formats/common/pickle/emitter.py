"""Write a tree as a protocol 2 pickle, which Python 2, old NumPy and PyTorch's safe loader all read."""

import datetime
import pathlib
import pickle
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from statekeep.snapshot import dtypes
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import SEQUENCES, Branch, Node, key_name, prefix_of
from statekeep.snapshot.values import Tagged

_MAX_BYTES = 1 << 31


class Emitter:
    """`emit` notes what cannot be held in `problems`, and reads no array. `chunks` then gives the pickle."""

    def __init__(self) -> None:
        self.problems: list[tuple[str, str]] = []
        self._parts: list[bytes | Array] = [pickle.PROTO + b"\2"]
        self._memo: dict[Array, bytes] = {}

    def add(self, *parts: bytes | Array) -> None:
        self._parts += parts

    def chunks(self) -> Iterator[bytes]:
        for part in (*self._parts, pickle.STOP):
            if isinstance(part, bytes):
                yield part
                continue
            # Protocol 2 has no bytes: they go as Latin-1 text in UTF-8, whose length takes a pass of its own.
            high = sum(np.count_nonzero(np.frombuffer(block, np.uint8) >= 0x80) for block in part.blocks())
            yield pickle.BINUNICODE + struct.pack("<I", part.nbytes + high)
            for block in part.blocks():
                yield str(block, "latin1").encode()

    def size(self) -> int:
        """At most this many bytes."""
        return 1 + sum(len(part) if isinstance(part, bytes) else 2 * part.nbytes + 5 for part in self._parts)

    def emit(self, node: Node, name: str | None = None) -> None:
        try:
            if type(node) is Branch:
                self.branch(node, name)
            elif type(node) is not Array:
                self.plain(node)
            elif node.kind == "bytes":
                self._bytes(node)
            elif node in self._memo:
                self.add(pickle.LONG_BINGET + self._memo[node])
            else:
                self.array(node, name or "")
                self._memo[node] = struct.pack("<I", len(self._memo))
                self.add(pickle.LONG_BINPUT + self._memo[node])
        except ValueError as error:
            self.problems.append((name or "", str(error)))

    def branch(self, branch: Branch, name: str | None) -> None:
        prefix, keyed = prefix_of(name), branch.kind not in SEQUENCES
        if branch.kind in ("ordered", "counter"):
            self.add(named("collections", "OrderedDict" if branch.kind == "ordered" else "Counter"))
        if branch.kind == "ordered":
            self.add(pickle.EMPTY_TUPLE + pickle.REDUCE)
        elif branch.kind != "tuple":
            self.add(pickle.EMPTY_DICT if keyed else pickle.EMPTY_LIST)
        self.add(pickle.MARK)
        for key, child in branch.items.items():
            if keyed:
                self.plain(key)
            self.emit(child, prefix + key_name(key))
        self.add(pickle.SETITEMS if keyed else pickle.TUPLE if branch.kind == "tuple" else pickle.APPENDS)
        if branch.kind == "counter":
            self.add(pickle.TUPLE1 + pickle.REDUCE)
        if branch.kind == "ordered" and (versions := branch.attrs.get("_metadata")):
            self.plain({"_metadata": versions})
            self.add(pickle.BUILD)

    def call(self, module: str, function: str, *args: Any) -> None:
        self.add(named(module, function))
        self.plain(args)
        self.add(pickle.REDUCE)

    def plain(self, value: Any) -> None:
        if type(value) is Tagged:
            self.tagged(value)
        elif isinstance(value, str | pathlib.PurePath):
            text = str(value).encode(errors="surrogatepass")
            self.add(pickle.BINUNICODE + struct.pack("<I", len(text)) + text)
        elif value is None or isinstance(value, int | float):
            self.add(pickle.dumps(value, 2)[2:-1])
        elif isinstance(value, list | tuple | dict):
            items = value if isinstance(value, dict) else dict(enumerate(value))
            opening = {dict: pickle.EMPTY_DICT, list: pickle.EMPTY_LIST, tuple: b""}[type(value)]
            self.add(opening + pickle.MARK)
            for key, item in items.items():
                if isinstance(value, dict):
                    self.plain(key)
                self.plain(item)
            self.add({dict: pickle.SETITEMS, list: pickle.APPENDS, tuple: pickle.TUPLE}[type(value)])
        elif isinstance(value, bytes):
            self.call("_codecs", "encode", value.decode("latin1"), "latin1")
        elif isinstance(value, bytearray):
            self.call("__builtin__", "bytearray", bytes(value))
        elif isinstance(value, set):
            self.call("__builtin__", "set", sorted(value, key=repr))
        elif isinstance(value, complex):
            self.call("__builtin__", "complex", value.real, value.imag)
        else:
            self.other(value)

    def tagged(self, value: Tagged) -> None:
        self.plain(value.value)

    def other(self, value: Any) -> None:
        if isinstance(value, frozenset):
            self.call("__builtin__", "frozenset", sorted(value, key=repr))
        elif isinstance(value, range):
            self.call("__builtin__", "xrange", value.start, value.stop, value.step)
        elif isinstance(value, datetime.date | datetime.time | datetime.timedelta | datetime.timezone):
            self.call("datetime", type(value).__name__, *value.__reduce__()[1])
        else:
            self._dtype(value)

    def _bytes(self, array: Array) -> None:
        if array.nbytes >= _MAX_BYTES:
            raise ValueError("2 GiB or more, which no protocol 2 pickle holds in one array")
        self.add(named("_codecs", "encode"), array)
        self.plain("latin1")
        self.add(pickle.TUPLE2 + pickle.REDUCE)

    def _dtype(self, dtype: dtypes.DType) -> None:
        if not dtypes.is_standard(dtype) or dtype.kind not in "biufcSUO":
            raise ValueError(f"dtype {dtype}, which old NumPy cannot unpickle")
        _, args, state = dtype.__reduce__()  # type: ignore[str-unpack]
        self.call("numpy", "dtype", *args)
        self.plain(state)
        self.add(pickle.BUILD)

    def array(self, array: Array, name: str) -> None:
        self.numpy(array)

    def numpy(self, array: Array | None) -> None:
        """None is written as NumPy writes an object array that holds it. NumPy 1 has no `numpy._core`."""
        if array is not None and array.kind == "scalar":
            self.add(named("numpy.core.multiarray", "scalar"))
            self._dtype(array.dtype)
            self._bytes(array)
            self.add(pickle.TUPLE2 + pickle.REDUCE)
            return
        self.add(named("numpy.core.multiarray", "_reconstruct"), named("numpy", "ndarray"))
        self.plain((0,))
        self.plain(b"b")
        self.add(pickle.TUPLE3 + pickle.REDUCE + pickle.MARK)
        self.plain(1)
        self.plain(array.shape if array else ())
        self._dtype(array.dtype if array else np.dtype("O"))
        self.plain(False)
        self._bytes(array) if array else self.plain([None])
        self.add(pickle.TUPLE + pickle.BUILD)


def named(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()
