"""Orbax's folders: a tree's, a step's with a folder for each item, and a manager's with a folder for each step."""

import contextlib
import dataclasses
import json
import re
from typing import Any

from statekeep.errors import CorruptCheckpointError, FormatError, UnsupportedValueError, missing_file, parsing
from statekeep.formats.base import FolderSource
from statekeep.formats.common.unread import warn_of_unread
from statekeep.formats.orbax import pytree, stores
from statekeep.snapshot import tree as trees
from statekeep.snapshot.tree import Branch, Snapshot
from statekeep.storage.base import Path

_RECORD, _COMMITTED = "_CHECKPOINT_METADATA", "commit_success.txt"
_TEMPORARY = ".orbax-checkpoint-tmp"
_STEP = re.compile(r"(?P<prefix>.*_)?(?P<number>\d+)")
_JSON_ITEMS = (["metadata"], ["metrics"], ["data.json"])


def _inside(source: FolderSource, name: str) -> FolderSource:
    folder = source.folder / name
    return dataclasses.replace(source, folder=folder, names=folder.names() if folder.kind() == "folder" else [])


def _record(source: FolderSource) -> dict[str, Any]:
    """Early versions have none."""
    with parsing(str(path := source.folder / _RECORD)):
        return dict(json.loads(path.read_bytes())) if _RECORD in source.names else {}


def _is_finished(source: FolderSource) -> bool:
    """In a bucket there is no temporary name."""
    if _TEMPORARY in source.folder.name:
        return False
    return _COMMITTED in source.names or _record(source).get("commit_timestamp_nsecs", True) is not None


def _is_step(source: FolderSource) -> bool:
    """Early versions wrote no record."""
    if _RECORD in source.names or not _STEP.fullmatch(source.folder.name):
        return _RECORD in source.names
    items = (_inside(source, name) for name in source.names if not _STEP.fullmatch(name))
    return any(_RECORD not in item.names and pytree.is_tree(item) for item in items)


def steps(source: FolderSource) -> dict[int, Path]:
    """Once one is known to be a step, so are the others of its prefix. A damaged one must not be passed over."""
    found = [(match, _inside(source, name)) for name in source.names if (match := _STEP.fullmatch(name))]
    prefixes = {match["prefix"] for match, step in found if pytree.is_tree(step) or _is_step(step)}
    if len(prefixes := {None} if None in prefixes else prefixes) != 1:
        return {}
    numbered = {int(match["number"]): step for match, step in found if match["prefix"] in prefixes and step.names}
    # Flax also names a step by a float, and may have saved one as a file.
    flaxs = re.compile(rf"{re.escape(prefixes.pop() or '')}(\d+(\.\d+)?(e[-+]?\d+)?)")
    for match in filter(None, map(flaxs.fullmatch, source.names)):
        is_empty_folder = match[1].isdecimal() and (source.folder / match[0]).kind() != "file"
        if float(match[1]) > max(numbered, default=-1) and not is_empty_folder:
            raise FormatError(f"{source.folder}: its latest step, {match[0]}, is not a manager's. Name that one.")
    return {number: step.folder for number, step in numbered.items() if _is_finished(step)}


def read_folder(source: FolderSource) -> Snapshot | None:
    if not (is_tree := pytree.is_tree(source)) and not _is_step(source):
        return None
    if not _is_finished(source):
        raise CorruptCheckpointError(f"{source.folder} is an Orbax save that did not finish. Use an earlier step.")
    record = _record(source)
    try:
        snapshot = pytree.read(source) if is_tree else _read_items(source, record.get("item_handlers"))
        with contextlib.ExitStack() as on_error, parsing(str(source.folder)):
            on_error.enter_context(snapshot)
            trees.leaves(snapshot.tree)
            snapshot.metadata = {**snapshot.metadata, **(record.get("custom_metadata") or {})}
            on_error.pop_all()
    except UnsupportedValueError as error:
        raise FormatError(f"{source.folder} cannot be read. {error}") from None
    return snapshot


def _read_items(source: FolderSource, handlers: Any) -> Snapshot:
    """Each goes under its name. `handlers` names those that were saved, or else the one handler of a lone tree."""
    items, unread, where = {}, [], str(source.folder)
    if type(handlers) is str and handlers.endswith(("StandardCheckpointHandler", "PyTreeCheckpointHandler")):
        raise missing_file(where, "_METADATA")
    for name in set(handlers if type(handlers) is dict else ()).difference(source.names):
        raise missing_file(where, name)
    with contextlib.ExitStack() as resources:
        for name in source.names:
            if pytree.is_tree(item := _inside(source, name)):
                items[name] = resources.enter_context(pytree.read(item)).tree
            elif (files := [file for file in item.names if file != _COMMITTED]) in _JSON_ITEMS:
                with parsing(str(path := item.folder / files[0])):
                    items[name] = trees.from_containers(json.loads(path.read_bytes()))
            elif {stores.OCDBT_MANIFEST, "_sharding", "array_metadatas"}.intersection(item.names):
                raise missing_file(str(item.folder), "_METADATA")
            elif not files and type(handlers) is dict and str(handlers.get(name)).endswith(".JsonCheckpointHandler"):
                raise missing_file(str(item.folder), "metadata")
            elif name not in (_RECORD, _COMMITTED, "orbax.checkpoint") and not name.startswith("."):
                unread.append((name, "is neither a tree nor JSON"))
        warn_of_unread(where, unread)
        return Snapshot(Branch("dict", items), resources=resources.pop_all())
