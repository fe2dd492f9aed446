"""Choose the format to write, and check the options against it."""

import dataclasses
from typing import Any

from statekeep.errors import FormatError, UnsupportedValueError, listing, name_listing, warn
from statekeep.formats import table
from statekeep.formats.base import Format, refuse
from statekeep.native.destination import Destination
from statekeep.snapshot import composites, running
from statekeep.snapshot.tree import Node, Snapshot
from statekeep.storage.files import in_order_if_needed

_MOST_INLINE = 16 << 20


def choose_format(dest: Destination, name: str | None, *, joint: bool = False) -> Format:
    """The format that a name, or else the destination's extension, selects. A joint save is a folder, with none."""
    if joint and not name and dest.shard_size is None:
        name = table.DEFAULT.name
    name = name or _by_extension(dest)
    writable = {row.name: row for row in table.FORMATS if row.write}
    if (row := writable.get(name)) is None:
        is_known = any(name == other.name for other in table.FORMATS)
        problem = f"statekeep does not write {name}" if is_known else f"{name!r} is no format"
        raise FormatError(f"{dest.place}: {problem}. Pass one of these as format: {', '.join(writable)}.")
    if dest.compression and not row.compresses:
        raise FormatError(f"{dest.place}: the {name} format has no compression. Leave compression out.")
    if (dest.base or dest.key) and not row.has_patches_and_encryption:
        option = "base" if dest.base else "encryption_key"
        raise FormatError(f"{dest.place}: only the statekeep format takes {option}, and that has no shard_size.")
    if dest.shard_size is not None and row.write_sharded is None:
        raise FormatError(f'{dest.place}: only format="{table.DEFAULT_FOR_SHARDS.name}" takes shard_size.')
    return row


def _by_extension(dest: Destination) -> str:
    stem, _, rank = dest.place.name.lower().rpartition(".rank.")
    filename = stem if stem and rank.isdigit() else dest.place.name.lower()
    for extension, names in table.SHARED_EXTENSIONS.items():
        if filename.endswith(extension):
            raise FormatError(
                f"{dest.place}: several formats use {extension}. Pass one of these as format: {', '.join(names)}."
            )
    default = table.DEFAULT if dest.shard_size is None else table.DEFAULT_FOR_SHARDS
    return next((row for row in table.FORMATS if filename.endswith(row.extensions)), default).name


def storable_metadata(row: Format, metadata: dict[str, Any]) -> dict[str, Any]:
    """The part of the metadata that a format has a place for."""
    rule = row.metadata or ()
    return {
        key: value
        for key, value in metadata.items()
        if (isinstance(value, rule) if isinstance(rule, type) else key in rule)
    }


def check_metadata(row: Format, metadata: dict[str, Any], dest: Destination) -> None:
    kept = storable_metadata(row, metadata)
    if lost := [key for key in metadata if key not in kept]:
        rule = row.metadata
        holds = "only text" if rule is str else f"only {', '.join(rule)}" if isinstance(rule, tuple) else "none"
        raise UnsupportedValueError(
            f"{dest.place}: the {row.name} format has no place for the metadata {lost}; it holds {holds}."
        )


def write(row: Format, snapshot: Snapshot, dest: Destination) -> None:
    """`row` is what `choose_format` gave for this destination."""
    writer = row.write_sharded if dest.shard_size else row.write
    assert writer is not None
    held = storable(row, snapshot, dest)
    with dest.closing():
        in_order_if_needed(lambda: writer(held, dest))


def storable(row: Format, snapshot: Snapshot, dest: Destination) -> Snapshot:
    """What the format's writer is given."""
    tree = _own_tree(snapshot.tree, dest) if row is table.DEFAULT else _exported_tree(snapshot.tree, row, dest)
    return dataclasses.replace(snapshot, tree=tree)


def _own_tree(tree: Node, dest: Destination) -> Node:
    """A file that is just a model must hold no tensor that its `load_state_dict` would refuse."""
    if not running.keys_in(tree) or not running.own_items(tree):
        return tree
    if running.nbytes_at_top(tree) <= _MOST_INLINE:
        return running.changed_at_top(tree, running.inline)
    rows = listing([(running.metric_name(key) or "the model", "") for key in running.keys_in(tree)])
    warn(
        f"{dest.place} is just a model, so it has room for {_MOST_INLINE >> 20} MiB of values outside its state dict. "
        f'The running values of these are left out:\n{rows}\nTo keep them, save {{"model": model}}.'
    )
    return running.dropped(tree)


def _exported_tree(tree: Node, row: Format, dest: Destination) -> Node:
    refuse(dest, row.name, composites.descriptions(tree))
    if lone := running.lone_metrics(tree):
        rows = name_listing(lone)
        warn(f"{dest.place}: only the statekeep format holds a metric's running values. These are left out:\n{rows}")
    return running.dropped(tree)
