"""Write one `checkpoint-N`: its small files at once, and the weights and the optimizer from a copy."""

import pathlib
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer

from statekeep.api.background import Write, free_spare_buffers, queue_for
from statekeep.api.trainable import trainable
from statekeep.distributed.group import Group
from statekeep.errors import log, printable
from statekeep.formats import writing
from statekeep.formats.huggingface import TRAINER_STATE
from statekeep.integrations.torch_files import is_ordinary_tensor, survives_torch_format
from statekeep.integrations.transformers import private
from statekeep.integrations.transformers.folders import TRAINED_PART, OutputFolder
from statekeep.integrations.transformers.inexact import has_adalora
from statekeep.integrations.transformers.place import Place
from statekeep.native.destination import Destination
from statekeep.native.manifest import FORMAT_NAME
from statekeep.objects.capture import capture
from statekeep.run.checkpointer import Checkpointer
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
        self._has_memory = False

    def note_model(self) -> None:
        """An adapter's file lacks the base's buffers and whatever else is trained in it, and cannot tell its base."""
        trainer = self._trainer
        is_wanted = not trainer.args.save_only_model or has_adalora(trainer)  # Only this file loads back into it.
        if hasattr(trainer.model, "peft_config") and self._folder is not None and is_wanted:
            self._trained_part = {TRAINED_PART: trainable(trainer.model)}

    def reserve_memory(self) -> None:
        """For the first save's copy. Call it after a step, when the optimizer has its state."""
        if self._has_memory or self._folder is None or self._trainer.args.save_strategy == "no":
            return
        self._has_memory = True
        queue = queue_for(LocalPath(str(self._folder.path)))
        with queue.lock:
            queue.reserve(capture(self._large_files(), NameFilter()), on_start=self._note_write)

    def _note_write(self, write: Write) -> None:
        self._write = write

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
                large_files = self._large_files()
                if _WEIGHTS in large_files:
                    small_files |= self._save_all_of_model_but_weights(draft)
                else:
                    private.save_model(trainer, str(draft))
                if not trainer.args.save_only_model:
                    self._save_scaler_and_scheduler(draft, with_optimizer=_OPTIMIZER not in large_files)
                trainer.state.save_to_json(str(draft / TRAINER_STATE))
                copy, self._has_memory = queue.copy(capture(large_files, NameFilter())), True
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

            queue.submit(write, on_start=self._note_write)

    def _large_files(self) -> dict[str, Any]:
        """By name, the contents of those that can be written from a copy. The Trainer writes the others."""
        trainer, files = self._trainer, dict(self._trained_part)
        assert trainer.optimizer is not None
        weights = private.weights_as_published(trainer)
        if weights is not None and all(map(is_ordinary_tensor, weights.values())):
            files[_WEIGHTS] = weights
        has_optimizer = not trainer.args.save_only_model and private.saves_optimizer_as_stock(trainer)
        if has_optimizer and survives_torch_format(state := trainer.optimizer.state_dict()):
            files[_OPTIMIZER] = state
        return files

    def _save_all_of_model_but_weights(self, draft: pathlib.Path) -> dict[str, bytes]:
        """Returns the tokenizer's files, which are still to be written."""
        trainer = self._trainer
        if isinstance(trainer.model, PreTrainedModel):
            trainer.model.save_pretrained(draft, state_dict={})
        torch.save(trainer.args, draft / "training_args.bin")
        if self._tokenizer_files is None:
            tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
            self._tokenizer_files = {} if tokenizer is None else _files_from(tokenizer.save_pretrained)
        return self._tokenizer_files

    def _save_scaler_and_scheduler(self, draft: pathlib.Path, *, with_optimizer: bool) -> None:
        trainer = self._trainer
        assert trainer.lr_scheduler is not None
        private.save_scaler(trainer, str(draft))
        if with_optimizer:
            private.save_optimizer_and_scheduler(trainer, str(draft))
        else:
            torch.save(trainer.lr_scheduler.state_dict(), draft / "scheduler.pt")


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
