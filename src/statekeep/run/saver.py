"""Save and restore a run's steps, on every rank together."""

import contextlib
import dataclasses
import glob
import time
from collections.abc import Callable, Collection
from typing import Any

from statekeep.api import reading, staging, writing
from statekeep.distributed.group import Group
from statekeep.distributed.saving import FolderSave, own_piece
from statekeep.errors import CorruptCheckpointError, MismatchError, UnsupportedValueError, printable
from statekeep.formats.base import Destination
from statekeep.formats.native import shards, tagging
from statekeep.formats.native.manifest import StepRecord
from statekeep.frameworks.building import Builder
from statekeep.frameworks.capture import capture
from statekeep.frameworks.restoring import Restore
from statekeep.run.history import History, log
from statekeep.state import selection
from statekeep.state import tree as trees
from statekeep.state.registry import PerRank
from statekeep.state.selection import Filter
from statekeep.state.tree import RUN_KEY, Branch, Snapshot, key_name
from statekeep.storage import Path


@dataclasses.dataclass
class Resumed:
    """The run's own part of a step."""

    name: str
    counters: dict[str, Any]
    own: dict[str, Any]
    """This rank's generators, gradients and loader; for a rank that is new, rank 0's."""
    saved_ranks: int
    cast: list[str]


@dataclasses.dataclass
class Saver:
    folder: Path
    state: object
    group: Group
    history: History
    keep: Filter
    writers: Collection[int] | None
    background: bool
    compression: bool
    link_unchanged: bool
    _write: staging.Write | None = None

    def _capture(self) -> Snapshot:
        snapshot = capture(self.state, self.keep, None if self.group.is_local else self.group.rank)
        tree = snapshot.tree
        if type(tree) is not Branch or tree.kind == "ranks" or RUN_KEY in tree.items:
            raise UnsupportedValueError(f'A run\'s state must be a dict or a model, without the key "{RUN_KEY}".')
        return writing.whole(snapshot) if self.group.is_local else snapshot

    def check_state(self) -> None:
        """Refuse now what the first save, hours from now, would."""
        self.group.together("check the state", self._capture)

    def fingerprints(self) -> dict[str, int]:
        """For each top-level entry of the state, a number that changes whenever the entry does."""
        tree = self._capture().tree
        arrays = list(trees.arrays(tree))
        hashes = dict(zip(arrays, shards.content_hashes(map(own_piece, arrays)), strict=True))
        encoded = {key_name(key): tagging.encode(node, lambda a: hash(hashes[a])) for key, node in tree.items.items()}
        return {name: hash(ascii(entry)) for name, entry in encoded.items()}

    def undo_changes(self, name: str, baseline: dict[str, int]) -> None:
        """Restore again those top-level entries that have changed, on any rank, since `fingerprints` gave this."""
        now = self.fingerprints()
        flags = self.group.maximum(*(now.get(key) != number for key, number in baseline.items()), False)
        if changed := [glob.escape(key) for key, flag in zip(baseline, flags, strict=False) if flag]:
            self.restore(name, set(), self.keep.within(changed))

    def resume(self, resume: str | int | bool) -> Resumed | None:
        failures: list[tuple[str, str]] = []
        touched: set[str] = set()
        for name in self.group.by_leader("choose a step", lambda: self.history.candidates(resume)):
            try:
                resumed = self.restore(name, touched, self.keep)
            except CorruptCheckpointError as error:
                failures.append((name, str(error)))
                if self.group.rank == 0:
                    log.warning("statekeep: falling back from %s: %s", printable(name), str(error).splitlines()[0])
                continue
            self.group.by_leader("resume", lambda: self.history.resumed(resumed.name, failures))  # noqa: B023
            return resumed
        if failures:
            self.group.by_leader("resume", lambda: _raise(self.history.none_loads(failures)))
        return None

    def restore(self, name: str, touched: set[str], keep: Filter) -> Resumed:
        """`touched` gathers the names that tries have written to, which a later try must all overwrite."""
        group = self.group

        def use(stored: Snapshot) -> Resumed:
            def read_record() -> tuple[Any, Any, int]:
                items = dict(stored.tree.items[RUN_KEY].items)
                ranks = items.pop("ranks").items
                own = ranks.get(group.rank, ranks[0])
                return (
                    reading.built(Branch("dict", items), Builder(name)),
                    reading.built(own, Builder(name)),
                    len(ranks),
                )

            def match() -> Restore:
                snapshot = selection.for_rank(selection.without_run(stored), group.rank)
                job = Restore(self.state, selection.select(snapshot, keep=keep), keep, strict=True)
                if stale := sorted(touched.intersection(snapshot.excluded)):
                    raise MismatchError(
                        f"{stored.source} leaves out {printable(stale[0])}, which a damaged step has overwritten. "
                        "Pass that step as resume."
                    )
                touched.update(job.names)
                return job

            counters, own, saved_ranks = group.together("read the run's counters", read_record)
            return Resumed(name, counters, own, saved_ranks, reading.run_restore(group, match)[1].cast)

        return reading.read_with(self.folder / name, group, use)

    def save(self, counters: dict[str, Any], own: Callable[[], dict[str, Any]], metrics: dict[str, float]) -> None:
        started = time.perf_counter()
        self.wait()
        decided: list[StepRecord] = []

        def decide() -> tuple[str, str | None]:
            name, record, previous = self.history.next_save(counters["step"], counters["epoch"], metrics)
            decided.append(record)
            return name, previous

        def snapshot() -> Snapshot:
            taken = self._capture()
            record = capture({RUN_KEY: {**counters, "ranks": PerRank(own())}}, Filter(), self.group.rank)
            taken.tree.items.update(record.tree.items)
            return taken

        def finish() -> None:
            if decided:
                total = time.perf_counter() - started
                log.info(
                    "statekeep: saved step %d to %s: %.1f MB, stall %.3f s, time %.3f s",
                    *(counters["step"], printable(place), job.nbytes / 1e6),
                    *(job.detached_at - started if self.background else total, total),
                )
                self.history.saved(place, decided[0])

        name, previous = self.group.by_leader("name the step", decide)
        place = self.folder / name
        job = FolderSave(
            self.group,
            Destination(place, compression=self.compression),
            self.writers,
            decided[0] if decided else None,
            self.folder / previous if previous and self.link_unchanged else None,
        )
        self._write = writing.save_folder(job, snapshot, background=self.background, then=finish)

    def add_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self.wait()
        self.group.by_leader("record the metrics", lambda: self.history.add_metrics(step, metrics))

    def has_failed(self) -> bool:
        return self._write is not None and self._write.done() and self._write.unseen_error() is not None

    def settle(self) -> None:
        """Wait for the write under way, leaving its error for the next `wait`."""
        if self._write is not None:
            self._write.unseen_error()

    def wait(self) -> None:
        self.settle()
        write, self._write = self._write, None
        if write is not None:
            write.result()

    def close(self) -> None:
        with contextlib.ExitStack() as last:
            last.callback(staging.stager.release)
            self.wait()


def _raise(error: Exception) -> None:
    raise error
