"""Open whatever is at a place, telling its format from its content."""

import contextlib
import errno
import json

from statekeep import formats
from statekeep.errors import CorruptCheckpointError, FormatError, UnsupportedValueError, listing
from statekeep.formats import steps
from statekeep.formats.base import HEAD, Source, parsing
from statekeep.formats.native import folder as folders
from statekeep.state import memory
from statekeep.state import tree as trees
from statekeep.state.tree import Snapshot
from statekeep.storage import Path, Place

_MODEL_FILES = (
    *(
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ),
    *("adapter_model.safetensors", "diffusion_pytorch_model.safetensors"),
)


def open_snapshot(place: Place, *, verify: bool = True, key: bytes | None = None) -> Snapshot:
    with memory.gc_paused():
        kind = place.kind()
        if isinstance(place, Path) and kind == "folder":
            return _open_folder(place, verify, key)
        if isinstance(place, Path) and kind == "file" and place.name in (folders.MANIFEST, ".metadata"):
            return _open_folder(place.parent, verify, key)
        if isinstance(place, Path) and (kind is None or place.name.lower().endswith(".desc")):
            place = _singa_data_file(place) or place
        return open_file(place, verify, key)


def _singa_data_file(place: Path) -> Path | None:
    """A SINGA snapshot is named by the prefix of its two files."""
    prefix = place.name[:-5] if place.name.lower().endswith(".desc") else place.name
    with contextlib.suppress(ValueError):
        for suffix in (".bin", ".model"):
            path = place.parent / (prefix + suffix)
            if path.kind() == "file" and path.read_bytes(2) == b"sg":
                return path
    return None


def open_file(place: Place, verify: bool, key: bytes | None, skip: str | None = None) -> Snapshot:
    with contextlib.ExitStack() as resources:
        reader = resources.enter_context(place.open())
        source = Source(place, reader, bytes(reader.read(0, min(HEAD, reader.size))), verify, key, resources)
        for row in formats.FORMATS:
            if row.reader is None or row.reader == skip:
                continue
            module = formats.module(row.reader)
            with parsing(source.name):
                if not module.recognises(source):
                    continue
                try:
                    snapshot: Snapshot = module.read(source)
                    if row.name != "statekeep":
                        trees.leaves(snapshot.tree)
                except UnsupportedValueError as error:
                    raise FormatError(f"{source.name} cannot be read. {error}") from None
            snapshot.format, snapshot.source = snapshot.format or row.name, source.name
            snapshot.resources.enter_context(resources.pop_all())
            return snapshot
        raise formats.module("diagnosis").explain(source)


def _open_folder(folder: Path, verify: bool, key: bytes | None) -> Snapshot:
    names = folder.names()
    if folders.is_checkpoint(folder, names):
        return folders.read(folder, verify)
    if ".metadata" in names or any(name.endswith(".distcp") for name in names):
        return formats.module("pytorch.dcp").read_folder(folder, names, verify)  # type: ignore[no-any-return]
    if (latest := latest_step(folder)) is not None:
        return folders.read(latest._place, verify)
    indexes = [name for name in names if name.lower().endswith(".safetensors.index.json")]
    for name in (*_MODEL_FILES, *(indexes if len(indexes) == 1 else ())):
        if name in names:
            if "trainer_state.json" in names:
                return _open_trainer_folder(folder, names, name, verify)
            return open_file(folder / name, verify, key)
    if any(map(folders.DATA_FILE.fullmatch, names)) or not [name for name in names if name[0] != "."]:
        raise FileNotFoundError(errno.ENOENT, "No checkpoint has been completed in this folder", str(folder))
    if "saved_model.pb" in names or any(name.endswith(".data-00000-of-00001") for name in names):
        raise FormatError(f"{folder} is a TensorFlow checkpoint, which statekeep does not read.")
    raise FormatError(
        f"{folder} is a folder with no manifest, index or steps. Name a checkpoint in it:\n"
        + listing([(name, "") for name in names], 8)
    )


def _open_trainer_folder(folder: Path, names: list[str], model_file: str, verify: bool) -> Snapshot:
    """A Hugging Face Trainer's checkpoint: the model under `model`, and each other file under its stem."""
    with contextlib.ExitStack() as resources:
        model = resources.enter_context(open_file(folder / model_file, verify, None))
        parts = {"model": model.tree}
        for name in names:
            if name in ("optimizer.pt", "scheduler.pt", "scaler.pt") or name.startswith("rng_state"):
                parts[name.partition(".")[0]] = resources.enter_context(open_file(folder / name, verify, None)).tree
        with parsing(str(path := folder / "trainer_state.json")):
            parts["trainer_state"] = trees.from_containers(json.loads(path.read_bytes()))
        tree = trees.Branch("dict", parts)
        return Snapshot(tree, model.metadata, [], model.format, str(folder), resources=resources.pop_all())


def latest_step(folder: Path) -> steps.Step | None:
    found = steps.scan(folder)
    for place, error in found.damaged:
        raise CorruptCheckpointError(
            f"{error}\nSo the latest step of {folder} is unknown. Name a step's own folder, or remove {place.name}."
        )
    return found.steps[-1] if found.steps else None
