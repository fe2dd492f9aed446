"""Find the steps in a run's folder. A step is known by its manifest, never by its name."""

import contextlib
import dataclasses
import errno
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

import msgspec
import xxhash

from statekeep.errors import CheckpointError, CorruptCheckpointError, parsing, warn
from statekeep.native import folder as folders
from statekeep.native.manifest import ENCRYPTED, ArrayRecord, StepRecord
from statekeep.runtime import threads
from statekeep.snapshot import dtypes
from statekeep.snapshot.tree import Branch, Snapshot
from statekeep.storage.base import Path

T = TypeVar("T")

RUN_KEY = "__run__"
"""The top-level key under which a step holds the run's own counters and generators."""

LATER_KEY = "later"
"""Under `RUN_KEY`, in a step that shows the weights of a report: by name, the arrays as they were at the save point."""

SET_ASIDE = "SET-ASIDE.txt"
WENT_BACK = "The run went back to step"
"""How the reason starts, for a step that was set aside with nothing wrong with it."""

DEFAULT_TEMPLATE = "step_{step:08d}"


def without_run(snapshot: Snapshot) -> Snapshot:
    """The user's state alone, without a run's own counters and generators. Outside a step, the key is the user's."""
    tree = snapshot.tree
    if snapshot.step is None or type(tree) is not Branch or RUN_KEY not in tree.items:
        return snapshot
    items = {key: node for key, node in tree.items.items() if key != RUN_KEY}
    return dataclasses.replace(snapshot, tree=tree.with_items(items))


def without_run_entries(entries: Mapping[str, T]) -> dict[str, T]:
    return {name: entry for name, entry in entries.items() if not name.startswith(f"{RUN_KEY}/")}


def later_entries(entries: Mapping[str, T]) -> dict[str, T]:
    """By the names of the entries that they stand for."""
    prefix = f"{RUN_KEY}/{LATER_KEY}/"
    return {name.removeprefix(prefix): entry for name, entry in entries.items() if name.startswith(prefix)}


def size_of(arrays: Sequence[ArrayRecord]) -> int:
    return sum(math.prod(array.shape) * dtypes.parse(array.dtype).itemsize for array in arrays)


class StoredStep:
    """A step's folder, and what its manifest says of it. Users get a `Step`, which has less."""

    def __init__(
        self, place: Path, record: StepRecord, save: str, *, is_users: bool = False, is_encrypted: bool = False
    ) -> None:
        self.place, self.record, self.save, self.is_encrypted = place, record, save, is_encrypted
        self.number = record.step
        self.metrics = {name: float(value) for name, value in record.metrics.items()}
        self.is_users = is_users
        """Whether it is a link, or a folder that the user copied or renamed. A run never removes those."""


@dataclasses.dataclass
class Scan:
    """What a run's folder holds."""

    steps: list[StoredStep] = dataclasses.field(default_factory=list)
    """Oldest first, and each number once."""
    duplicates: list[StoredStep] = dataclasses.field(default_factory=list)
    """Other folders with one of those numbers: the user's, and earlier saves of a step under another name."""
    not_counted: list[StoredStep] = dataclasses.field(default_factory=list)
    """The user's links and copies that are of another run, or of a future that this one gave up."""
    damaged: list[tuple[Path, CorruptCheckpointError]] = dataclasses.field(default_factory=list)
    """Folders whose manifest cannot be read, so that their step is unknown."""
    set_aside: list[Path] = dataclasses.field(default_factory=list)
    given_up: list[StoredStep] = dataclasses.field(default_factory=list)
    """Those set aside because the run went back to an earlier step."""
    unfinished: list[Path] = dataclasses.field(default_factory=list)
    """Folders in which a save or a prune is under way, or was killed."""
    without_manifest: list[Path] = dataclasses.field(default_factory=list)
    """Folders with data files, and no sign of a save or a prune that would explain the missing manifest."""
    unreadable: list[tuple[Path, OSError]] = dataclasses.field(default_factory=list)
    others: list[tuple[Path, list[str]]] = dataclasses.field(default_factory=list)
    """Whatever else is there, each with what it holds if it is a folder."""

    @property
    def is_empty(self) -> bool:
        return not (self.steps or self.damaged or self.set_aside)


class _Summary(msgspec.Struct):
    save: str
    features: list[str] = []
    run: StepRecord | None = None


class _Arrays(msgspec.Struct):
    arrays: list[ArrayRecord]


def scan(folder: Path, key: bytes | None, template: str = DEFAULT_TEMPLATE, *, needs_key: bool = True) -> Scan:
    """`template` is the one that the run names its steps by. Without `needs_key`, encrypted steps have no metrics."""
    found = Scan()
    every: list[StoredStep] = []

    def look_at(name: str) -> None:
        with contextlib.suppress(ValueError):  # `/` refuses a name that no step could have.
            child = folder / name
            try:
                if (step := _classify(child, template, found, key, needs_key)) is not None:
                    every.append(step)
            except FileNotFoundError:  # It was pruned while we looked.
                pass
            except CorruptCheckpointError as error:
                found.damaged.append((child, error))
            except OSError as error:
                found.unreadable.append((child, error))

    threads.for_each(folder.names(), look_at, 1 if folder.has_cheap_listing else folder.parallel_requests)
    step_like = {_without_numbers(name) for name in (template.format(step=1, epoch=1), *(s.place.name for s in every))}
    for place, error in found.unreadable:
        if _without_numbers(place.name) in step_like or not _is_lasting(error):
            raise error  # To pass over what may be the latest step would be to go back in silence.

    _mark_those_from_other_runs(every, home_of(folder))
    counted = set(_of_this_run(every, found.given_up))
    found.not_counted = sorted((step for step in every if step not in counted), key=lambda step: step.number)
    every = sorted(counted, key=lambda s: (s.number, not s.is_users, s.record.serial, s.place.name))
    chosen = {step.number: step for step in every}
    found.steps = list(chosen.values())
    found.duplicates = [step for step in every if step is not chosen[step.number]]
    found.damaged.sort(key=lambda item: item[0].name)
    for places in (found.set_aside, found.without_manifest):
        places.sort(key=str)
    return found


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+(-\d+)*", "0", name)


def _is_lasting(error: OSError) -> bool:
    """Whether the error is about that one folder, as an outage or a failing disk is not."""
    return error.errno in (errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENOTCONN, errno.ESTALE)


def _classify(child: Path, template: str, found: Scan, key: bytes | None, needs_key: bool) -> StoredStep | None:
    """Returns the step that the child is, or else notes in `found` what it is."""
    names, is_link = child.names(), child.is_link()
    is_unfinished = any(name.startswith(".statekeep-") for name in names)
    if is_unfinished and not is_link:
        found.unfinished.append(child)
    if not folders.is_checkpoint(child, names):
        if not is_unfinished and any(map(folders.DATA_FILE.fullmatch, names)):
            found.without_manifest.append(child)
        elif not is_unfinished:
            found.others.append((child, names))
        return None
    if SET_ASIDE in names:
        found.set_aside.append(child)
        with contextlib.suppress(CheckpointError, IsADirectoryError):
            summary = folders.read_manifest(child, _Summary, None, needs_key=False)
            if summary.run and WENT_BACK.encode() in (child / SET_ASIDE).read_bytes(4096):
                found.given_up.append(StoredStep(child, summary.run, summary.save))
        return None
    summary = folders.read_manifest(child, _Summary, key, needs_key=needs_key)
    if (record := summary.run) is None:
        found.others.append((child, names))
        return None
    with parsing(str(child)):
        if record.time is None:
            record.time = (child / folders.MANIFEST).modified()
            record.nbytes = size_of(folders.read_manifest(child, _Arrays, key).arrays)
        is_users = is_link or not _has_its_own_name(child.name, record, template)
        return StoredStep(child, record, summary.save, is_users=is_users, is_encrypted=ENCRYPTED in summary.features)


def step_at(folder: Path, key: bytes | None, *, needs_key: bool = True) -> StoredStep | None:
    """None if the folder is no step, or has been set aside."""
    return _classify(folder, DEFAULT_TEMPLATE, Scan(), key, needs_key)


def _has_its_own_name(name: str, record: StepRecord, template: str) -> bool:
    if record.folder is not None:
        return name == record.folder
    bases = (each.format(step=record.step, epoch=record.epoch) for each in (template, DEFAULT_TEMPLATE))
    return any(re.fullmatch(rf"{re.escape(base)}(-{record.step}(-\d+)?)?", name) for base in bases)


def home_of(folder: Path) -> str:
    return xxhash.xxh64_hexdigest(os.fsencode(folder.canonical()))


def _mark_those_from_other_runs(steps: list[StoredStep], home: str) -> None:
    """Where no step was saved here, the whole folder may have been moved, so nothing can be told."""
    if saved_here := {step.record.run_id for step in steps if step.record.home == home and not step.is_users}:
        for step in steps:
            step.is_users |= step.record.run_id not in (None, *saved_here)


def _of_this_run(steps: list[StoredStep], given_up: list[StoredStep]) -> list[StoredStep]:
    """Once a run has steps of its own, the user's count only if they are of this run, and of no future it gave up."""
    saves_given_up = {step.save for step in given_up}
    steps = [step for step in steps if not step.is_users or step.save not in saves_given_up]
    if not (own := [step for step in steps if not step.is_users]):
        return steps
    run_ids = {step.record.run_id for step in own}

    def counts(step: StoredStep) -> bool:
        is_related = step.record.run_id in (None, *run_ids) or None in run_ids
        return is_related and not is_overtaken(step, own)

    return [step for step in steps if not step.is_users or counts(step)]


def is_overtaken(step: StoredStep, by: list[StoredStep]) -> bool:
    """Whether the run has saved a lower step since, and so went back to before this one."""
    return any(other.number < step.number and other.record.serial > step.record.serial for other in by)


def latest(folder: Path, key: bytes | None, *, needs_key: bool = True) -> StoredStep | None:
    found = scan(folder, key, needs_key=needs_key)
    for place, error in found.damaged:
        raise CorruptCheckpointError(
            f"{error}\nSo the latest step of {folder} is unknown. Name a step's own folder, or remove {place.name}."
        )
    return found.steps[-1] if found.steps else None


def recorded_ranking(steps: Sequence[StoredStep]) -> tuple[str, str] | None:
    """The metric and the mode that the run last ranked its steps by."""
    return next(((step.record.metric, step.record.mode) for step in reversed(steps) if step.record.metric), None)


def ranked(steps: Sequence[StoredStep], metric: str | None = None, mode: str = "min") -> list[StoredStep]:
    """The steps that have the metric, best first. By default, the metric that the run last ranked by."""
    if metric is None:
        if (recorded := recorded_ranking(steps)) is None:
            return []
        metric, mode = recorded
    sign = 1 if mode == "min" else -1
    scored = [step for step in steps if not math.isnan(step.metrics.get(metric, math.nan))]
    return sorted(scored, key=lambda step: (sign * step.metrics[metric], step.number))


def set_aside(place: Path, reason: str) -> None:
    text = f"statekeep will not resume from this step or prune it. Delete this file to undo that.\n\n{reason}\n"
    (place / SET_ASIDE).write_bytes(text.encode())


def choose(folder: Path, which: int | str, key: bytes | None) -> StoredStep:
    """The step with this number, or the "latest" or "best" one. Only "best" cannot do without the key."""
    # A key that is given is used, since what a manifest shows in the clear may have been altered.
    needs_key = key is not None or which == "best"
    if which == "latest":
        step = latest(folder, key, needs_key=needs_key)
    else:
        found = scan(folder, key, needs_key=needs_key).steps
        step = next(iter(ranked(found) if which == "best" else (s for s in found if s.number == which)), None)
        if step is None and found and which == "best":
            raise CheckpointError(f'{folder} has no step with a ranking metric, so none is "best".')
        if step is None and found:
            raise CheckpointError(f"{folder} has no step {which}. Its whole steps: {list_numbers(found)}.")
    if step is None:
        raise CheckpointError(f"{folder} is no run's folder with steps in it, so no step can be chosen.")
    return step


def warn_if_part_of_a_run(folder: Path) -> None:
    """For a folder that is about to get a checkpoint which is no step."""
    with contextlib.suppress(CheckpointError, OSError):
        names = folder.names()
        if folders.MANIFEST in names:
            if folders.read_manifest(folder, _Summary, None, needs_key=False).run is not None:
                warn(
                    f"{folder} is a step of a run, and after this save no run will resume from it. Use another folder."
                )
        elif not all(name.startswith(".statekeep-") for name in names) and scan(folder, None, needs_key=False).steps:
            warn(
                f"{folder} holds a run's steps, which this save hides. Save to a folder of its own, and remove "
                f"{folder / folders.MANIFEST} to use the run again."
            )


def list_numbers(steps: Sequence[StoredStep]) -> str:
    return ", ".join(str(step.number) for step in steps[-20:]) or "none"


def scan_as_shown(folder: Path) -> Scan:
    """What can be seen of the steps without a key."""
    return scan(folder, None, needs_key=False)


def is_run(folder: Path) -> bool:
    if folder.kind() != "folder" or folders.is_checkpoint(folder, folder.names()):
        return False
    found = scan_as_shown(folder)
    return not found.is_empty or bool(found.without_manifest)
