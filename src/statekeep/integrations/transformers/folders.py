"""A Trainer's output folder: each `checkpoint-N` in it appears whole, and goes whole.

A checkpoint is put together under a name that the Trainer neither resumes from nor uploads, and is then renamed.
"""

import json
import os
import pathlib
import re
import shutil

from statekeep.api.inspect import verify
from statekeep.errors import CheckpointError, CorruptCheckpointError, FormatError, damaged, log, parsing, printable
from statekeep.formats.huggingface import STOCK_UNFINISHED, TRAINER_STATE, TRAINER_STEP
from statekeep.native import file_sums
from statekeep.native.steps import SET_ASIDE
from statekeep.storage.local import system
from statekeep.storage.local.path import LocalPath

TRAINED_PART = "statekeep_trainable.safetensors"

_LOCK = "_statekeep.lock"
_UNFINISHED, _REPLACED, _REMOVED, _DAMAGED = "_unfinished-", "_replaced-", "_removed-", "_damaged-"
_SET_ASIDE_TEXT = "A later launch began before this step, so resume_from_checkpoint=True passes over this folder.\n"
_STATE_FILE = re.compile(
    r"(model|adapter_model|pytorch_model|statekeep_place|statekeep_trainable)([-_]\d[-\w]*)?\.(safetensors|bin)(\.index\.json)?"
    r"|(optimizer|scheduler|scaler|rng_state(_\d+)?)\.pth?"
)


class OutputFolder:
    """Making one locks the folder, and clears away what a killed job left."""

    def __init__(self, path: str) -> None:
        self.path = pathlib.Path(path).absolute()
        if (lock := LocalPath(str(self.path / _LOCK)).lock()) is None:
            raise CheckpointError(f"{path} is in use by another live job. Stop it, or use another output_dir.")
        self._lock = lock
        self._overtaken: list[pathlib.Path] = []
        self._committed: tuple[pathlib.Path, dict[str, int]] | None = None
        """The last checkpoint, and when each of its files was written."""
        for old in self._checkpoints(_REPLACED):
            if not (checkpoint := self.path / old.name.removeprefix(_REPLACED)).exists():
                old.rename(checkpoint)  # The job was killed before its successor got the name.
        for prefix in (_UNFINISHED, _REPLACED, _REMOVED):
            for leftover in self._checkpoints(prefix):
                system.remove(leftover)

    def close(self) -> None:
        self._lock.release()

    def _checkpoints(self, prefix: str = "") -> list[pathlib.Path]:
        """Lowest step first."""
        found = [path for path in self.path.glob(f"{prefix}checkpoint-*") if path.is_dir()]
        steps = {path: int(match[1]) for path in found if (match := TRAINER_STEP.fullmatch(path.name[len(prefix) :]))}
        return sorted(steps, key=steps.__getitem__)

    # Saving.

    def note_first_step(self, step: int) -> None:
        """Checkpoints after it are of a run that has been given up, once this one saves."""
        self._overtaken = [path for path in self._current() if int(path.name.rpartition("-")[2]) > step]
        if self._overtaken:
            log.warning(
                "statekeep: training starts at step %d, and %s has checkpoints up to %s. From the first save on, no "
                "resume takes them unless it names one, and this run replaces them or removes them under "
                "save_total_limit. To keep them, use another output_dir",
                *(step, printable(self.path), self._overtaken[-1].name),
            )

    def _current(self) -> list[pathlib.Path]:
        return [path for path in self._checkpoints() if not (path / SET_ASIDE).exists()]

    def begin(self, name: str) -> pathlib.Path:
        """The empty folder to put a checkpoint together in."""
        self._lock.check()
        self.discard(draft := self.path / (_UNFINISHED + name))
        draft.mkdir()
        return draft

    def discard(self, draft: pathlib.Path) -> None:
        shutil.rmtree(draft, ignore_errors=True)

    def commit(self, draft: pathlib.Path) -> pathlib.Path:
        checkpoint = self.path / draft.name.removeprefix(_UNFINISHED)
        file_sums.write(LocalPath(str(draft)))
        if checkpoint.is_dir():
            _copy_added_files(checkpoint, draft)
        _sync_tree(draft)
        self._lock.check()
        while self._overtaken:
            if (old := self._overtaken.pop()).is_dir() and not old.is_symlink():
                LocalPath(str(old / SET_ASIDE)).write_bytes(_SET_ASIDE_TEXT.encode())
        replaced = checkpoint.rename(self.path / (_REPLACED + checkpoint.name)) if checkpoint.is_dir() else None
        draft.rename(checkpoint)
        system.sync_folder(str(self.path))
        if replaced is not None:
            system.remove(replaced)
        self._committed = checkpoint, _times_written(checkpoint)
        return checkpoint

    def accept_changes(self) -> None:
        """A callback or a subclass may have rewritten the last checkpoint's files, which is no damage."""
        assert self._committed is not None
        checkpoint, times = self._committed
        if (checkpoint / file_sums.LIST).exists() and not times.items() <= _times_written(checkpoint).items():
            _sync_tree(checkpoint)
            file_sums.write(LocalPath(str(checkpoint)))

    def prune(self, limit: int | None, newest: pathlib.Path, best: str | None) -> None:
        """As the Trainer does: those that were written first go, except the best. Links are the user's."""
        if limit is None or limit <= 0:
            return
        own = sorted((path for path in self._checkpoints() if not path.is_symlink()), key=_written_at)
        kept = {newest.name, os.path.basename(best or "")}
        for checkpoint in [path for path in own if path.name not in kept][: max(0, len(own) - limit)]:
            self._lock.check()
            system.remove(checkpoint.rename(self.path / (_REMOVED + checkpoint.name)))
            log.info("statekeep: removed %s", printable(checkpoint))

    # Resuming.

    def newest_whole(self) -> str | None:
        """Damaged ones after it are set aside, so that they count for no limit. None if there is no checkpoint."""
        failures: dict[pathlib.Path, str] = {}
        for checkpoint in reversed(self._current()):
            try:
                check_whole(checkpoint)
            except CorruptCheckpointError as error:
                failures[checkpoint] = str(error).splitlines()[0]
                log.warning("statekeep: falling back from %s: %s", checkpoint.name, failures[checkpoint])
                continue
            for broken in failures:
                broken.rename(self.path / f"{_DAMAGED}{broken.name}-{os.urandom(2).hex()}")
            return str(checkpoint)
        if failures:
            raise CorruptCheckpointError(
                "\n".join([f"No checkpoint in {self.path} is whole. To start afresh, move them.", *failures.values()])
            )
        return None


def check_whole(checkpoint: pathlib.Path) -> None:
    if file_sums.has_list(folder := LocalPath(str(checkpoint))):
        file_sums.check(folder)
        return
    # The stock Trainer writes no checksums, and this file last.
    if not (checkpoint / TRAINER_STATE).is_file() or (checkpoint / STOCK_UNFINISHED).exists():
        raise damaged(str(checkpoint), "its save was never finished")
    with parsing(str(checkpoint / TRAINER_STATE)):
        json.loads((checkpoint / TRAINER_STATE).read_bytes())
    for file in checkpoint.iterdir():
        if _STATE_FILE.fullmatch(file.name):
            try:
                verify(file)
            except FormatError as error:  # Its name says what it was.
                raise damaged(str(file), "it is empty, or has been overwritten") from error


def _written_at(checkpoint: pathlib.Path) -> float:
    """The folder's own time changes when a file is added to it."""
    state = checkpoint / TRAINER_STATE
    return (state if state.exists() else checkpoint).stat().st_mtime


def _times_written(checkpoint: pathlib.Path) -> dict[str, int]:
    return {str(path): path.stat().st_mtime_ns for path in checkpoint.rglob("*") if path.is_file()}


def _copy_added_files(old: pathlib.Path, new: pathlib.Path) -> None:
    """What a callback or a subclass has put in a checkpoint's folder stays when that step is saved again."""
    for name in file_sums.files_in(LocalPath(str(old))):
        if not _STATE_FILE.fullmatch(name) and name not in (STOCK_UNFINISHED, SET_ASIDE) and not (new / name).exists():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(old / name, new / name)


def _sync_tree(top: pathlib.Path) -> None:
    for folder, _, names in os.walk(top):
        for name in names:
            with open(os.path.join(folder, name), "rb+") as file:
                system.sync_file(file.fileno())
        system.sync_folder(folder)
