"""The local tier, as a checkpointer uses it. Every rank must make the same calls, unless a method says otherwise."""

import contextlib
from typing import Any

import msgspec

from statekeep.distributed.group import Group
from statekeep.errors import CheckpointError, log, warn
from statekeep.native.folder import MANIFEST
from statekeep.native.manifest import StepRecord
from statekeep.native.steps import StoredStep
from statekeep.run.history import History, Labels, NextSave
from statekeep.run.settings import Settings
from statekeep.run.tier import backlog as backlogs
from statekeep.run.tier import claim as claims
from statekeep.run.tier.backlog import Backlog
from statekeep.run.tier.drain import Drain
from statekeep.run.tier.machine import Found, MachineFolder
from statekeep.runtime.cpu_time import CpuMeter
from statekeep.storage.base import Path
from statekeep.storage.local.path import LocalPath

_PURPOSE = "open the local tier"
_LONG_BACKLOG = 5


class Undrained(msgspec.Struct):
    """The run's newest step, if every rank can read all of it locally and the run's folder lacks it."""

    name: str
    record: StepRecord


_SURVEY: Any = dict[str, Found] | None
_UNDRAINED: Any = Undrained | None


class _Tidying(msgspec.Struct):
    to_remove: list[str]
    manifest: bytes | None = None


class LocalTier:
    def __init__(self, history: History, group: Group, settings: Settings, meter: CpuMeter) -> None:
        """After the run's folder has been locked. Follow it with `survey`, a resume, and `begin`."""
        assert settings.local is not None
        group.check_background_saves("Leave local out")
        self._history, self._group, self._links = history, group, settings.link_unchanged
        self._claim = group.on_leader(_PURPOSE, lambda: claims.read(history.folder, history.key), claims.Claim)
        name = group.on_leader(_PURPOSE, lambda: self._claim.local_folder(history.folder), str)
        self._machine = MachineFolder(LocalPath(settings.local.replace("{rank}", str(group.rank))) / name, group)
        self.folder = self._machine.path
        self._backlog, self._keep = Backlog(history, settings.keep), settings.keep
        self.drain = Drain(history, self._backlog, self._machine, group, meter, links=self._links)
        self._surveys: dict[int, dict[str, Found]] = {}
        self._read_by_replay: list[str] = []
        """Folders that stay until a step has been saved, since they hold files of the one that was resumed."""
        self._has_warned = False

    # Entering.

    def survey(self, resume: str | int | bool) -> Undrained | None:
        """Find what the last launch left. This scans the run's folder."""
        with self._group.together(_PURPOSE) as exchange:
            answers = None
            if (surveys := exchange.gather(self._machine.survey(), _SURVEY)) is not None:
                self._surveys = {rank: survey for rank, survey in enumerate(surveys) if survey is not None}
                answers = [self._take_over(resume)] * len(surveys)
            return exchange.scatter(answers, _UNDRAINED)

    def _take_over(self, resume: str | int | bool) -> Undrained | None:
        scan, backlog = self._history.scan(), self._backlog
        backlog.in_folder = list(scan.steps)
        whole = backlogs.whole_steps(self.folder, self._claim, self._surveys, scan, self._history.key)
        for each in whole:
            self._history.check_encrypted(each.stored)
        self._log_later_steps_than([*scan.steps, *(step.stored for step in whole)])
        backlog.inherit(whole, self._claim.keeps, skips_none=resume != "latest")
        if resume is False and self._history.undrained:
            raise CheckpointError(
                f"{self._history.folder} has steps in its local tier, {self.folder}, and resume is False. Use a new "
                f"folder, or remove its {claims.FILE} to give those up."
            )
        step = backlog.last
        if resume != "latest" or step is None or step.is_drained or not step.is_on_every_machine:
            return None
        is_newest = step.stored is self._history.in_both_tiers(backlog.in_folder)[-1]
        return Undrained(step.name, step.stored.record) if is_newest else None

    def _log_later_steps_than(self, whole: list[StoredStep]) -> None:
        newest = max((step.number for step in whole), default=-1)
        for name in sorted({name for survey in self._surveys.values() for name in survey}):
            if (match := claims.STEP_FOLDER.fullmatch(name)) and int(match["step"]) > newest:
                reason = "these machines do not have all of it" if self._claim.covers(name) else "the run gave it up"
                log.warning("statekeep: passing over %s in the local tier: %s", name, reason)

    def drain_now(self, *, without: str | None) -> None:
        """Put all that is whole into the run's folder, and scan that again. `without` is a step that is damaged."""

        def has_work() -> bool:
            if without is not None:
                self._backlog.drop(without)
            return bool(self._history.undrained)

        if self._group.on_leader(_PURPOSE, has_work, bool):
            self.drain.request()
            with self._group.at_work():
                self.drain.wait(may_lose=True)
            with self._group.together(_PURPOSE):
                if self._group.rank == 0:
                    self._history.scan()

    def nearer_copies(self) -> list[Path]:
        """Any rank may call this alone."""
        return self._machine.step_folders()

    def begin(self) -> None:
        """Once the run has resumed, or found nothing to resume: give up the local steps that it does not go on from."""

        def claim() -> list[str]:
            backlog, history = self._backlog, self._history
            backlog.in_folder = None
            backlog.keep_only_undrained()
            saves = [step.save for step in history.in_both_tiers()[-1:]]
            found = [pair for survey in self._surveys.values() for pair in survey.items()]
            copies = {name for name, each in found for save in saves if any(save in file for file in each.files)}
            self._read_by_replay = sorted(copies.difference(backlog.names))
            inherited = [*backlog.names, *filter(self._claim.covers, self._read_by_replay)]
            earlier_keeps = self._claim.keeps if backlog.names else []
            self._claim = self._claim.next_launch(inherited, [*earlier_keeps, self._keep])
            history.check_lock()
            claims.write(history.folder, self._claim, history.key)
            return sorted({name for name, _ in found}.difference(backlog.names, copies))

        self._machine.remove(self._group.on_leader(_PURPOSE, claim, list[str]))
        self._surveys = {}
        self.drain.request()

    # Saving.

    def next_save(self, number: int, epoch: int, labels: Labels) -> NextSave:
        """On rank 0 alone."""
        record, last = self._history.next_record(number, epoch, labels), self._backlog.last
        name = record.folder = self._claim.step_folder(record)
        if len(waiting := self._history.undrained) >= _LONG_BACKLOG and not self._has_warned:
            self._has_warned = True
            warn(
                f"{len(waiting)} steps wait in {self.folder} to be drained, since Keep wants each of them. They "
                f"come faster than {self._history.folder} takes them, so the local disk may fill up, and the newest "
                "is drained late. Raise Keep's every, or lower its best."
            )
        return NextSave(name, record, (last.name, last.stored.number) if last else None)

    def note_committed(self, step: StoredStep, group: Group, channel: int) -> None:
        """In the thread that wrote, which has its own group and channel."""
        with group.together(f"commit {step.place.name}", channel) as exchange:
            answers = None
            if (keepers := exchange.gather(self._machine.is_keeper, bool)) is not None:
                self._history.note_committed(step.record)
                self._backlog.add(saved := backlogs.just_saved(step.place, self._history.key))
                names, self._read_by_replay = [*self._read_by_replay, *self._backlog.take_names_to_remove()], []
                # Only to link the next step's files does another machine need the manifest.
                manifests = [saved.manifest if self._links and rank else None for rank in range(len(keepers))]
                answers = [
                    _Tidying(names, manifests[at]) if is_one else _Tidying([]) for at, is_one in enumerate(keepers)
                ]
            tidying = exchange.scatter(answers, _Tidying)
        self.drain.request()
        self._machine.remove(tidying.to_remove)
        if tidying.manifest is not None:
            with contextlib.suppress(OSError):
                (step.place / MANIFEST).write_bytes(tidying.manifest)

    def relabel(self, number: int, labels: Labels) -> None:
        def record() -> None:
            if (step := self._backlog.numbered(number)) is None:
                self.drain.wait_without_raising()
                self._history.relabel(number, labels)
                return
            metrics = {**step.stored.metrics, **labels.metrics}
            self._backlog.change(step, self._history.changed(step.stored.record, metrics, finished=labels.is_finished))

        self._group.on_leader("record the metrics", record)
        self.drain.request()

    def mark_as_going_on(self, number: int) -> None:
        """On rank 0 alone, which cannot start a drain. So it marks the step in each tier."""
        if (step := self._backlog.numbered(number)) is not None and not step.stored.record.goes_on:
            self._backlog.change(step, self._history.changed(step.stored.record, step.stored.metrics, goes_on=True))
        self.drain.wait_without_raising()
        self._history.mark_as_going_on(number)
