"""Rank 0's account of the local steps: which to drain next, and which the machines may remove."""

import contextlib
import dataclasses
import threading
from collections.abc import Mapping, Sequence

import msgspec

from statekeep.errors import CorruptCheckpointError
from statekeep.native import folder as folders
from statekeep.native.folder_writer import writer_of
from statekeep.native.manifest import ENCRYPTED, FileRecord, FolderManifest, StepRecord
from statekeep.native.steps import Scan, StoredStep
from statekeep.run.history import History
from statekeep.run.retention import Keep, best_and_milestones, never_skipped
from statekeep.run.tier.claim import Claim
from statekeep.run.tier.machine import Found
from statekeep.storage.base import Path


@dataclasses.dataclass(eq=False)
class LocalStep:
    stored: StoredStep
    manifest: bytes
    senders: dict[int, list[FileRecord]]
    """Its data files, by the rank that is to drain them."""
    is_on_every_machine: bool = False
    is_promised: bool = False
    """Whether it is to be drained whatever this launch's `Keep` says."""
    name_in_folder: str | None = None
    drained_serial: int = 0
    """Of the record that the run's folder has with all its files, which may be an earlier one."""

    @property
    def name(self) -> str:
        return self.stored.place.name

    @property
    def is_drained(self) -> bool:
        return self.drained_serial >= self.stored.record.serial

    def manifest_with(self, record: StepRecord, key: bytes | None) -> bytes:
        contents = folders.decode(self.manifest, FolderManifest, self.name, key)
        return folders.encode(msgspec.structs.replace(contents, run=record), self.name, key)


class _Summary(msgspec.Struct):
    save: str
    files: list[FileRecord]
    run: StepRecord
    features: list[str] = []


def just_saved(place: Path, key: bytes | None) -> LocalStep:
    """Each rank drains the files that it wrote."""
    manifest = (place / folders.MANIFEST).read_bytes()
    summary, senders = folders.decode(manifest, _Summary, str(place), key), dict[int, list[FileRecord]]()
    for file in summary.files:
        senders.setdefault(writer_of(file.name), []).append(file)
    return LocalStep(StoredStep(place, summary.run, summary.save), manifest, senders)


def whole_steps(
    local: Path, claim: Claim, surveys: Mapping[int, Mapping[str, Found]], scan: Scan, key: bytes | None
) -> list[LocalStep]:
    """Those that the claim covers, and whose every file some machine has. `surveys` is by the keepers' ranks."""
    in_folder = {step.save: step for step in scan.steps + scan.duplicates if not step.is_users}
    set_aside = " ".join(name for place in scan.set_aside for name in place.names())
    whole = []
    for name in filter(claim.covers, sorted({name for survey in surveys.values() for name in survey})):
        found = {rank: survey[name] for rank, survey in surveys.items() if name in survey}
        if (newest := _newest_manifest(str(local / name), list(found.values()), key)) is None:
            continue
        manifest, summary = newest
        holders = {file: rank for rank, each in found.items() for file in each.files}
        if all(file.name in holders for file in summary.files) and summary.save not in set_aside:
            stored = StoredStep(local / name, summary.run, summary.save, is_encrypted=ENCRYPTED in summary.features)
            step = LocalStep(stored, manifest, {})
            for file in summary.files:
                step.senders.setdefault(holders[file.name], []).append(file)
            step.is_on_every_machine = len(surveys) == 1
            if (copy := in_folder.get(summary.save)) is not None:
                step.name_in_folder = copy.place.name
                if set(copy.place.names()).issuperset(file.name for file in summary.files):
                    step.drained_serial = copy.record.serial
            whole.append(step)
    return sorted(whole, key=lambda step: step.stored.record.serial)


def _newest_manifest(name: str, found: Sequence[Found], key: bytes | None) -> tuple[bytes, _Summary] | None:
    sound = []
    for manifest in {each.manifest for each in found if each.manifest}:
        with contextlib.suppress(CorruptCheckpointError):
            sound.append((manifest, folders.decode(manifest, _Summary, name, key)))
    return max(sound, key=lambda pair: pair[1].run.serial, default=None)


class Backlog:
    """The training thread, the writer and the drain all use it."""

    def __init__(self, history: History, keep: Keep) -> None:
        self._history, self._keep = history, keep
        self._steps: list[LocalStep] = []
        """In the order of their saves."""
        self._draining: LocalStep | None = None
        self._to_remove: list[str] = []
        self._lock = threading.RLock()
        self.in_folder: list[StoredStep] | None = None
        """The folder's steps, for as long as the history has not taken them over."""

    @property
    def names(self) -> list[str]:
        return [step.name for step in self._steps]

    @property
    def last(self) -> LocalStep | None:
        return self._steps[-1] if self._steps else None

    def numbered(self, number: int) -> LocalStep | None:
        return next((step for step in reversed(self._steps) if step.stored.number == number), None)

    def set_steps(self, steps: Sequence[LocalStep]) -> None:
        """Those that nothing needs are dropped. The last stays, since a resume reads it sooner than its copy."""
        with self._lock:
            self._history.undrained = [step.stored for step in steps if not step.is_drained]
            known = self._history.in_both_tiers(self.in_folder)
            promised = {step.stored for step in steps if step.is_promised}
            wanted = never_skipped(self._keep, known) | promised.intersection(known)
            pending = [step for step in steps if step.stored in wanted and not step.is_drained]
            kept = [step for step in steps if step in (*pending, self._draining, steps[-1])]
            self._to_remove += [step.name for step in (*self._steps, *steps) if step not in kept]
            self._steps, self._history.undrained = kept, [step.stored for step in pending]

    def inherit(self, steps: Sequence[LocalStep], earlier_keeps: Sequence[Keep], *, skips_none: bool) -> None:
        self._history.undrained = [step.stored for step in steps if not step.is_drained]
        known = self._history.in_both_tiers(self.in_folder)
        promised = {step for keep in earlier_keeps for step in best_and_milestones(keep, known)}
        for step in steps:
            step.is_promised = skips_none or step.stored in promised
        self.set_steps(steps)

    def add(self, step: LocalStep) -> None:
        with self._lock:
            self.set_steps([*self._steps, step])

    def drop(self, name: str) -> None:
        with self._lock:
            self.set_steps([step for step in self._steps if step.name != name])

    def keep_only_undrained(self) -> None:
        """For a launch that is beginning, and removes all other folders by itself."""
        with self._lock:
            self._steps, self._to_remove = [step for step in self._steps if step.stored in self._history.undrained], []

    def change(self, step: LocalStep, record: StepRecord) -> None:
        manifest = step.manifest_with(record, self._history.key)
        (step.stored.place / folders.MANIFEST).write_bytes(manifest)
        with self._lock:
            step.stored, step.manifest = StoredStep(step.stored.place, record, step.stored.save), manifest
            self.set_steps(self._steps)

    def begin_drain(self) -> LocalStep | None:
        """The oldest that must not be skipped."""
        with self._lock:
            self._draining = next((step for step in self._steps if step.stored in self._history.undrained), None)
            return self._draining

    def end_drain(self, *, is_lost: bool = False) -> None:
        with self._lock:
            ended, self._draining = self._draining, None
            self.set_steps([step for step in self._steps if not (is_lost and step is ended)])

    def take_names_to_remove(self) -> list[str]:
        with self._lock:
            names, self._to_remove = self._to_remove, []
            return list(dict.fromkeys(names))
