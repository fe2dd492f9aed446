"""Hugging Face's folders: a model's, Accelerate's, and a Trainer's `checkpoint-N`. Their files are in other formats."""

import contextlib
import functools
import json
import re

from statekeep.errors import listing, parsing, warn
from statekeep.formats.base import FolderSource
from statekeep.native import file_sums
from statekeep.snapshot import tree as trees
from statekeep.snapshot.tree import Branch, Snapshot

_MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "diffusion_pytorch_model.safetensors",
)
_TRAINER_STATE = "trainer_state.json"
_OF_ACCELERATE = re.compile(
    r"(optimizer|scheduler|sampler|dl_state_dict)(_\d+)?\.bin|(random_states|custom_checkpoint)_\d+\.pkl|scaler\.pt"
    r"|model_\d+\.safetensors|pytorch_model_\d+\.bin"
)


def read_folder(source: FolderSource) -> Snapshot | None:
    indexes = [name for name in source.names if name.lower().endswith(".safetensors.index.json")]
    candidates = (*_MODEL_FILES, *(indexes if len(indexes) == 1 else ()))
    if (model_file := next((name for name in candidates if name in source.names), None)) is None:
        return None
    if _TRAINER_STATE in source.names:
        return _read_trainer_folder(source, model_file)
    siblings = sorted(filter(_OF_ACCELERATE.fullmatch, source.names))
    if siblings:
        warn(
            f"{source.folder} has more training state than its model, which alone is read. `verify` checks these too. "
            f"To read one, name its file:\n{listing([(name, '') for name in siblings])}"
        )
    snapshot = source.open_part(source.folder / model_file)
    snapshot.siblings = [functools.partial(source.open_part, source.folder / name) for name in siblings]
    return snapshot


def _read_trainer_folder(source: FolderSource, model_file: str) -> Snapshot:
    """The model goes under `model`, and each other file under its stem."""
    with contextlib.ExitStack() as resources:
        model = resources.enter_context(source.open_part(source.folder / model_file))
        parts = {"model": model.tree}
        for name in source.names:
            if name in ("optimizer.pt", "scheduler.pt", "scaler.pt") or name.startswith("rng_state"):
                parts[name.partition(".")[0]] = resources.enter_context(source.open_part(source.folder / name)).tree
        with parsing(str(path := source.folder / _TRAINER_STATE)):
            parts["trainer_state"] = trees.from_containers(json.loads(path.read_bytes()))
        is_listed = source.verify and file_sums.LIST in source.names
        return Snapshot(
            Branch("dict", parts),
            model.metadata,
            format=model.format,
            exact_types=model.exact_types,
            checksummed=is_listed,
            check=(lambda: file_sums.check(source.folder)) if is_listed else model.check,
            resources=resources.pop_all(),
        )
