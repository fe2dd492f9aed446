"""A note in a copy that holds only named arrays, of the tree that it was made from. With it, it restores as its source.

The note is JSON, deflated and in base64. It counts only while it agrees with the file, which another tool may edit.
"""

import base64
import contextlib
import dataclasses
import zlib
from typing import Any, Literal

import msgspec

from statekeep.errors import CorruptCheckpointError, FormatError, UnsupportedValueError, parsing
from statekeep.formats.common import flat
from statekeep.native import container, tree_json
from statekeep.snapshot import transfer
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Node, Snapshot

KEY = "statekeep.types"


class _Note(msgspec.Struct):
    tree: Any
    arrays: list[tuple[str, Literal["numpy", "torch", "jax", "scalar"]]]
    """Each one's first name, and its kind."""
    excluded: list[str]


def note_of(snapshot: Snapshot) -> str:
    """Empty unless the snapshot was read from a file that had exact types."""
    if not snapshot.exact_types:
        return ""
    arrays = trees.arrays(snapshot.tree)
    tree = tree_json.encode(snapshot.tree, {array: number for number, array in enumerate(arrays)}.__getitem__)
    rows: list[Any] = [(name, array.kind) for array, name in arrays.items()]
    return base64.b64encode(zlib.compress(msgspec.json.encode(_Note(tree, rows, snapshot.excluded)))).decode()


def applied(stored: Snapshot) -> Snapshot:
    """The snapshot with the tree of its note. It is returned as it is if it has no note that holds."""
    if stored.saved_types:
        with contextlib.suppress(CorruptCheckpointError, FormatError, UnsupportedValueError), parsing(stored.source):
            return _with_noted_tree(stored)
    return stored


def _with_noted_tree(stored: Snapshot) -> Snapshot:
    text = zlib.decompressobj().decompress(base64.b64decode(stored.saved_types), container.MAX_HEADER)
    note, in_file = msgspec.json.decode(text, type=_Note), trees.leaves(stored.tree)
    arrays = [Array(in_file[name].dtype, in_file[name].shape, in_file[name].pieces, kind) for name, kind in note.arrays]
    tree = tree_json.decode(note.tree, arrays, stored.source)
    noted = trees.leaves(tree)
    if noted.keys() != in_file.keys() or not all(_agrees(leaf, in_file[name]) for name, leaf in noted.items()):
        return stored
    return dataclasses.replace(stored, tree=tree, excluded=note.excluded, exact_types=True, saved_types="")


def _agrees(noted: Node, in_file: Node) -> bool:
    """Only plain values are read, and arrays that were tied and are stored twice."""
    value = flat.flat_value(noted)
    if type(value) is not Array or type(in_file) is not Array:
        return type(value) is type(in_file) and bool(value == in_file)
    return value.pieces is in_file.pieces or transfer.same_bytes(value, in_file)
