"""HDF5 files, through h5py: Chainer's, Caffe's, Keras's, and any other tree of datasets."""

import contextlib
import math
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from statekeep.errors import FormatError, parsing, printable, require
from statekeep.formats.base import Source
from statekeep.formats.common import flat, saved_types
from statekeep.formats.common.flat import FlatValue
from statekeep.formats.common.pieces import check_expansion
from statekeep.formats.common.unread import tail, warn_of_unread
from statekeep.native.destination import Destination
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, Piece, check_shape, read_by_boxes
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.dtypes import NDArray
from statekeep.snapshot.tree import Branch, Node, Snapshot

# Deflate, shuffle, Fletcher32, szip, n-bit, scale-offset and LZF. Any other would load a plug-in.
_BUILT_IN_FILTERS = frozenset({1, 2, 3, 4, 5, 6, 32000})


def recognises(source: Source) -> bool:
    return source.head.startswith(b"\x89HDF\r\n\x1a\n")


@contextlib.contextmanager
def _reading(where: str) -> Iterator[None]:
    with parsing(where):
        try:
            yield
        except (OSError, RuntimeError, MemoryError) as error:
            if getattr(error, "filename", None):  # The disk's own, passed through h5py.
                raise
            raise ValueError(f"it is cut short or broken ({error})") from None


def read(source: Source) -> Snapshot:
    h5py = require("h5py", extra="hdf5", purpose=f"{source.name} is an HDF5 file, and reading it")
    with _reading(source.name):
        file = source.resources.enter_context(h5py.File(source.reader.stream(), "r", rdcc_nbytes=8 * BLOCK))
        walk = _Walk(h5py, source)
        tree = walk.group(file, None)
        if _is_keras_3(tree):
            tree = _without_empty_groups(tree)
        caffe = _as_caffe(tree.items)
        if caffe is not None and "diff" in tree.items:
            walk.unread.append(("diff", "the gradients"))
        note = file.attrs.get(saved_types.KEY)
    warn_of_unread(source.name, [*walk.unread, *tail(source.reader.size, _declared_end(source.head), "its end")])
    snapshot = Snapshot(tree) if caffe is None else Snapshot(caffe, format="caffe")
    snapshot.saved_types = note if isinstance(note, str) else ""
    return snapshot


def _declared_end(superblock: bytes) -> int:
    """It is the third address."""
    version = superblock[8]
    first, width = (24 + 4 * version, superblock[13]) if version < 2 else (12, superblock[9])
    return int.from_bytes(superblock[first + 2 * width : first + 3 * width], "little")


class _Walk:
    def __init__(self, h5py: Any, source: Source) -> None:
        self._h5py, self._where, self._size = h5py, source.name, source.reader.size
        self._limits = trees.Limits()
        self._seen: dict[Any, Node] = {}
        self.unread: list[tuple[str, str]] = []

    def _note_attributes(self, item: Any, name: str | None) -> None:
        for key in item.attrs:
            attribute = item.attrs.get_id(key)
            if attribute.dtype.kind in "biufc" and math.prod(attribute.shape or ()) > 1:
                self.unread.append((f"{trees.prefix_of(name)}{key}", f"an attribute of shape {attribute.shape}"))

    def _outside(self, name: str, what: str) -> FormatError:
        return FormatError(f"{self._where}: {printable(name)} {what}, which statekeep does not follow.")

    def group(self, group: Any, name: str | None) -> Branch:
        identity = self._seen.setdefault(group.id, object())
        self._limits.enter(identity, len(group), name)
        self._note_attributes(group, name)
        items = {}
        for key in group:
            child = trees.prefix_of(name) + key
            if not isinstance(group.get(key, getlink=True), self._h5py.HardLink):
                raise self._outside(child, "is a link to another place")
            item = group[key]
            if isinstance(item, self._h5py.Group):
                items[key] = self.group(item, child)
            elif isinstance(item, self._h5py.Dataset):
                if item.id not in self._seen:
                    self._seen[item.id] = self._dataset(item, child)
                items[key] = self._seen[item.id]
        self._limits.leave(identity)
        return Branch("dict", items)

    def _dataset(self, dataset: Any, name: str) -> Node:
        settings = dataset.id.get_create_plist()
        if dataset.is_virtual or settings.get_external_count():
            raise self._outside(name, "keeps its data in another file")
        if any(settings.get_filter(i)[0] not in _BUILT_IN_FILTERS for i in range(settings.get_nfilters())):
            raise self._outside(name, "names a compression plug-in")
        self._note_attributes(dataset, name)
        if dataset.shape is None:
            return None
        shape = check_shape(dataset.shape, dataset.dtype)
        for extent in (shape, dataset.chunks or ()):
            check_expansion(math.prod(extent) * dataset.dtype.itemsize, self._size, self._where)
        if self._h5py.check_string_dtype(dataset.dtype):
            encoding = "utf-8" if dataset.dtype.kind == "O" else "latin1"
            return trees.from_containers(np.array(dataset.asstr(encoding, "replace")[()], object).tolist())
        dtype = dtypes.parse(dtypes.name_of(dtypes.little(dataset.dtype)))
        piece = _DatasetPiece(dataset, dtype, f"{self._where}: {printable(name)}")
        is_bfloat16 = dtype == np.dtype("V2") and str(dataset.attrs.get("dtype")) == "bfloat16"  # As Keras has it.
        return Array(dtypes.parse("bfloat16") if is_bfloat16 else dtype, shape, (piece,))


class _DatasetPiece(Piece):
    __slots__ = ("_dataset", "_dtype", "_where")

    def __init__(self, dataset: Any, dtype: dtypes.DType, where: str) -> None:
        self.box, self._dataset, self._dtype, self._where = None, dataset, dtype, where

    @property
    def read_queue(self) -> object:
        return _DatasetPiece  # h5py runs one call at a time anyway.

    def read_into(self, offset: int, out: memoryview) -> None:
        def read(box: Box, values: NDArray) -> None:
            values[...] = self._dataset[box.index_in(whole)]

        with _reading(self._where):
            whole = Box.whole(self._dataset.shape)
            read_by_boxes(whole, self._dtype, offset, out, read)


def _is_keras_3(tree: Branch) -> bool:
    """It gives every object a group `vars`, whether or not that has any variables."""
    own = tree.items.get("vars")
    return type(own) is Branch and any(type(each) is Branch and not each.items for _, each in trees.branches(tree))


def _without_empty_groups(group: Branch) -> Branch:
    items = {key: _without_empty_groups(node) if type(node) is Branch else node for key, node in group.items.items()}
    return group.with_items({key: node for key, node in items.items() if type(node) is not Branch or node.items})


def _as_caffe(items: dict[str, Node]) -> Branch | None:
    """The same names as Caffe's protobuf files give, if this is a model or a solver state of Caffe's."""

    def blobs(node: Node) -> Branch | None:
        if type(node) is not Branch or not all(key.isdecimal() and type(a) is Array for key, a in node.items.items()):
            return None
        return Branch("list", {}).with_items({int(key): node.items[key] for key in sorted(node.items, key=int)})

    if {"iter", "history"} <= items.keys() <= {"iter", "history", "learned_net", "current_step"}:
        counters = {key: items[key] for key in ("iter", "current_step") if key in items}
        history = blobs(items["history"])
        if history and all(type(a) is Array and a.shape == (1,) for a in counters.values()):
            return Branch(
                "dict",
                {**items, **{key: a.numpy().item() for key, a in counters.items()}, "history": history},
            )
    if "data" in items and items.keys() <= {"data", "diff"} and type(items["data"]) is Branch:
        layers = {name: blobs(layer) for name, layer in items["data"].items.items()}
        if layers and all(layers.values()):
            return Branch("dict", {name: layer for name, layer in layers.items() if layer and layer.items})
    return None


def write(snapshot: Snapshot, dest: Destination) -> None:
    h5py = require("h5py", extra="hdf5", purpose=f"Writing {dest.place} as HDF5")
    names = trees.leaves(snapshot.tree)

    def fit(name: str, entry: FlatValue) -> FlatValue:
        parts = name.split("/")
        if "\0" in name or {"", "."} & set(parts) or any("/".join(parts[:n]) in names for n in range(1, len(parts))):
            raise ValueError("a name that is not an HDF5 path; use rename")
        if entry is None or isinstance(entry, str):
            return entry
        return flat.numeric(entry, lambda dtype: dtypes.is_standard(dtype) and dtype.kind in "biufc")

    entries = flat.entries(snapshot, dest, "hdf5", fit)
    with dest.create() as writer, contextlib.ExitStack() as stack:
        direct = writer.stream.seekable()  # HDF5 goes back over what it has written.
        stream = writer.stream if direct else stack.enter_context(tempfile.TemporaryFile())
        with h5py.File(stream, "w") as file:
            if note := saved_types.note_of(snapshot):
                file.attrs[saved_types.KEY] = note
            for name, entry in entries.items():
                if isinstance(entry, Array):
                    _write_array(file, name, entry, dest.compression)
                else:
                    file[name] = h5py.Empty("f") if entry is None else entry
        if not direct:
            stream.seek(0)
            shutil.copyfileobj(stream, writer.stream, BLOCK)


def _write_array(file: Any, name: str, array: Array, compress: bool) -> None:
    codec = "gzip" if compress and array.nbytes > array.dtype.itemsize else None
    dataset = file.create_dataset(name, array.shape, array.dtype, compression=codec)
    whole, low = Box.whole(array.shape), 0
    for block in array.blocks():
        high = low + len(block) // array.dtype.itemsize
        for box, at in whole.split_range(low, high):
            dataset[box.index_in(whole)] = np.ndarray(box.shape, array.dtype, block, at * array.dtype.itemsize)
        low = high
