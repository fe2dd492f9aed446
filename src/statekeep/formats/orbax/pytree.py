"""The folder of one tree. `_METADATA` lists its leaves; early versions kept some, or the list, in a msgpack file."""

import contextlib
import json
from typing import Any, Literal

import msgspec

from statekeep.errors import listing, missing_file, parsing, warn
from statekeep.formats import flax
from statekeep.formats.base import HEAD, FolderSource
from statekeep.formats.common.unread import warn_of_unread
from statekeep.formats.orbax import stores, zarr
from statekeep.snapshot import tree as trees
from statekeep.snapshot.tree import Branch, Node, Snapshot

_METADATA, _STRINGS, _MSGPACK = "_METADATA", "_strings.json", "checkpoint"
_BOOKKEEPING = {_METADATA, _STRINGS, _MSGPACK, "_CHECKPOINT_METADATA", "_sharding", "array_metadatas"}
_BOOKKEEPING |= {"commit_success.txt", stores.OCDBT_MANIFEST, "orbax.checkpoint", "descriptor"}
_PLACEHOLDER = "PLACEHOLDER://"
_EMPTY: dict[str, Any] = {"None": None, "NamedTuple": None, "Dict": {}, "List": [], "Tuple": ()}
_IN_A_LIST = 1


class _Key(msgspec.Struct):
    key: str
    key_type: Literal[1, 2]


class _Value(msgspec.Struct):
    value_type: str
    skip_deserialize: bool = False


class _Leaf(msgspec.Struct):
    key_metadata: list[_Key]
    value_metadata: _Value


class _Metadata(msgspec.Struct):
    tree_metadata: dict[str, _Leaf]
    use_ocdbt: bool | None = None
    store_array_data_equal_to_fill_value: bool = False
    custom_metadata: dict[str, Any] | None = None


def is_tree(source: FolderSource) -> bool:
    return _METADATA in source.names or _has_msgpack(source)


def _has_msgpack(source: FolderSource) -> bool:
    is_file = _MSGPACK in source.names and (source.folder / _MSGPACK).kind() == "file"
    return is_file and flax.starts((source.folder / _MSGPACK).read_bytes(HEAD))


def read(source: FolderSource) -> Snapshot:
    with contextlib.ExitStack() as resources, parsing(where := str(source.folder)):
        folder = _Folder(source, resources)
        tree = trees.from_containers(folder.tree())
        warn_of_unread(where, folder.unread())
        if rows := [(name, "") for name in dict.fromkeys(folder.omitted or ())]:
            warn(
                f"{where} is from an Orbax that left out chunks of zeros, so a lost chunk cannot be told from one. "
                f"These are read with zeros, as Orbax reads them:\n{listing(rows)}"
            )
        return Snapshot(tree, folder.metadata.custom_metadata or {}, resources=resources.pop_all())


class _Folder:
    def __init__(self, source: FolderSource, resources: contextlib.ExitStack) -> None:
        self._folder, self._names = source.folder, source.names
        self.metadata = _Metadata({})
        if _METADATA in source.names:
            self.metadata = msgspec.convert(self._json(_METADATA), _Metadata)
        self._is_ocdbt = self.metadata.use_ocdbt or stores.OCDBT_MANIFEST in source.names
        self._store = (stores.Ocdbt if self._is_ocdbt else stores.Files)(source.folder)
        resources.callback(self._store.close)
        self._packed = None
        if _has_msgpack(source):
            self._packed = trees.to_containers(resources.enter_context(source.open_part(source.folder / _MSGPACK)).tree)
        self._strings = self._json(_STRINGS) if _STRINGS in source.names else {}
        self._read: set[str] = set()
        self._unknown: list[tuple[str, str]] = []
        self.omitted: list[str] | None = None if self.metadata.store_array_data_equal_to_fill_value else []

    def _json(self, name: str) -> Any:
        return json.loads((self._folder / name).read_bytes())

    def tree(self) -> Node:
        if _METADATA not in self._names:
            return self._filled(self._packed)
        top = Branch("dict", {})
        for leaf in self.metadata.tree_metadata.values():
            keys = [int(key.key) if key.key_type == _IN_A_LIST else key.key for key in leaf.key_metadata]
            with contextlib.suppress(_NotRead):
                node, parent, place = self._leaf(keys, leaf.value_metadata), top, ""
                for key in keys:
                    parent = parent.items.setdefault(place, Branch("list" if type(key) is int else "dict", {}))
                    place = key  # type: ignore[assignment]
                parent.items[place] = node
        return _in_order(top.items.get("", top))

    def _leaf(self, keys: list[str | int], value: _Value) -> Node:
        name, kind = ".".join(map(str, keys)), value.value_type
        if kind in _EMPTY:
            return type(_EMPTY[kind])()
        if value.skip_deserialize:
            if (found := self._packed) is None:
                raise missing_file(str(self._folder), _MSGPACK)
            for key in keys:
                found = found[key if type(found) is list else str(key)]
            return found
        if kind == "string":
            if _STRINGS not in self._names:
                raise missing_file(str(self._folder), _STRINGS)
            return self._strings[name]
        if kind not in ("jax.Array", "np.ndarray", "scalar") and name not in self._store.array_names():
            self._unknown.append(("/".join(map(str, keys)), f"saved by a handler for {kind}"))
            raise _NotRead
        array = self._array(name, "jax" if kind == "jax.Array" else "numpy")
        return array.numpy().item() if kind == "scalar" and not array.shape else array

    def _array(self, name: str, kind: str) -> Node:
        self._read.add(name)
        return zarr.read(self._store, name, kind=kind, omitted=self.omitted)

    def _filled(self, node: Any) -> Any:
        if type(node) is dict:
            return {key: self._filled(child) for key, child in node.items()}
        if type(node) is list:
            return list(map(self._filled, node))
        if type(node) is not str or not node.startswith(_PLACEHOLDER):
            return node
        name = node.removeprefix(_PLACEHOLDER)
        return self._strings[name] if name in self._strings else self._array(name, "numpy")

    def unread(self) -> list[tuple[str, str]]:
        known = _BOOKKEEPING | self._read | {name.partition("/")[0] for name in self._read}
        files = {name for name in self._names if not (self._is_ocdbt and (name == "d" or name.startswith("ocdbt.")))}
        others = sorted(name for name in (files | self._store.array_names()) - known if not name.startswith("."))
        return [*self._unknown, *((name, "is not in its tree") for name in others)]


class _NotRead(Exception):
    pass


def _in_order(node: Node) -> Node:
    """A list that has lost positions becomes a dict."""
    if type(node) is not Branch:
        return node
    keys = sorted(node.items) if node.kind == "list" else node.items
    return node.with_items({key: _in_order(node.items[key]) for key in keys})
