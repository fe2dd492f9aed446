"""The zip of SINGA's `Model.save_states`: an npz, and a JSON file that tells model states from auxiliary ones."""

import json

import numpy as np

from statekeep.errors import printable, warn
from statekeep.formats.base import Source
from statekeep.formats.common import flat, inner, zips
from statekeep.formats.common.flat import FlatValue
from statekeep.formats.common.unread import warn_of_unread
from statekeep.formats.numpy import npz
from statekeep.formats.singa.snapshot import CODES, as_tensor
from statekeep.native.destination import Destination
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Snapshot
from statekeep.storage.fileobject import StreamReader

_TENSORS, _ATTRIBUTES = "tensor_dict.npz", "states_attr.json"
_SECTIONS = ("model", "aux")


def recognises(source: Source) -> bool:
    archive = zips.archive_of(source)
    return archive is not None and {_TENSORS, _ATTRIBUTES} <= archive.members.keys()


def read(source: Source) -> Snapshot:
    attributes = json.loads(source.archive.member(_ATTRIBUTES).read())
    file = StreamReader(inner.member_file(source, _TENSORS), source.name)
    tensors = npz.read_archive(zips.Archive(file, source.verify))
    warn_of_unread(source.name, [(name, "") for name in source.archive.members if name not in (_TENSORS, _ATTRIBUTES)])
    sections: dict[str, dict[str, trees.Node]] = {}
    for key, node in tensors.items.items():
        if key not in attributes:
            raise ValueError(f"{_ATTRIBUTES} does not list {key}")
        sections.setdefault({0: "model", 1: "aux"}[attributes[key]["state_type"]], {})[key] = node
    return Snapshot(Branch("dict", {name: Branch("dict", items) for name, items in sections.items()}), checksummed=True)


def write(snapshot: Snapshot, dest: Destination) -> None:
    """What is under `model` is the model and the rest is auxiliary; with no `model` or `aux`, all is model."""
    leaves = trees.leaves(snapshot.tree)
    sectioned = any(name.startswith(("model/", "aux/")) for name in leaves)
    attributes: dict[str, dict[str, object]] = {}
    keys: dict[str, str] = {}

    def fit(name: str, entry: FlatValue) -> FlatValue:
        npz.check_name(name)
        section, slash, rest = name.partition("/")
        key = keys[name] = rest if slash and section in _SECTIONS else name
        if key in attributes:
            raise ValueError("model and auxiliary states share one set of names")
        array = as_tensor(entry, ("float16", "float32", "float64"))
        if array.dtype == np.float64 and type(leaves[name]) is Array:
            warn(f"SINGA will narrow {printable(name)} to float32 as it loads it.")
        auxiliary = sectioned and not name.startswith("model/")
        attributes[key] = {
            "state_type": int(auxiliary),
            "shape": array.shape,
            "dtype": CODES[array.dtype.name],
        }
        return array

    entries = {keys[name]: entry for name, entry in flat.entries(snapshot, dest, "singa", fit).items()}
    size = sum(1024 + entry.nbytes for entry in entries.values() if isinstance(entry, Array))
    text = json.dumps(attributes).encode()
    with dest.create() as writer, zips.ZipWriter(writer.stream, dest.compression) as archive:
        with archive.open(_TENSORS, size) as member:
            npz.write_archive(entries, member, compress=False)
        archive.add(_ATTRIBUTES, len(text), [text])
