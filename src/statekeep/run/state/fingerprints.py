"""Tell which entries of a state have changed, without keeping a copy."""

import functools

import msgspec
from xxhash import xxh3_64_intdigest

from statekeep.native import tree_json
from statekeep.native.hashing import content_hashes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.dtypes import DType
from statekeep.snapshot.tree import Node


def fingerprints_of(tree: Node) -> dict[str, int]:
    """A hash of each entry, by name, which is the same in any process. Of an array it covers this process's pieces."""
    leaves = trees.leaves(tree)
    parts = {leaf: leaf.pieces_as_arrays() for leaf in leaves.values() if type(leaf) is Array}
    hashes = iter(content_hashes(part for held in parts.values() for part in held))
    by_array = {
        array: xxh3_64_intdigest(b"".join([_label(array), *(next(hashes) for _ in held)]))
        for array, held in parts.items()
    }
    return {name: by_array[leaf] if type(leaf) is Array else _hash_of_plain(leaf) for name, leaf in leaves.items()}


def _label(array: Array) -> bytes:
    return f"{_text_of(array.dtype)}{array.shape}".encode()


@functools.lru_cache(maxsize=256)
def _text_of(dtype: DType) -> str:
    return str(dtype)


def _hash_of_plain(leaf: Node) -> int:
    """What cannot be saved has the hash 0. A save will say so, if it is still there."""
    return 0 if isinstance(leaf, Exception) else xxh3_64_intdigest(msgspec.json.encode(tree_json.encode(leaf, id)))
