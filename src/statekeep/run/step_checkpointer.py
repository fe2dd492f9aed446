"""The checkpointer for a folder of numbered steps, on every rank together."""

import contextlib
import functools
import glob
import time
import warnings
from collections.abc import Callable

from statekeep.adapters import table as adapters
from statekeep.adapters.registered import PerRank
from statekeep.api import options
from statekeep.api.background import Write, free_spare_buffers, queue_for
from statekeep.api.reading import read_with, restore_together
from statekeep.api.save import FolderSaved, save_folder
from statekeep.distributed.group import Group
from statekeep.distributed.save import JointSave
from statekeep.errors import CheckpointWarning, CorruptCheckpointError, MismatchError, UnsupportedValueError, printable
from statekeep.native import tree_json
from statekeep.native.destination import Destination
from statekeep.native.folder_writer import LinkSource
from statekeep.native.hashing import content_hashes
from statekeep.native.manifest import StepRecord
from statekeep.native.steps import RUN_KEY, StoredStep, without_run
from statekeep.objects import apply
from statekeep.objects.build import Builder
from statekeep.objects.capture import capture
from statekeep.objects.match import Match, match
from statekeep.run.checkpointer import Checkpointer
from statekeep.run.fingerprints import fingerprints_of
from statekeep.run.history import Candidates, History, NextSave, log
from statekeep.run.nan_alarm import NanAlarm
from statekeep.run.record import Progress, RankRecord, Resumed
from statekeep.run.settings import Settings
from statekeep.run.step import public_step
from statekeep.runtime import threads
from statekeep.snapshot import selection
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.nan import names_with_nan
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import Branch, Snapshot, key_name
from statekeep.storage.base import Path


class StepCheckpointer(Checkpointer):
    """Saves `state` as a step, resumes it from one, and has `history` prune the rest."""

    def __init__(self, history: History, state: object, group: Group, settings: Settings) -> None:
        super().__init__(background=settings.background, compression=settings.compression)
        self._writers = options.writer_ranks(settings.writers, group)
        if settings.background:
            group.check_background_saves()
        self.group = group
        self._history, self._state, self._name_filter = history, state, settings.name_filter
        self._link_unchanged, self._on_save = settings.link_unchanged, settings.on_save
        self._nan_alarm = NanAlarm(settings.on_nan, is_leader=group.rank == 0)
        self._unannounced: StoredStep | None = None
        self._known_arrays: set[str] = set()
        """The names of the arrays that this rank has had so far."""

    def open(self, resume: str | int | bool, resources: contextlib.ExitStack) -> Resumed | None:
        """Lock the folder, and resume if there is a step. Closing `resources` waits for the last write and unlocks."""
        history, group = self._history, self.group
        queue_for(history.folder).wait()  # A run that Ctrl-C ended in this process may still be writing.
        resources.callback(self._close)
        group.on_leader("lock the run's folder", history.lock)
        candidates = group.on_leader("choose a step", lambda: history.candidates(resume), Candidates)
        if not candidates.names or (self._nan_alarm.is_on and not candidates.knows_nan_at_start):
            self._check_first_state(will_be_restored=bool(candidates.names))
        return self._resume(candidates)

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
            own = names_with_nan({name: array.local_part() for array, name in arrays().items()})
            return sorted({name for names in exchange.gather(own, list[str]) or () for name in names})

    def _capture(self) -> Snapshot:
        snapshot = capture(self._state, self._name_filter, None if self.group.is_local else self.group.rank)
        tree = snapshot.tree
        if type(tree) is not Branch or tree.kind == "ranks" or RUN_KEY in tree.items:
            raise UnsupportedValueError(f'A run\'s state must be a dict or a model, without the key "{RUN_KEY}".')
        return options.refuse_shards(snapshot) if self.group.is_local else snapshot

    # Saving.

    def save(self, progress: Progress, rank_record: Callable[[], RankRecord], metrics: dict[str, float]) -> None:
        """`rank_record` is called along with capturing the state, so that every rank hears if it fails."""
        started = time.perf_counter()
        self.wait()
        history, group = self._history, self.group
        target = group.on_leader(
            "name the step", lambda: history.next_save(progress.step, progress.epoch, metrics), NextSave
        )
        place, link_from = history.folder / target.name, None
        if self._link_unchanged and target.newest:
            link_from = LinkSource(history.folder / target.newest[0], is_same_step=target.newest[1] == progress.step)

        def capture_step() -> Snapshot:
            snapshot = self._capture()
            record = {RUN_KEY: {**progress.to_state(), "ranks": PerRank(rank_record().to_state())}}
            snapshot.tree.items.update(capture(record, NameFilter(), group.rank).tree.items)
            return snapshot

        def note_write(write: Write) -> None:
            self._write = write

        job = JointSave(
            group,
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
            self._history.note_saved(step)
        self._nan_alarm.note_saved(step.number, saved.outcome.new_nan, self._history.newest_without_nan())

    def has_failed(self) -> bool:
        return super().has_failed() or self._nan_alarm.must_raise

    def announce(self) -> None:
        """Tell the program of a step that has become durable. Call this from the training thread; it never waits."""
        if self._write is not None and not self._write.has_ended:
            return
        step, self._unannounced = self._unannounced, None
        if step is not None and self._on_save is not None:
            generators = adapters.generator_states()
            try:
                self._on_save(public_step(step))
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

    def add_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self.wait()
        self.group.on_leader("record the metrics", lambda: self._history.add_metrics(step, metrics))

    # Resuming.

    def _resume(self, candidates: Candidates) -> Resumed | None:
        """Try each candidate in turn, falling back past the damaged ones."""
        history, group = self._history, self.group
        failures: dict[str, str] = {}
        overwritten: set[str] = set()
        for name in candidates.names:
            try:
                resumed = self._restore(name, self._name_filter, overwritten)
            except CorruptCheckpointError as error:
                failures[name] = str(error)
                if group.rank == 0:
                    log.warning("statekeep: falling back from %s: %s", printable(name), str(error).splitlines()[0])
                continue
            with_nan = None
            if self._nan_alarm.is_on and name in candidates.unsearched:
                with_nan = self._names_with_nan(lambda: trees.arrays(self._capture().tree))
            note_resumed = functools.partial(history.note_resumed, name, failures, with_nan)
            record = group.on_leader("resume", note_resumed, StepRecord)
            if record.has_nan:
                self._nan_alarm.warn_of_resuming(record.step, history.newest_without_nan())
            return resumed
        if failures:
            group.on_leader("resume", lambda: history.raise_none_loads(failures))
        return None

    def _restore(self, name: str, name_filter: NameFilter, overwritten: set[str]) -> Resumed:
        """`overwritten` gathers the entries that each try has written to. A later try must overwrite them all."""
        group = self.group

        def checked_match(stored: Snapshot) -> Match:
            snapshot = selection.for_rank(without_run(stored), group.rank)
            matched = match(self._state, selection.select(snapshot, name_filter=name_filter), name_filter)
            apply.check(matched, strict=True)
            self._known_arrays.update(trees.arrays(without_run(stored).tree).values())
            if spoiled := sorted(overwritten.intersection(snapshot.excluded)):
                raise MismatchError(
                    f"{stored.source} leaves out {printable(spoiled[0])}, which a damaged step has overwritten. "
                    "Pass that step as resume."
                )
            overwritten.update(matched.findings.restored)
            return matched

        def read(stored: Snapshot) -> Resumed:
            with group.together("read the run's counters"):
                items = dict(stored.tree.items[RUN_KEY].items)
                by_rank = items.pop("ranks").items
                progress = Progress.from_state(Builder(name).build(Branch("dict", items)))
                rank_record = RankRecord.from_state(Builder(name).build(by_rank.get(group.rank, by_rank[0])))
            _, report = restore_together(group, lambda: checked_match(stored))
            return Resumed(name, progress, rank_record, len(by_rank), report.cast)

        return read_with(self._history.folder / name, group, read)

    def entry_fingerprints(self) -> dict[str, int]:
        return fingerprints_of(selection.for_rank(self._capture(), self.group.rank).tree)

    def fingerprints(self) -> dict[str, int]:
        """For each top-level key of the state, a number that changes whenever anything under it does."""
        tree = self._capture().tree
        arrays = list(trees.arrays(tree))
        hashes = dict(zip(arrays, content_hashes(array.local_part() for array in arrays), strict=True))
        encoded = {key_name(key): tree_json.encode(node, lambda a: hash(hashes[a])) for key, node in tree.items.items()}
        return {key: hash(ascii(node)) for key, node in encoded.items()}

    def restore_changed(self, resumed: Resumed, fingerprints: dict[str, int]) -> None:
        """Restore again each top-level key that has changed, on any rank, since it had these fingerprints."""
        now = self.fingerprints()
        # The last flag keeps the message from being empty when the state is.
        flags = self.group.maximum(*(now.get(key) != number for key, number in fingerprints.items()), False)
        if changed := [glob.escape(key) for key, flag in zip(fingerprints, flags, strict=False) if flag]:
            self._restore(resumed.name, self._name_filter.narrowed_to(changed), set())
