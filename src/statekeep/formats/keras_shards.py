"""Keras's sharded weights: a `.weights.json` that names the HDF5 files which hold each layer's variables."""

import json

from statekeep.errors import missing_file
from statekeep.formats.base import Source
from statekeep.snapshot import tree as trees
from statekeep.snapshot.tree import Branch, Node, Snapshot
from statekeep.storage.base import as_path


def recognises(source: Source) -> bool:
    return source.place.name.endswith(".weights.json") and source.head.lstrip()[:1] == b"{"


def read(source: Source) -> Snapshot:
    folder = as_path(source.place, "A sharded checkpoint").parent
    groups = json.loads(source.reader.read(0, source.reader.size))["weight_map"].values()
    items: dict[str, Node] = {}
    for name in sorted({name for group in groups for name in ([group] if type(group) is str else group)}):
        try:
            shard = source.resources.enter_context(source.open_part(folder / name))
        except (FileNotFoundError, IsADirectoryError):
            raise missing_file(source.name, name) from None
        items |= {key: leaf for key, leaf in trees.leaves(shard.tree).items() if type(leaf) is not Branch}
    return Snapshot(Branch("dict", items))
