"""Zips of checkpoints: Keras's `.keras`, which has one, and those of several, as Stable-Baselines writes."""

import collections
import posixpath

from statekeep.formats import diagnosis
from statekeep.formats.base import Source
from statekeep.formats.common import inner, zips
from statekeep.formats.common.unread import warn_of_unread
from statekeep.snapshot.tree import Branch, Snapshot

_KERAS_WEIGHTS = "model.weights.h5"
_KERAS_SETTINGS = ("config.json", "metadata.json")
"""They describe the model, and may hold code. Nothing here looks at them."""

_EXTENSIONS = (".pt", ".pth", ".ckpt", ".safetensors", ".npy", ".npz", ".pkl", ".h5", ".msgpack", "pytorch_model.bin")


def _checkpoints(archive: zips.Archive) -> list[str]:
    return [name for name in archive.members if name.endswith(_EXTENSIONS) and not name.startswith("__MACOSX/")]


def recognises(source: Source) -> bool:
    archive = zips.archive_of(source)
    return archive is not None and bool(_checkpoints(archive)) and not diagnosis.is_exported_program(archive)


def read(source: Source) -> Snapshot:
    members = source.archive.members
    if members.keys() >= {_KERAS_WEIGHTS, *_KERAS_SETTINGS}:
        known = [_KERAS_WEIGHTS, *_KERAS_SETTINGS]
        snapshot = inner.open_member(source, _KERAS_WEIGHTS)
        snapshot.format = "keras"
    else:
        known = _checkpoints(source.archive)
        snapshot = _side_by_side({name: inner.open_member(source, name) for name in known})
    others = members.keys() - known
    warn_of_unread(source.name, [(name, f"{members[name].file_size:,} bytes") for name in sorted(others)])
    return snapshot


def _side_by_side(parts: dict[str, Snapshot]) -> Snapshot:
    """Each goes under its name, less its extension unless two would then be the same."""
    stems = {name: posixpath.splitext(name)[0] for name in parts}
    uses = collections.Counter([*stems.values(), *parts])
    tree = Branch("dict", {stems[name] if uses[stems[name]] == 1 else name: part.tree for name, part in parts.items()})

    def check() -> None:
        for part in parts.values():
            part.check()

    return Snapshot(tree, checksummed=all(part.checksummed for part in parts.values()), check=check)
