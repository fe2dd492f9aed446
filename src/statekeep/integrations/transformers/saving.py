"""Write one `checkpoint-N`: its small files at once, and the weights and the optimizer from a copy."""

import pathlib
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer

from statekeep.api.background import free_spare_buffers, queue_for
from statekeep.api.trainable import trainable
from statekeep.distributed.group import Group
from statekeep.errors import printable
from statekeep.formats import writing
from statekeep.integrations.torch_files import is_ordinary_tensor, survives_torch_format
from statekeep.integrations.transformers import private
from statekeep.integrations.transformers.folders import TRAINED_PART, TRAINER_STATE, OutputFolder
from statekeep.integrations.transformers.place import Place
from statekeep.native.destination import Destination
from statekeep.native.manifest import FORMAT_NAME
from statekeep.objects.capture import capture
from statekeep.run.checkpointer import Checkpointer
from statekeep.run.history import log
from statekeep.runtime.collector import gc_paused
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.local.path import LocalPath

_WEIGHTS, _OPTIMIZER = "model.safetensors", "optimizer.pt"
_FORMATS = {_WEIGHTS: FORMAT_NAME, TRAINED_PART: FORMAT_NAME, _OPTIMIZER: "torch"}


class TrainerCheckpointer(Checkpointer):
    """Every rank must make the same calls. Only rank 0 has the folder, and the others send it their files."""

    def __init__(self, trainer: Trainer, group: Group, folder: OutputFolder | None) -> None:
        super().__init__(background=True, compression=False)
        self._trainer, self._group, self._folder = trainer, group, folder
        self._tokenizer_files: dict[str, bytes] | None = None
        """Training does not change them, and making them takes as long as copying a small model."""
        self._trained_part: dict[str, Any] = {}

    def note_model(self) -> None:
        """An adapter's file lacks the base's buffers and whatever else is trained in it, and cannot tell its base."""
        trainer = self._trainer
        if hasattr(trainer.model, "peft_config") and self._folder is not None and not trainer.args.save_only_model:
            self._trained_part = {TRAINED_PART: trainable(trainer.model)}

    def wait_together(self) -> None:
        with self._group.together("write the checkpoint"):
            self.wait()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            free_spare_buffers()

    def save(self, name: str, place: Callable[[], Place]) -> None:
        started, trainer = time.perf_counter(), self._trainer
        with self._group.together("save a checkpoint") as exchange:
            self.wait()
            own = {} if trainer.args.save_only_model else self._files_of_this_rank(place())
            if (sent := exchange.gather(own, dict[str, bytes])) is not None:
                self._begin_write(name, {name: data for files in sent for name, data in files.items()}, started)

    def _files_of_this_rank(self, place: Place) -> dict[str, bytes]:
        generators = _files_from(lambda folder: private.save_generators(self._trainer, folder))
        return {**generators, Place.file_name(self._group.rank): place.to_bytes()}

    def _begin_write(self, name: str, small_files: dict[str, bytes], started: float) -> None:
        trainer, folder = self._trainer, self._folder
        assert folder is not None
        draft = folder.begin(name)
        queue, limit = queue_for(LocalPath(str(draft))), trainer.args.save_total_limit
        with queue.lock, gc_paused():
            try:
                large_files = self._save_model(draft, small_files) | self._save_optimizer(draft) | self._trained_part
                trainer.state.save_to_json(str(draft / TRAINER_STATE))
                copy = queue.copy(capture(large_files, NameFilter()))
            except BaseException:
                folder.discard(draft)
                raise
            best, stall = trainer.state.best_model_checkpoint, time.perf_counter() - started

            def write() -> None:
                try:
                    _write_files(draft, small_files, copy)
                    checkpoint = folder.commit(draft)
                finally:
                    folder.discard(draft)
                seconds = time.perf_counter() - started
                log.info("statekeep: saved %s: stall %.3f s, time %.3f s", printable(checkpoint), stall, seconds)
                folder.prune(limit, checkpoint, best)

            queue.submit(write, on_start=lambda write: setattr(self, "_write", write))

    def _save_model(self, draft: pathlib.Path, small_files: dict[str, bytes]) -> dict[str, Any]:
        """Returns what is still to be written, by file. This adds the tokenizer's to `small_files`."""
        trainer = self._trainer
        if (weights := private.weights_as_published(trainer)) is None or not all(
            map(is_ordinary_tensor, weights.values())
        ):
            private.save_model(trainer, str(draft))
            return {}
        if isinstance(trainer.model, PreTrainedModel):
            trainer.model.save_pretrained(draft, state_dict={})
        torch.save(trainer.args, draft / "training_args.bin")
        if self._tokenizer_files is None:
            tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
            self._tokenizer_files = {} if tokenizer is None else _files_from(tokenizer.save_pretrained)
        small_files |= self._tokenizer_files
        return {_WEIGHTS: weights}

    def _save_optimizer(self, draft: pathlib.Path) -> dict[str, Any]:
        trainer = self._trainer
        assert trainer.optimizer is not None
        assert trainer.lr_scheduler is not None
        if trainer.args.save_only_model:
            return {}
        private.save_scaler(trainer, str(draft))
        state = trainer.optimizer.state_dict()
        if not private.saves_optimizer_as_stock(trainer) or not survives_torch_format(state):
            private.save_optimizer_and_scheduler(trainer, str(draft))
            return {}
        torch.save(trainer.lr_scheduler.state_dict(), draft / "scheduler.pt")
        return {_OPTIMIZER: state}


def _files_from(write: Callable[[str], object]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
        files = [path for path in pathlib.Path(folder).rglob("*") if path.is_file()]
        return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def _write_files(draft: pathlib.Path, small_files: dict[str, bytes], large_files: Snapshot) -> None:
    for name, data in small_files.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_bytes(data)
    for name, tree in large_files.tree.items.items():
        dest = Destination(LocalPath(str(draft / name)))
        writing.write(writing.choose_format(dest, _FORMATS[name]), Snapshot(tree), dest)
