"""A run's folder: its own steps, what to call the next, and which to remove. Only rank 0 uses this."""

import collections
import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from statekeep.errors import CheckpointError, FormatError, log, printable, warn
from statekeep.native import commit, steps
from statekeep.native import folder as folders
from statekeep.native.manifest import ENCRYPTED, FolderManifest, StepRecord
from statekeep.native.steps import StoredStep
from statekeep.run import choosing
from statekeep.run.choosing import Candidates
from statekeep.run.retention import Keep, kept_by_comparison, to_prune
from statekeep.storage.base import Lock, Path

LOCK = ".statekeep-run.lock"


def check_template(name: str) -> None:
    try:
        example = name.format(step=1, epoch=1)
    except (KeyError, IndexError, ValueError, AttributeError):
        raise ValueError(f"name may use only {{step}} and {{epoch}}, and is {name!r}.") from None
    if example in ("", ".", "..") or "/" in example or "\\" in example:
        raise ValueError(f"name must give the name of one folder, and gives {example!r}.")


def lock_run(folder: Path) -> Lock:
    folder.check_writable()
    if folders.is_checkpoint(folder, folder.names()):
        raise CheckpointError(
            f"{folder} is one checkpoint. Give the folder that holds a run's steps, or, if this is that folder, "
            f"move its {folders.MANIFEST} and the data files beside it away."
        )
    if (lock := (folder / LOCK).lock()) is None:
        raise CheckpointError(f"{folder} is in use by another live job. Stop it, or use another folder.")
    return lock


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[Lock]:
    lock = lock_run(folder)
    try:
        yield lock
    finally:
        lock.release()


class Labels(NamedTuple):
    """What a step's record says besides its counters."""

    metrics: Mapping[str, float] = {}
    is_finished: bool = False
    has_other_weights: bool = False
    """Than the last save, whose metrics then do not carry over if it was of the same step."""


class NextSave(msgspec.Struct):
    """Where a step is to go. Rank 0 sends this to the others."""

    name: str
    record: StepRecord
    newest: tuple[str, int] | None
    """The folder and the number of the run's newest step so far."""


class History:
    def __init__(self, folder: Path, key: bytes | None, template: str, keep: Keep, lock: Lock | None = None) -> None:
        self.folder, self.key, self._template, self._keep = folder, key, template, keep
        self.nan_at_start: list[str] | None = None
        self._lock = lock
        self._at_start = steps.Scan()
        self._steps: list[StoredStep] = []
        """The run's own steps, oldest first. It changes no others."""
        self.undrained: list[StoredStep] = []
        """The run's steps that only its local tier has so far."""
        self.unannounced: collections.deque[StoredStep] = collections.deque()
        """The steps that the program has yet to hear of. None is pruned until it has."""
        self._run_id = os.urandom(8).hex()
        self._serial = self._last_noted_serial = 0
        self._highest, self._has_held_steps = -1, False
        self._has_warned_of: set[str] = set()

    def lock(self) -> None:
        self._lock = lock_run(self.folder)

    def check_lock(self) -> None:
        assert self._lock is not None
        self._lock.check()

    def unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            lock.release()

    # Resuming.

    def scan(self) -> steps.Scan:
        found = self._at_start = steps.scan(self.folder, self.key, self._template)
        for step in found.steps + found.duplicates:
            self.check_encrypted(step)
        self._clean_up_unfinished()
        for place, error in found.unreadable:
            log.warning("statekeep: passing over %s: %s", printable(place), error.strerror)
        every = found.steps + found.duplicates + found.given_up
        self._serial = max((step.record.serial for step in every), default=0)
        return found

    def check_encrypted(self, step: StoredStep) -> None:
        """Anyone who can write to the folder could have put a plain step there."""
        if self.key is not None and not step.is_encrypted:
            raise FormatError(
                f"{step.place} is not encrypted, and a run with a key resumes from no such step. If you trust it, go "
                "on from it in a new folder, with start_from. Otherwise move it away."
            )

    def candidates(self, resume: str | int | bool) -> Candidates:
        """After `scan`."""
        return choosing.candidates(self.folder, self._at_start, resume, self._keep)

    def raise_none_loads(self, failures: dict[str, str]) -> None:
        raise choosing.none_loads(self.folder, self._at_start, failures)

    def note_resumed(
        self, name: str, failures: dict[str, str], with_nan: list[str] | None, *, is_read_in_place: bool = True
    ) -> StepRecord:
        """Now that a step has loaded, prune, and set aside the damaged steps and any later ones.

        `with_nan` is given if the step has only now been searched for NaN. If it was read from local copies, the
        folder's own may be damaged, so nothing is pruned for its sake.
        """
        found = self._at_start
        resumed = next(step for step in (*self.undrained, *found.steps, *found.duplicates) if step.place.name == name)
        self._serial = max([self._serial, *(step.record.serial for step in self.undrained)])
        for place, error in found.damaged:
            log.warning("statekeep: passing over %s: %s", printable(place), error)
        for place in found.without_manifest:
            log.warning("statekeep: passing over %s: it has data files and no manifest.json", printable(place))
        in_folder = {step.place.name for step in found.steps + found.duplicates}
        reasons = {name: reason for name, reason in failures.items() if name in in_folder}
        reasons |= {place.name: str(error) for place, error in found.damaged}
        later = [step for step in found.steps + found.duplicates if step.number > resumed.number and not step.is_users]
        for step in sorted(later, key=lambda step: -step.number):
            reasons.setdefault(step.place.name, f"{steps.WENT_BACK} {resumed.number}.")

        self.adopt([step for step in found.steps if step.place.name not in reasons], resumed)
        if with_nan is not None:
            resumed.record.has_nan = not set(with_nan) <= set(self.nan_at_start or ())
        aside = f"; {len(later)} later set aside" if later else ""
        log.warning("statekeep: resumed from step %d in %s%s", resumed.number, printable(resumed.place), aside)
        for step in found.duplicates:
            if (
                self._is_own(step)
                and step.place.name not in reasons
                and any(s.number == step.number for s in self._steps)
            ):
                self._remove(step)  # An earlier save of a step that was then saved under another name.
        if is_read_in_place:
            self.prune()  # This comes first, since on a full disk nothing can be set aside.
        for other, reason in reasons.items():
            if not (place := self.folder / other).is_link():
                self.check_lock()
                may_name_entries = self.key is not None and not reason.startswith(steps.WENT_BACK)
                steps.set_aside(place, "It is damaged." if may_name_entries else reason)
        return resumed.record

    def adopt(self, found: list[StoredStep], latest: StoredStep) -> None:
        """Take over those of the steps that are of the same run as `latest`."""
        self._run_id, self._highest = latest.record.run_id or self._run_id, latest.number
        if latest.record.nan_at_start is not None:
            self.nan_at_start = latest.record.nan_at_start
        self._steps = [step for step in found if self._is_own(step)]

    def _is_own(self, step: StoredStep) -> bool:
        return not step.is_users and step.record.run_id in (None, self._run_id)

    def in_both_tiers(self, in_folder: list[StoredStep] | None = None) -> list[StoredStep]:
        """The last save of each step, oldest first."""
        undrained = self.undrained  # This is read first, since a drain moves steps from it to the other list.
        every = [*(self._steps if in_folder is None else in_folder), *undrained]
        return list({s.number: s for s in sorted(every, key=lambda s: (s.number, s.record.serial))}.values())

    def metrics_of(self, number: int) -> dict[str, float]:
        return next((step.metrics for step in self.in_both_tiers() if step.number == number), {})

    def newest_without_nan(self) -> int | None:
        return next((step.number for step in reversed(self.in_both_tiers()) if step.record.has_nan is False), None)

    # Saving.

    def next_save(self, number: int, epoch: int, labels: Labels) -> NextSave:
        self.check_lock()
        record = self.next_record(number, epoch, labels)
        name = record.folder = self.name_for(record)
        return NextSave(name, record, (self._steps[-1].place.name, self._steps[-1].number) if self._steps else None)

    def next_record(self, number: int, epoch: int, labels: Labels) -> StepRecord:
        """It has no `folder` yet. This does not touch the folder."""
        if number < self._highest:
            self._warn_once(
                "order",
                f"Step {number} is being saved after step {self._highest}. A resume takes the highest number, and Keep "
                "counts by number, so this step is safe only until the next is saved. Keep counting up, or use a new "
                "folder for a new phase.",
            )
        home = steps.home_of(self.folder)
        record = StepRecord(number, epoch, 0, run_id=self._run_id, home=home, nan_at_start=self.nan_at_start)
        earlier = self.metrics_of(number)
        if stale := [key for key in earlier if labels.has_other_weights and key not in labels.metrics]:
            dropped = printable(", ".join(stale))
            log.warning("statekeep: step %d is saved again with other weights, so it loses %s", number, dropped)
        record = self._with_metrics(
            record, {key: earlier[key] for key in earlier if key not in stale} | dict(labels.metrics)
        )
        record.finished = labels.is_finished
        return record

    def name_for(self, record: StepRecord) -> str:
        """The template's name, or that with the step's number added. A step that is saved again may reuse its own."""
        number, base = record.step, self._template.format(step=record.step, epoch=record.epoch)
        earlier_save = next((step for step in self._steps if step.number == number), None)
        own_name = earlier_save.place.name if earlier_save and _is_unchanged(earlier_save) else ""
        if own_name.startswith(f"{base}-{number}"):
            return own_name
        names = itertools.chain([base, f"{base}-{number}"], (f"{base}-{number}-{n}" for n in itertools.count(2)))
        return next(name for name in names if name == own_name or self._is_free(name))

    def _is_free(self, name: str) -> bool:
        place = self.folder / name
        if place.is_link() or place.kind() == "file":
            return False
        return not {folders.MANIFEST, steps.SET_ASIDE} & set(place.names())

    def _with_metrics(self, record: StepRecord, metrics: dict[str, float]) -> StepRecord:
        self._serial += 1
        stored = {key: value if math.isfinite(value) else repr(value) for key, value in metrics.items()}
        return msgspec.structs.replace(
            record, serial=self._serial, metrics=stored, metric=self._keep.metric, mode=self._keep.mode
        )

    def relabel(self, number: int, labels: Labels) -> None:
        if (step := self._own_step(number)) is None:
            warn(
                f"Step {number} in {self.folder} is not the run's own to change, so what came after it is not recorded."
            )
            return
        self._change_record(step, {**step.metrics, **labels.metrics}, finished=labels.is_finished)

    def mark_as_going_on(self, number: int) -> None:
        if (step := self._own_step(number)) is not None and not step.record.goes_on:
            self._change_record(step, step.metrics, goes_on=True)

    def _own_step(self, number: int) -> StoredStep | None:
        return next((step for step in self._steps if step.number == number and _is_unchanged(step)), None)

    def changed(self, record: StepRecord, metrics: dict[str, float], **fields: Any) -> StepRecord:
        """A later version of a step's record."""
        return self._with_metrics(msgspec.structs.replace(record, **fields), metrics)

    def _change_record(self, step: StoredStep, metrics: dict[str, float], **fields: Any) -> None:
        contents = folders.read_manifest(step.place, FolderManifest, self.key)
        self.check_encrypted(
            StoredStep(step.place, step.record, step.save, is_encrypted=ENCRYPTED in contents.features)
        )
        record = contents.run = self.changed(step.record, metrics, **fields)
        manifest = folders.encode(contents, step.place, self.key)
        (step.place / folders.MANIFEST).compare_and_swap(lambda _: manifest, guard=self.check_lock)
        self.note_saved(StoredStep(step.place, record, step.save))

    def note_committed(self, record: StepRecord) -> None:
        """In either tier. A step is drained after later ones have been committed."""
        if record.serial > self._last_noted_serial:
            self._last_noted_serial, self.nan_at_start = record.serial, record.nan_at_start
            self._highest = max(self._highest, record.step)

    def note_saved(self, new: StoredStep) -> None:
        """Now that a step is durable in the folder, remove any earlier save of it, and prune."""
        replaced = [step for step in self._steps if step.number == new.number]
        self._steps = sorted([new, *(step for step in self._steps if step not in replaced)], key=lambda s: s.number)
        self.note_committed(new.record)
        for step in replaced:
            if step.place.name != new.place.name:
                self._remove(step)
        self.prune()
        self._clean_up_unfinished()

    # Removing.

    def to_prune(self) -> list[StoredStep]:
        """A step that the user has removed or replaced must not be kept in the place of one that is still there."""
        looked_at: set[StoredStep] = set()
        while unwanted := to_prune(self._keep, self._steps):
            relied_on = [step for step in kept_by_comparison(self._keep, self._steps) if step not in looked_at]
            looked_at.update(relied_on)
            if not (gone := [step for step in relied_on if not _is_still_there(step)]):
                break
            self._steps = [step for step in self._steps if step not in gone]
        return unwanted

    def prune(self) -> list[StoredStep]:
        """Returns the steps that were removed."""
        removed = []
        held = {step.save for step in self.unannounced.copy()}
        unwanted = self.to_prune()
        self._has_held_steps = any(step.save in held for step in unwanted)
        for step in [step for step in unwanted if step.save not in held]:
            if step.metrics:
                self.warn_if_metric_is_unreported()
            if self._remove(step):
                self._steps = [other for other in self._steps if other is not step]
                removed.append(step)
                log.info("statekeep: pruned step %d in %s", step.number, printable(step.place))
        return removed

    def prune_what_was_held(self) -> None:
        if self._has_held_steps:
            self.prune()

    def _remove(self, step: StoredStep) -> bool:
        try:
            with commit.Transaction(step.place) as transaction:
                transaction.remove(step.save, self.check_lock)
        except OSError as error:  # The new step is safe, so this need not stop the job.
            log.warning("statekeep: could not remove %s: %s", printable(step.place), error)
            return False
        return True

    def _clean_up_unfinished(self) -> None:
        """What a job on another machine left counts as abandoned only later, so this is tried again and again."""
        for place in list(self._at_start.unfinished):
            with contextlib.suppress(OSError):
                if not place.is_link():
                    commit.clean_up(place)
                    place.remove_if_empty()
                if not any(name.startswith(".statekeep-") for name in place.names()):
                    self._at_start.unfinished.remove(place)

    def warn_if_metric_is_unreported(self) -> None:
        metric = self._keep.metric
        reported = sorted({key for step in self.in_both_tiers() for key in step.metrics})
        if metric and self._steps and metric not in reported:
            self._warn_once(
                "metric",
                f'Keep ranks by "{metric}", which was never reported (reported: {", ".join(reported) or "nothing"}). '
                f"Call run.report({metric}=...).",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._has_warned_of:
            self._has_warned_of.add(topic)
            warn(message)


def _is_unchanged(step: StoredStep) -> bool:
    """Whether the folder still holds that save, and nothing that the user has put in its place."""
    with contextlib.suppress(CheckpointError, NotADirectoryError):
        return not step.place.is_link() and folders.current_save(step.place) == step.save
    return False


def _is_still_there(step: StoredStep) -> bool:
    """A quicker look than `_is_unchanged`, since it is taken at many steps after every save."""
    with contextlib.suppress(OSError):
        names = step.place.names()
        has_files = step.record.nbytes == 0 or any(step.save in name for name in names)
        return not step.place.is_link() and folders.MANIFEST in names and has_files and steps.SET_ASIDE not in names
    return False
