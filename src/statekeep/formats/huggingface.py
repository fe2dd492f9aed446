"""Hugging Face's folders: a model's, Accelerate's, and a Trainer's `checkpoint-N`. Their files are in other formats."""

import contextlib
import functools
import json
import re
from collections.abc import Callable

from statekeep.errors import name_listing, parsing, warn
from statekeep.formats.base import FolderSource
from statekeep.formats.common.unread import other_checkpoints
from statekeep.native import file_sums
from statekeep.native.steps import SET_ASIDE
from statekeep.snapshot import tree as trees
from statekeep.snapshot.tree import Branch, Snapshot
from statekeep.storage.base import Path

_MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "diffusion_pytorch_model.safetensors",
)
TRAINER_STATE = "trainer_state.json"
STOCK_UNFINISHED = "checkpoint-is-incomplete.txt"
TRAINER_STEP = re.compile(r"checkpoint-(\d+)")
_OF_THE_TRAINER = re.compile(r"(optimizer|scheduler|scaler)\.pt|rng_state.*")
_MORE_STATE = re.compile(
    r"(optimizer|scheduler|sampler|dl_state_dict)(_\d+)?\.bin|(random_states|custom_checkpoint)_\d+\.pkl|scaler\.pt"
    r"|model_\d+\.safetensors|pytorch_model_\d+\.bin|(optimizer|scheduler)\.pt|rng_state.*\.pth"
)
_SETTINGS = "training_args.bin"


def steps(source: FolderSource) -> dict[int, Path]:
    """The Trainer writes its state last. One that an attached Trainer has set aside is left out."""
    numbered = {int(match[1]): source.folder / match[0] for match in map(TRAINER_STEP.fullmatch, source.names) if match}
    marks = {TRAINER_STATE, SET_ASIDE, STOCK_UNFINISHED}
    return {number: path for number, path in numbered.items() if marks.intersection(path.names()) == {TRAINER_STATE}}


def read_folder(source: FolderSource) -> Snapshot | None:
    indexes = [name for name in source.names if name.lower().endswith(".safetensors.index.json")]
    candidates = (*_MODEL_FILES, *(indexes if len(indexes) == 1 else ()))
    if (model_file := next((name for name in candidates if name in source.names), None)) is None:
        return None
    if TRAINER_STATE in source.names:
        return _read_trainer_folder(source, model_file)
    siblings = _named_in_a_warning(source, list(filter(_MORE_STATE.fullmatch, source.names)))
    snapshot = source.open_part(source.folder / model_file)
    snapshot.siblings = siblings
    others = [name for name in _others(source, model_file) if not _MORE_STATE.fullmatch(name)]
    snapshot.unread = lambda: other_checkpoints(others)
    return snapshot


def _named_in_a_warning(source: FolderSource, names: list[str]) -> list[Callable[[], Snapshot]]:
    if names:
        warn(
            f"{source.folder} has more training state, which is not read with it. `verify` checks it too. "
            f"To read one of these, name it:\n{name_listing(names)}"
        )
    files = [source.folder / name for name in names]
    return [functools.partial(source.open_part, file) for file in files if file.kind() == "file"]


def _read_trainer_folder(source: FolderSource, model_file: str) -> Snapshot:
    """The model goes under `model`, and each other file under its stem."""
    with contextlib.ExitStack() as resources:
        model = resources.enter_context(source.open_part(source.folder / model_file))
        parts = {"model": model.tree}
        for name in filter(_OF_THE_TRAINER.fullmatch, source.names):
            parts[name.partition(".")[0]] = resources.enter_context(source.open_part(source.folder / name)).tree
        with parsing(str(path := source.folder / TRAINER_STATE)):
            parts["trainer_state"] = trees.from_containers(json.loads(path.read_bytes()))
        is_listed = source.verify and file_sums.LIST in source.names
        return Snapshot(
            Branch("dict", parts),
            model.metadata,
            format=model.format,
            exact_types=model.exact_types,
            checksummed=is_listed,
            check=(lambda: file_sums.check(source.folder)) if is_listed else model.check,
            siblings=_named_in_a_warning(source, _more_state(source, model_file)),
            resources=resources.pop_all(),
        )


def _others(source: FolderSource, model_file: str) -> list[str]:
    """What is neither the model nor known to be the Trainer's or ours."""
    stem, _, ending = model_file.removesuffix(".index.json").partition(".")
    model = rf"{re.escape(stem)}(-\d+-of-\d+)?\.{re.escape(ending)}"
    known = re.compile(rf"{model}|{_OF_THE_TRAINER.pattern}|{_SETTINGS}|statekeep.*|\..*|runs")
    return [name for name in source.names if not known.fullmatch(name)]


def _more_state(source: FolderSource, model_file: str) -> list[str]:
    """In a Trainer's checkpoint: a callback's files, say, or the folders of DeepSpeed and FSDP."""
    others = _others(source, model_file)
    files = dict(other_checkpoints(others))
    return [name for name in others if name in files or (source.folder / name).kind() == "folder"]
