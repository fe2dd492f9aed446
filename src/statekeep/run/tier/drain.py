"""Copy local steps to the run's folder, on a thread of every rank. Rank 0 chooses them, and commits the manifests."""

import contextlib
import copy
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from statekeep.api.background import WriteQueue, queue_named
from statekeep.distributed import shared_folder
from statekeep.distributed.group import Group
from statekeep.errors import CheckpointError, CorruptCheckpointError, ReplacedError, log, printable
from statekeep.native import commit, copying
from statekeep.native.manifest import FileRecord
from statekeep.native.steps import StoredStep
from statekeep.run.history import History
from statekeep.run.tier.backlog import Backlog, LocalStep
from statekeep.run.tier.machine import MachineFolder
from statekeep.runtime import cpu_time, progress, threads
from statekeep.storage.base import Path

_PURPOSE = "drain the local tier"
_LOSS: Any = str | None


def queue_for_drains_to(folder: Path) -> WriteQueue:
    return queue_named((_PURPOSE, folder.canonical()))


class _Order(msgspec.Struct):
    """The files that a rank is to copy."""

    source: str
    dest: str
    save: str
    files: list[FileRecord]


_ORDER: Any = _Order | None


class _Outcome(msgspec.Struct):
    to_remove: list[str]
    loss: str | None
    """Why the step could not be drained, if it is no longer whole."""


@dataclasses.dataclass(frozen=True)
class _Chosen:
    """On rank 0. `step` may be given new metrics meanwhile, so `dest` and `manifest` are as it was when chosen."""

    step: LocalStep
    dest: StoredStep
    manifest: bytes
    transaction: commit.Transaction


class Drain:
    """Every rank calls `request` as often as the others, though not at the same time."""

    def __init__(
        self,
        history: History,
        backlog: Backlog,
        machine: MachineFolder,
        group: Group,
        meter: cpu_time.CpuMeter,
        *,
        links: bool,
    ) -> None:
        self._history, self._backlog, self._machine, self._links = history, backlog, machine, links
        self._group = copy.copy(group)  # It may outlive the run, as a write may.
        self._channel = group.lasting_channel()
        self._queue = queue_for_drains_to(history.folder)
        self._lock = threading.RLock()
        self._requests, self._is_running = 0, False
        self._last_sent: dict[str, Path] = {}
        """By their identities, this rank's files of the step that was drained last."""
        self._loss: str | None = None
        self.error: Exception | None = None
        self._meter = meter

    def request(self) -> None:
        """Drain whatever the backlog holds by now."""

        def note() -> None:
            with self._lock:
                self._requests += 1
                if not self._is_running:
                    self._is_running = True
                    self._queue.submit(self._work)

        threads.uninterrupted(note)

    @property
    def is_busy(self) -> bool:
        return self._queue.is_busy

    def then(self, work: Callable[[], None]) -> None:
        with self._lock:
            self._queue.submit(work)

    def wait_without_raising(self) -> None:
        self._queue.wait()

    def wait(self, *, may_lose: bool = False) -> None:
        """Raise, once, what has kept the last step from the run's folder."""
        self.wait_without_raising()
        error, loss, self.error, self._loss = self.error, self._loss, None, None
        if error is not None:
            raise error
        if loss is not None and not may_lose:
            raise CheckpointError(f"{loss} The next launch goes on from an earlier step.")

    def _work(self) -> None:
        """The ranks make the same rounds, since each goes on until it has no request that not all had at the last."""
        while True:
            served = self._requests
            try:
                with cpu_time.counted(self._meter):
                    served = self._requests_of_all()
                    if self._drain_one():
                        continue
            except Exception as error:
                self.error = self.error or error
            with self._lock:
                if self._requests == served:
                    self._is_running = False
                    return

    def _requests_of_all(self) -> int:
        with self._group.together(_PURPOSE, self._channel) as exchange:
            counts = exchange.gather(self._requests, int)
            return exchange.scatter(counts and [min(counts)] * len(counts), int)

    def _drain_one(self) -> bool:
        """False if there was nothing to drain."""
        group, started, chosen = self._group, time.perf_counter(), None
        with contextlib.ExitStack() as resources:
            with group.together(_PURPOSE, self._channel) as exchange:
                orders: list[_Order | None] | None = None
                if exchange.gather(None, type(None)) is not None:
                    chosen = self._choose(resources)
                    orders = [_order_for(chosen, rank) if chosen else None for rank in range(group.size)]
                order = exchange.scatter(orders, _ORDER)
            if order is None:
                return False
            with group.together(_PURPOSE, self._channel) as exchange:
                losses = exchange.gather(self._send(order), _LOSS)
                outcomes = None
                if chosen is not None and losses is not None:
                    outcomes = [self._finish(chosen, losses, resources, started)] * group.size
                outcome = exchange.scatter(outcomes, _Outcome)
        self._loss = outcome.loss
        self._machine.remove(outcome.to_remove)
        return True

    def _choose(self, resources: contextlib.ExitStack) -> _Chosen | None:
        history = self._history
        if (step := self._backlog.begin_drain()) is None:
            return None
        resources.callback(self._backlog.end_drain)
        stored = step.stored
        history.check_lock()
        name = step.name_in_folder or history.name_for(stored.record)
        dest = StoredStep(history.folder / name, msgspec.structs.replace(stored.record, folder=name), stored.save)
        transaction = resources.enter_context(commit.Transaction(dest.place, stored.save))
        transaction.begin(overwrite=True)
        return _Chosen(step, dest, step.manifest_with(dest.record, history.key), transaction)

    def _send(self, order: _Order) -> str | None:
        """Returns what is wrong, if a local file is missing or damaged."""
        source, dest = self._machine.path / order.source, self._history.folder / order.dest
        for file in order.files:
            same, path = self._last_sent.get(file.identity), dest / file.name
            try:
                with progress.storing():
                    if not copying.holds(path, file.identity) and not (same and path.link_to(same)):
                        copying.copy_data_file(source, dest, file, order.save)
            except CorruptCheckpointError as error:
                return str(error).partition(" Copy it again")[0]
            except ReplacedError:
                return f"{source / file.name} is missing."
        self._last_sent = {file.identity: dest / file.name for file in order.files if self._links}
        return None

    def _finish(
        self, chosen: _Chosen, losses: list[str | None], resources: contextlib.ExitStack, started: float
    ) -> _Outcome:
        history, step, dest = self._history, chosen.step, chosen.dest
        if (problem := next(filter(None, losses), None)) is not None:
            loss = f"Step {dest.number} was lost before it had been drained to {history.folder}: {problem}"
            log.warning("statekeep: %s", printable(loss))
            self._backlog.end_drain(is_lost=True)
            return _Outcome(self._backlog.take_names_to_remove(), loss)
        files = [[file.name for file in step.senders.get(rank, ())] for rank in range(self._group.size)]
        shared_folder.check_files_are_seen(self._group, dest.place, files)
        with progress.storing():
            names = [name for own in files for name in own]
            chosen.transaction.commit(chosen.manifest, names, overwrite=True, read_only=False, guard=history.check_lock)
        seconds = time.perf_counter() - started
        log.info("statekeep: drained step %d to %s: time %.3f s", dest.number, printable(dest.place), seconds)
        if step.name_in_folder is None:
            history.unannounced.append(dest)
        if self._backlog.in_folder is None:
            history.note_saved(dest)
        else:
            self._backlog.in_folder.append(dest)
        step.name_in_folder, step.drained_serial = dest.place.name, dest.record.serial
        resources.close()
        return _Outcome(self._backlog.take_names_to_remove(), None)


def _order_for(chosen: _Chosen, rank: int) -> _Order:
    return _Order(chosen.step.name, chosen.dest.place.name, chosen.dest.save, chosen.step.senders.get(rank, []))
