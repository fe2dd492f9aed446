"""The checkpointer for a folder of numbered steps, on every rank together."""

import contextlib
import functools
import glob
import time
from collections.abc import Callable, Collection

from statekeep.adapters.registered import PerRank
from statekeep.api import options
from statekeep.api.background import stager
from statekeep.api.reading import read_with, restore_together
from statekeep.api.save import FolderSaved, save_folder
from statekeep.distributed.group import Group
from statekeep.distributed.save import JointSave
from statekeep.errors import CorruptCheckpointError, MismatchError, UnsupportedValueError, printable
from statekeep.native import tree_json
from statekeep.native.destination import Destination
from statekeep.native.folder_writer import LinkSource
from statekeep.native.hashing import content_hashes
from statekeep.native.steps import RUN_KEY, StoredStep, without_run
from statekeep.objects import apply
from statekeep.objects.build import Builder
from statekeep.objects.capture import capture
from statekeep.objects.match import Match, match
from statekeep.run.checkpointer import Checkpointer
from statekeep.run.history import History, NextSave, log
from statekeep.run.record import Progress, RankRecord, Resumed
from statekeep.snapshot import selection
from statekeep.snapshot import tree as trees
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import Branch, Snapshot, key_name


class StepCheckpointer(Checkpointer):
    """Saves `state` as a step, resumes it from one, and has `history` prune the rest."""

    def __init__(
        self,
        history: History,
        state: object,
        group: Group,
        *,
        name_filter: NameFilter,
        writers: Collection[int] | None = None,
        background: bool = True,
        compression: bool = False,
        link_unchanged: bool = False,
    ) -> None:
        super().__init__(background=background, compression=compression)
        if background:
            group.check_background_saves()
        self.group = group
        self._history, self._state, self._name_filter = history, state, name_filter
        self._writers, self._link_unchanged = writers, link_unchanged

    def open(self, resume: str | int | bool, resources: contextlib.ExitStack) -> Resumed | None:
        """Lock the folder, and resume if there is a step. Closing `resources` waits for the last write and unlocks."""
        self.group.on_leader("lock the run's folder", lambda: self._history.lock(resources))
        resumed = self._resume(resume)
        if resumed is None:
            with self.group.together("check the state"):
                self._capture()  # Refuse now what the first save, hours from now, would.
        resources.callback(stager.release)
        resources.callback(self.wait)
        return resumed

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
        step = StoredStep(history.folder / target.name, target.record)
        link_from = None
        if self._link_unchanged and target.newest:
            link_from = LinkSource(history.folder / target.newest[0], is_same_step=target.newest[1] == step.number)

        def capture_step() -> Snapshot:
            snapshot = self._capture()
            record = {RUN_KEY: {**progress.to_state(), "ranks": PerRank(rank_record().to_state())}}
            snapshot.tree.items.update(capture(record, NameFilter(), group.rank).tree.items)
            return snapshot

        job = JointSave(
            group, Destination(step.place, compression=self._compression), self._writers, step.record, link_from
        )
        on_durable = functools.partial(self._note_saved, step, started)
        self._write = save_folder(job, capture_step, background=self._background, on_durable=on_durable)

    def _note_saved(self, step: StoredStep, started: float, saved: FolderSaved) -> None:
        if self.group.rank == 0:
            log.info(
                "statekeep: saved step %d to %s: %.1f MB, stall %.3f s, time %.3f s",
                *(step.number, printable(step.place), saved.nbytes / 1e6),
                *(saved.stall_ended - started, time.perf_counter() - started),
            )
            self._history.note_saved(step)

    def add_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self.wait()
        self.group.on_leader("record the metrics", lambda: self._history.add_metrics(step, metrics))

    # Resuming.

    def _resume(self, resume: str | int | bool) -> Resumed | None:
        """Try each candidate in turn, falling back past the damaged ones."""
        history, group = self._history, self.group
        failures: dict[str, str] = {}
        overwritten: set[str] = set()
        for name in group.on_leader("choose a step", lambda: history.candidates(resume), list[str]):
            try:
                resumed = self._restore(name, self._name_filter, overwritten)
            except CorruptCheckpointError as error:
                failures[name] = str(error)
                if group.rank == 0:
                    log.warning("statekeep: falling back from %s: %s", printable(name), str(error).splitlines()[0])
                continue
            group.on_leader("resume", functools.partial(history.note_resumed, name, failures))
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
