"""Find the steps in a run's folder. A step is known by its manifest, never by its name."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import msgspec

from statekeep.errors import CorruptCheckpointError, parsing
from statekeep.native import folder as folders
from statekeep.native.manifest import StepRecord
from statekeep.runtime import threads
from statekeep.snapshot.tree import Branch, Snapshot
from statekeep.storage.base import Path

RUN_KEY = "__run__"
"""The top-level key under which a step holds the run's own counters and generators."""

SET_ASIDE = "SET-ASIDE.txt"


def without_run(snapshot: Snapshot) -> Snapshot:
    """The user's state alone, without a run's own counters and generators."""
    tree = snapshot.tree
    if type(tree) is not Branch or RUN_KEY not in tree.items:
        return snapshot
    items = {key: node for key, node in tree.items.items() if key != RUN_KEY}
    return dataclasses.replace(snapshot, tree=tree.with_items(items))


class StoredStep:
    """A step's folder, and what its manifest says of it. Users get a `Step`, which has less."""

    def __init__(self, place: Path, record: StepRecord) -> None:
        self.place, self.record = place, record
        self.number = record.step
        self.metrics = {name: float(value) for name, value in record.metrics.items()}


@dataclasses.dataclass
class Scan:
    """What a run's folder holds."""

    steps: list[StoredStep] = dataclasses.field(default_factory=list)
    """Oldest first, and each number once."""
    superseded: list[StoredStep] = dataclasses.field(default_factory=list)
    """Earlier saves of a step that was saved again under another name."""
    damaged: list[tuple[Path, CorruptCheckpointError]] = dataclasses.field(default_factory=list)
    """Folders whose manifest cannot be read, so that their step is unknown."""
    set_aside: list[Path] = dataclasses.field(default_factory=list)
    unfinished: list[Path] = dataclasses.field(default_factory=list)
    """Folders in which a save or a prune is under way, or was killed."""

    @property
    def is_empty(self) -> bool:
        return not (self.steps or self.damaged or self.set_aside)


class _StepOnly(msgspec.Struct):
    run: StepRecord | None = None


def scan(folder: Path) -> Scan:
    found = Scan()
    every: list[StoredStep] = []

    def look_at(name: str) -> None:
        # A step may be pruned while we look, and `/` refuses a name that no step could have.
        with contextlib.suppress(FileNotFoundError, ValueError):
            child = folder / name
            try:
                names = child.names()
            except PermissionError:
                if name == "lost+found":
                    return
                raise
            if any(name.startswith(".statekeep-") for name in names):
                found.unfinished.append(child)
            if not folders.is_checkpoint(child, names):
                return
            if SET_ASIDE in names:
                found.set_aside.append(child)
                return
            try:
                if (record := folders.read_manifest(child, _StepOnly).run) is not None:
                    with parsing(str(child)):
                        every.append(StoredStep(child, record))
            except CorruptCheckpointError as error:
                found.damaged.append((child, error))

    threads.for_each(folder.names(), look_at, 1 if folder.has_cheap_listing else folder.parallel_requests)
    every.sort(key=lambda step: (step.number, step.record.serial, step.place.name))
    found.steps = list({step.number: step for step in every}.values())
    # A copy that a user made has the same serial as its original, and is theirs to remove.
    serials = {step.record.serial for step in found.steps}
    found.superseded = [step for step in every if step.record.serial not in serials]
    found.damaged.sort(key=lambda item: item[0].name)
    found.set_aside.sort(key=str)
    return found


def latest(folder: Path) -> StoredStep | None:
    found = scan(folder)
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
