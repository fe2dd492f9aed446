"""The checkpointer for a folder of numbered steps, on every rank together."""

import contextlib
import copy
import errno
import functools
import time
import warnings
from collections.abc import Callable

from statekeep.adapters import table as adapters
from statekeep.adapters.registered import PerRank
from statekeep.api import options
from statekeep.api.background import Write, free_spare_buffers, queue_for
from statekeep.api.save import FolderSaved, save_folder
from statekeep.distributed import save as joint
from statekeep.distributed import shared_folder
from statekeep.distributed.group import Group
from statekeep.distributed.save import JointSave
from statekeep.errors import (
    CheckpointError,
    CheckpointWarning,
    CorruptCheckpointError,
    UnsupportedValueError,
    printable,
)
from statekeep.native import steps
from statekeep.native.destination import Destination
from statekeep.native.folder_writer import LinkSource
from statekeep.native.manifest import StepRecord
from statekeep.native.steps import LATER_KEY, RUN_KEY, StoredStep
from statekeep.objects.capture import Walked, capture, to_snapshot
from statekeep.objects.roles import describer
from statekeep.run.checkpointer import Checkpointer
from statekeep.run.earlier_weights import Changes, EarlierWeights, agree_on_changes, showing
from statekeep.run.history import LOCK, Candidates, History, Labels, NextSave, log
from statekeep.run.nan_alarm import NanAlarm
from statekeep.run.record import Notes, Progress, RankRecord, Resumed
from statekeep.run.restorer import Restorer, is_made_by, warn_of_lost_objects
from statekeep.run.settings import Settings
from statekeep.run.state.fingerprints import fingerprints_of
from statekeep.run.state.weights_copy import WeightsCopy
from statekeep.run.step import public_step
from statekeep.runtime import threads
from statekeep.runtime.progress import awaited
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.nan import names_with_nan
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import Branch, Snapshot
from statekeep.storage.base import Path


class StepCheckpointer(Checkpointer):
    """Saves `state` as a step, resumes it from one, and has `history` prune the rest."""

    def __init__(self, history: History, state: object, group: Group, settings: Settings) -> None:
        super().__init__(background=settings.background, compression=settings.compression)
        self._writers = options.writer_ranks(settings.writers, group)
        if settings.background:
            group.check_background_saves()
        self.group, self.ranking_metric = group, settings.keep.metric
        self._history, self._settings = history, settings
        with group.together("check the state"):
            self.restorer = Restorer(state, group, settings)
        self._nan_alarm = NanAlarm(settings.on_nan, is_leader=group.rank == 0)
        self._unannounced: StoredStep | None = None
        self._known_arrays: set[str] = set()
        """The names of the arrays that this rank has had so far."""
        self._lost_objects: set[str] = set()

    def open(self, resume: str | int | bool, resources: contextlib.ExitStack) -> Resumed | None:
        """Lock the folder, and resume if there is a step. Closing `resources` waits for the last write and unlocks."""
        history, group, source = self._history, self.group, self._settings.start_from
        queue_for(history.folder).wait()  # A run that Ctrl-C ended in this process may still be writing.
        resources.callback(self._close)
        group.on_leader("lock the run's folder", history.lock)
        shared_folder.check_on_entering(group, history.folder, LOCK)
        candidates = group.on_leader("choose a step", lambda: history.candidates(resume), Candidates)
        if not candidates.names or (self._nan_alarm.is_on and not candidates.knows_nan_at_start):
            self._check_first_state(will_be_restored=bool(candidates.names or source))
        resumed = self._fork(source) if source is not None and not candidates.names else self._resume(candidates)
        self._known_arrays.update(self.restorer.array_names)
        if group.size > 1 and resumed is None:
            joint.check(group, self._capture)
        return resumed

    def _close(self) -> None:
        try:
            self.wait()
        finally:
            if (write := self._write) is None or write.has_ended:
                self._history.unlock()
            else:  # Ctrl-C has cut the wait short, and the folder must stay locked while it is being written.
                threads.uninterrupted(lambda: write.add_done_callback(lambda _: self._history.unlock()))
            free_spare_buffers()

    def _check_first_state(self, *, will_be_restored: bool) -> None:
        """Refuse now what the first save, hours from now, would. And note which arrays hold a NaN from the start."""
        arrays = {}
        with self.group.together("check the state"), contextlib.ExitStack() as leniently:
            if will_be_restored:  # It may lack values until then, as a model on the meta device does.
                leniently.enter_context(contextlib.suppress(UnsupportedValueError))
                leniently.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore", CheckpointWarning)
            arrays = trees.arrays(self._capture().tree)
        self._known_arrays = set(arrays.values())
        if self._nan_alarm.is_on:
            self._history.nan_at_start = self._names_with_nan(lambda: arrays)

    def _names_with_nan(self, arrays: Callable[[], dict[Array, str]]) -> list[str]:
        """Rank 0 gets those of every rank."""
        with self.group.together("search the state for NaN") as exchange:
            own = names_with_nan({name: array for array, name in arrays().items()})
            return sorted({name for names in exchange.gather(own, list[str]) or () for name in names})

    def _capture(self, walked: Walked | None = None) -> Snapshot:
        snapshot = to_snapshot(walked or self.restorer.walk(), self._settings.name_filter)
        return options.refuse_shards(snapshot) if self.group.is_local else snapshot

    def fingerprints(self) -> dict[str, int]:
        return fingerprints_of(self.restorer.own_tree())

    # Saving.

    def earlier_weights(self, step: int, epoch: int, weights: WeightsCopy | None) -> EarlierWeights | None:
        """None if no step can show them, or they do not differ from the state's."""
        with self.group.together("capture the state"):
            walked = self.restorer.walk()
            copies = weights.earlier_arrays(walked, self._capture(walked).tree) if weights else {}
        changes = Changes([*copies] if weights else None, any(array.boxes is not None for array in copies.values()))
        names = agree_on_changes(self.group, changes)
        return EarlierWeights(step, epoch, names, copies if weights else None) if names else None

    def is_ranked(self, step: int) -> bool:
        """Whether a saved step has the metric that ranks the steps. Only rank 0 knows."""
        return self.ranking_metric in self._history.metrics_of(step)

    def save(
        self,
        progress: Progress,
        rank_record: Callable[[], RankRecord],
        labels: Labels,
        earlier: EarlierWeights | None = None,
    ) -> None:
        """`rank_record` is called along with capturing the state, so that every rank hears if it fails."""
        started = time.perf_counter()
        self.wait()
        history, group = self._history, self.group
        step, epoch = (earlier.step, earlier.epoch) if earlier else (progress.step, progress.epoch)
        target = group.on_leader("name the step", lambda: history.next_save(step, epoch, labels), NextSave)
        place, link_from = history.folder / target.name, None
        if self._settings.link_unchanged and target.newest:
            link_from = LinkSource(history.folder / target.newest[0], is_same_step=target.newest[1] == step)

        def capture_step() -> Snapshot:
            walked = self.restorer.walk()
            snapshot, own = self._capture(walked), rank_record()
            snapshot.metadata, own.notes.grown = self._settings.metadata, self.restorer.outline.growth(walked)
            self._warn_of_lost_objects(own.notes)
            record = {RUN_KEY: {**progress.to_state(), "ranks": PerRank(own.to_state())}}
            items = snapshot.tree.items | capture(record, NameFilter(), group.rank).tree.items
            snapshot.tree = Branch(snapshot.tree.kind, items, snapshot.tree.attrs)
            describe = describer(walked)
            snapshot.describe = lambda name: describe(name.removeprefix(f"{RUN_KEY}/{LATER_KEY}/"))
            return showing(snapshot, earlier) if earlier else snapshot

        def note_write(write: Write) -> None:
            self._write = write

        job = JointSave(
            copy.copy(group),  # After Ctrl-C the write outlives the run, which closes its own.
            Destination(place, compression=self._compression),
            self._writers,
            target.record,
            link_from,
            finds_nan=self._nan_alarm.is_on,
            known_arrays=self._known_arrays,
            guard=history.check_lock,
        )
        on_durable = functools.partial(self._note_saved, place, started)
        save_folder(job, capture_step, background=self._background, on_start=note_write, on_durable=on_durable)
        if not self._background:
            self.wait()

    def _warn_of_lost_objects(self, notes: Notes) -> None:
        remade = notes.journal.remade() if notes.journal else []
        new = {name: cls for name, cls in notes.grown.objects.items() if name not in self._lost_objects}
        if lost := {name: cls for name, cls in new.items() if not is_made_by(name, remade)}:
            self._lost_objects.update(lost)
            warn_of_lost_objects(lost)

    def _note_saved(self, place: Path, started: float, saved: FolderSaved) -> None:
        """Called in the thread that wrote."""
        assert saved.outcome.step is not None
        step = StoredStep(place, saved.outcome.step, saved.outcome.save)
        self._known_arrays.update(saved.names)
        if self.group.rank == 0:
            log.info(
                "statekeep: saved step %d to %s: %.1f MB, stall %.3f s, time %.3f s",
                *(step.number, printable(place), saved.nbytes / 1e6),
                *(saved.stall_ended - started, time.perf_counter() - started),
            )
            self._unannounced = step
            with awaited():  # The other ranks may be at the next save point before it has pruned.
                self._history.note_saved(step)
        self._nan_alarm.note_saved(step.number, saved.outcome.new_nan, self._history.newest_without_nan())

    def has_failed(self) -> bool:
        return super().has_failed() or self._nan_alarm.must_raise

    def announce(self) -> None:
        """Tell the program of a step that has become durable. Call this from the training thread; it never waits."""
        if self._write is not None and not self._write.has_ended:
            return
        step, self._unannounced = self._unannounced, None
        if step is not None and self._settings.on_save is not None:
            generators = adapters.generator_states()
            try:
                self._settings.on_save(public_step(step))
            finally:  # When a write ends is chance, so what the callback draws must not reach training.
                adapters.set_generator_states(generators)
        self._nan_alarm.warn_if_noted()

    def wait(self) -> None:
        self.wait_without_raising()
        try:
            self.announce()
        finally:
            super().wait()
        self._nan_alarm.raise_if_noted()

    def relabel(self, step: int, labels: Labels) -> None:
        self.wait()
        self.group.on_leader("record the metrics", lambda: self._history.relabel(step, labels))

    def mark_as_going_on(self, step: int) -> None:
        """This needs no other rank, since one may be leaving alone."""
        self.wait()
        if self.group.rank == 0:
            self._history.mark_as_going_on(step)

    # Resuming.

    def _resume(self, candidates: Candidates) -> Resumed | None:
        """Try each candidate in turn, falling back past the damaged ones."""
        history, group = self._history, self.group
        failures: dict[str, str] = {}
        for name, record in zip(candidates.names, candidates.records, strict=True):
            try:
                resumed = self.restorer.restore(StoredStep(history.folder / name, record, ""))
            except CorruptCheckpointError as error:
                failures[name] = str(error)
                if group.rank == 0:
                    log.warning("statekeep: falling back from %s: %s", printable(name), str(error).splitlines()[0])
                continue
            with_nan = None
            if self._nan_alarm.is_on and record.has_nan is None:
                with_nan = self._names_with_nan(lambda: trees.arrays(self.restorer.own_tree()))
            note_resumed = functools.partial(history.note_resumed, name, failures, with_nan)
            record.has_nan = group.on_leader("resume", note_resumed, StepRecord).has_nan
            if record.has_nan:
                self._nan_alarm.warn_of_resuming(record.step, history.newest_without_nan())
            return resumed
        if failures:
            group.on_leader("resume", lambda: history.raise_none_loads(failures))
        return None

    def _fork(self, source: Path) -> Resumed:
        child, record = self.group.on_leader("find start_from", lambda: _step_to_fork(source), tuple[str, StepRecord])
        record.goes_on, record.finished = record.goes_on or record.finished, False
        resumed = self.restorer.restore(StoredStep(source / child if child else source, record, ""))
        if record.nan_at_start is not None:
            self._history.nan_at_start = record.nan_at_start
        if self.group.rank == 0:
            log.warning("statekeep: started from step %d in %s", record.step, printable(resumed.step.place))
        return resumed


def _step_to_fork(source: Path) -> tuple[str, StepRecord]:
    """The name of the step's folder in `source`, which is empty if `source` is the step, and its record."""
    if source.kind() is None:
        raise FileNotFoundError(errno.ENOENT, "start_from names nothing", str(source))
    if source.kind() == "folder":
        if (step := steps.step_at(source)) is not None:
            if source.expected_step not in (None, step.number):
                raise FileNotFoundError(errno.ENOENT, f"Step {source.expected_step} has been pruned", str(source))
            return "", step.record
        if (step := steps.latest(source)) is not None:
            return step.place.name, step.record
    raise CheckpointError(
        f"start_from must be a step of a run, or a run's folder, and {source} is neither. To start from the weights "
        "in another checkpoint, call statekeep.restore before entering the run."
    )
