"""The checkpointer for a folder of numbered steps, on every rank together."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable

from statekeep.adapters import table as adapters
from statekeep.adapters.registered import PerRank
from statekeep.api import options
from statekeep.api.background import Write, finished, free_spare_buffers, queue_for
from statekeep.api.save import FolderSaved, save_folder
from statekeep.distributed import save as joint
from statekeep.distributed import shared_folder
from statekeep.distributed.group import Group
from statekeep.distributed.save import JointSave
from statekeep.errors import log, printable
from statekeep.native import encryption
from statekeep.native.destination import Destination
from statekeep.native.folder_writer import LinkSource
from statekeep.native.steps import LATER_KEY, RUN_KEY, StoredStep
from statekeep.objects.capture import Walked, capture, to_snapshot
from statekeep.objects.roles import describer
from statekeep.run.checkpointer import Checkpointer
from statekeep.run.counts import Count, CountCheck
from statekeep.run.earlier_weights import Changes, EarlierWeights, agree_on_changes, showing
from statekeep.run.history import LOCK, History, Labels, NextSave
from statekeep.run.nan_alarm import NanAlarm
from statekeep.run.record import Notes, Progress, RankRecord, Resumed
from statekeep.run.restorer import Restorer, is_made_by, warn_of_lost_objects
from statekeep.run.resumer import Resumer
from statekeep.run.settings import Settings
from statekeep.run.state.fingerprints import fingerprints_of
from statekeep.run.state.weights_copy import WeightsCopy
from statekeep.run.step import public_step
from statekeep.run.tier.drain import queue_for_drains_to
from statekeep.run.tier.tier import LocalTier
from statekeep.runtime import threads
from statekeep.runtime.cpu_time import CpuMeter
from statekeep.runtime.progress import awaited
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import Branch, Snapshot
from statekeep.storage.base import Path, no_guard
from statekeep.storage.local.path import LocalPath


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
        self._tier: LocalTier | None = None
        self.background_cpu = CpuMeter()
        """Of its writes and drains."""
        self.seconds_waited = 0.0
        self.steps_are_given = False
        """Whether the program has numbered a step itself."""
        self.refused_saves = 0
        self._count_check = CountCheck()
        self._is_announcing = False
        self._known_arrays: set[str] = set()
        """The names of the arrays that this rank has had so far."""
        self._lost_objects: set[str] = set()

    def open(self, resume: str | int | bool, resources: contextlib.ExitStack) -> Resumed | None:
        """Lock the folder, and resume if there is a step. Closing `resources` waits for the last write and unlocks."""
        history, group, settings = self._history, self.group, self._settings
        queue_for(history.folder).wait()  # A run that Ctrl-C ended in this process may still be writing.
        if settings.local is not None:
            queue_for(LocalPath(settings.local)).wait()
        queue_for_drains_to(history.folder).wait()
        resources.callback(self._close)
        group.on_leader("lock the run's folder", history.lock)
        shared_folder.check_on_entering(group, history.folder, LOCK)
        self._check_keys_are_equal()
        if settings.local is not None:
            self._tier = LocalTier(history, group, settings, self.background_cpu)
        resumer = Resumer(history, group, self.restorer, self._nan_alarm, self._capture)
        resumed = resumer.resume(resume, settings.start_from, self._tier)
        self._known_arrays.update(resumer.first_arrays or (), self.restorer.array_names)
        if group.size > 1 and resumed is None:
            joint.check(group, self._capture)
        return resumed

    def _check_keys_are_equal(self) -> None:
        own = encryption.fingerprint(self._settings.key)
        first = self.group.on_leader("compare the keys", lambda: own, str)
        with self.group.together("compare the keys"):
            if own != first:
                raise ValueError("Its encryption_key is not rank 0's. Make one key, and give it to every rank.")

    def _close(self) -> None:
        try:
            self.wait_until_durable()
        finally:
            has_written = self._write is None or self._write.has_ended  # Its end may start a drain.
            if has_written and not (self._tier is not None and self._tier.drain.is_busy):
                self._history.unlock()  # At once, since Ctrl-C could keep a thread for it from starting.
            else:
                threads.uninterrupted(self._unlock_after_the_write)
            free_spare_buffers()

    def _unlock_after_the_write(self) -> None:
        """If Ctrl-C has cut the wait short, the folder must stay locked while it is being written."""

        def after_the_drain(_: object = None) -> None:
            if self._tier is not None and self._tier.drain.is_busy:
                self._tier.drain.then(self._history.unlock)
            else:
                self._history.unlock()

        (self._write or finished()).add_done_callback(after_the_drain)

    @property
    def _first_folder(self) -> Path:
        """Where a step is written."""
        return self._history.folder if self._tier is None else self._tier.folder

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
        history, group, tier = self._history, self.group, self._tier
        step, epoch = (earlier.step, earlier.epoch) if earlier else (progress.step, progress.epoch)
        target = self._name_the_step(progress, lambda: (tier or history).next_save(step, epoch, labels))
        place, link_from = self._first_folder / target.name, None
        if self._settings.link_unchanged and target.newest:
            link_from = LinkSource(self._first_folder / target.newest[0], is_same_step=target.newest[1] == step)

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
            Destination(place, compression=self._compression, key=self._settings.key),
            self._writers,
            target.record,
            link_from,
            finds_nan=self._nan_alarm.is_on,
            known_arrays=self._known_arrays,
            guard=no_guard if tier else history.check_lock,
            is_shared=tier is None,
        )
        on_durable = functools.partial(self._note_saved, job, group.new_channel(), started)
        save_folder(
            job,
            capture_step,
            background=self._background,
            on_start=note_write,
            on_durable=on_durable,
            meter=self.background_cpu,
        )
        if not self._background:
            self.wait()

    def _name_the_step(self, progress: Progress, choose: Callable[[], NextSave]) -> NextSave:
        with self.group.together("name the step") as exchange:
            own = Count(progress.step, progress.epoch, self.steps_are_given, self.refused_saves)
            counts = exchange.gather(own, Count)
            if counts is not None:
                self._count_check.check(counts)
            return exchange.scatter(None if counts is None else [choose()] * self.group.size, NextSave)

    def _warn_of_lost_objects(self, notes: Notes) -> None:
        remade = notes.journal.remade() if notes.journal else []
        new = {name: cls for name, cls in notes.grown.objects.items() if name not in self._lost_objects}
        if lost := {name: cls for name, cls in new.items() if not is_made_by(name, remade)}:
            self._lost_objects.update(lost)
            warn_of_lost_objects(lost)

    def _note_saved(self, job: JointSave, channel: int, started: float, saved: FolderSaved) -> None:
        """Called in the thread that wrote."""
        assert saved.outcome.step is not None
        step = StoredStep(job.folder, saved.outcome.step, saved.outcome.save)
        self._known_arrays.update(saved.names)
        if self.group.rank == 0:
            log.info(
                "statekeep: saved step %d to %s: %.1f MB, stall %.3f s, time %.3f s",
                *(step.number, printable(step.place), saved.nbytes / 1e6),
                *(saved.stall_ended - started, time.perf_counter() - started),
            )
        if self._tier is not None:
            self._tier.note_committed(step, job.group, channel)
        elif self.group.rank == 0:
            self._history.unannounced.append(step)
            with awaited():  # The other ranks may be at the next save point before it has pruned.
                self._history.note_saved(step)
        self._nan_alarm.note_saved(step.number, saved.outcome.new_nan, self._history.newest_without_nan())

    # Waiting.

    def has_failed(self) -> bool:
        has_drain_failed = self._tier is not None and self._tier.drain.error is not None
        return super().has_failed() or has_drain_failed or self._nan_alarm.must_raise

    def would_wait(self) -> bool:
        """Whether a save now would first have to wait for a write."""
        return queue_for(self._first_folder).is_busy

    def announce(self) -> None:
        """Tell the program of steps that have become durable. Call this from the training thread; it never waits."""
        is_writing = self._write is not None and not self._write.has_ended
        unannounced = self._history.unannounced
        while unannounced and (self._tier is not None or not is_writing) and not self._is_announcing:
            self._is_announcing = True  # The callback may call the run.
            try:
                self._call_on_save(unannounced[0])
            finally:
                self._is_announcing = False
                unannounced.popleft()
        if not is_writing:
            self._nan_alarm.warn_if_noted()

    def _call_on_save(self, step: StoredStep) -> None:
        if self._settings.on_save is not None:
            generators = adapters.generator_states()
            try:
                self._settings.on_save(public_step(step))
            finally:  # When a write ends is chance, so what the callback draws must not reach training.
                adapters.set_generator_states(generators)

    def wait(self) -> None:
        """For the last write, which with a local tier is not yet in the run's folder."""
        started = time.monotonic()
        self.wait_without_raising()
        self.seconds_waited += time.monotonic() - started
        try:
            self.announce()
        finally:
            super().wait()
        self._nan_alarm.raise_if_noted()

    def wait_for_all_without_raising(self) -> None:
        self.wait_without_raising()
        if self._tier is not None:
            self._tier.drain.wait_without_raising()

    def wait_until_durable(self) -> None:
        """Until the last step is in the run's folder."""
        self.wait_for_all_without_raising()
        self.wait()
        if self._tier is not None:
            self._tier.drain.wait()
            self._history.prune_what_was_held()

    def relabel(self, step: int, labels: Labels) -> None:
        self.wait()
        if self._tier is not None:
            self._tier.relabel(step, labels)
        else:
            self.group.on_leader("record the metrics", lambda: self._history.relabel(step, labels))

    def mark_as_going_on(self, step: int) -> None:
        """This needs no other rank, since one may be leaving alone."""
        self.wait()
        if self.group.rank == 0:
            (self._tier or self._history).mark_as_going_on(step)
