"""Find the steps in a run's folder. A step is known by its manifest, never by its name."""

import contextlib
import dataclasses
import math
import pathlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from statekeep.errors import CorruptCheckpointError
from statekeep.formats.base import parsing
from statekeep.formats.native import folder as folders
from statekeep.formats.native.manifest import StepRecord
from statekeep.state import workers
from statekeep.storage import Path

SET_ASIDE = "SET-ASIDE.txt"


@dataclasses.dataclass(frozen=True)
class Step:
    """One whole checkpoint of a run."""

    step: int
    path: pathlib.Path | str
    """A `pathlib.Path`, or the URL in a bucket."""
    metrics: dict[str, float]
    _place: Path = dataclasses.field(repr=False, compare=False)
    _record: StepRecord = dataclasses.field(repr=False, compare=False)

    @classmethod
    def _at(cls, place: Path, record: StepRecord) -> "Step":
        path = pathlib.Path(str(place)) if place.has_locks else str(place)
        return cls(record.step, path, {key: float(value) for key, value in record.metrics.items()}, place, record)


class Scan(NamedTuple):
    steps: list[Step]
    """Oldest first, and each step once."""
    superseded: list[Step]
    """Earlier saves of a step that was saved again under another name."""
    damaged: list[tuple[Path, CorruptCheckpointError]]
    """Folders whose manifest cannot be read, so that their step is unknown."""
    set_aside: list[Path]
    marked: list[Path]
    """Folders in which a save or a prune is under way, or was killed."""


class _Summary(msgspec.Struct):
    run: StepRecord | None = None


def scan(folder: Path) -> Scan:
    found = Scan([], [], [], [], [])
    every: list[Step] = []

    def look(name: str) -> None:
        # A step may be pruned while we look, and a name may be none that a step could have.
        with contextlib.suppress(FileNotFoundError, ValueError):
            child = folder / name
            try:
                names = child.names()
            except PermissionError:
                if name == "lost+found":
                    return
                raise
            if any(name.startswith(".statekeep-") for name in names):
                found.marked.append(child)
            if not folders.is_checkpoint(child, names):
                return
            if SET_ASIDE in names:
                found.set_aside.append(child)
                return
            try:
                if (record := folders.read_manifest(child, _Summary).run) is not None:
                    with parsing(str(child)):
                        every.append(Step._at(child, record))
            except CorruptCheckpointError as error:
                found.damaged.append((child, error))

    workers.for_each(folder.names(), look, 1 if folder.has_locks else folder.threads)
    every.sort(key=lambda step: (step.step, step._record.serial, step._place.name))
    found.steps.extend({step.step: step for step in every}.values())
    kept = set(map(id, found.steps))
    # A copy that a user made has the same serial as its original, and is theirs to remove.
    serials = {step._record.serial for step in found.steps}
    found.superseded.extend(s for s in every if id(s) not in kept and s._record.serial not in serials)
    found.damaged.sort(key=lambda item: item[0].name)
    found.set_aside.sort(key=str)
    return found


def ranked(steps: Sequence[Step], metric: str | None = None, mode: str = "min") -> list[Step]:
    """The steps that have the metric, best first. By default, the metric that the run last ranked by."""
    if metric is None:
        recorded = [step._record for step in steps if step._record.metric]
        if not recorded:
            return []
        metric, mode = recorded[-1].metric, recorded[-1].mode
    key = str(metric)
    sign = 1 if mode == "min" else -1
    scored = [step for step in steps if not math.isnan(step.metrics.get(key, math.nan))]
    return sorted(scored, key=lambda step: (sign * step.metrics[key], step.step))


def set_aside(place: Path, reason: str) -> None:
    text = f"statekeep will not resume from this step or prune it. Delete this file to undo that.\n\n{reason}\n"
    (place / SET_ASIDE).write_bytes(text.encode())
