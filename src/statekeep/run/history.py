"""A run's folder: which step to resume, what to call the next, and which to remove. Only rank 0 has one."""

import contextlib
import itertools
import logging

from statekeep.errors import CheckpointError, CorruptCheckpointError, printable, warn
from statekeep.formats import steps as scanning
from statekeep.formats.native import commit
from statekeep.formats.native import folder as folders
from statekeep.formats.native.manifest import FolderManifest, StepRecord
from statekeep.formats.steps import Step
from statekeep.run.retention import Keep, to_prune
from statekeep.storage import Path

log = logging.getLogger("statekeep")

_LOCK = ".statekeep-run.lock"


def check_template(name: str) -> None:
    try:
        example = name.format(step=1, epoch=1)
    except (KeyError, IndexError, ValueError, AttributeError):
        raise ValueError(f"name may use only {{step}} and {{epoch}}, and is {name!r}.") from None
    if example in ("", ".", "..") or "/" in example or "\\" in example:
        raise ValueError(f"name must give the name of one folder, and gives {example!r}.")


class History:
    def __init__(self, folder: Path, template: str, keep: Keep) -> None:
        self._folder, self._template, self._keep = folder, template, keep
        self._steps: list[Step] = []
        self._serial = 0
        self._flagged = False

    def lock(self, resources: contextlib.ExitStack) -> None:
        if folders.is_checkpoint(self._folder, self._folder.names()):
            raise CheckpointError(f"{self._folder} is one checkpoint. Give Run the folder that holds the steps.")
        if (release := (self._folder / _LOCK).lock()) is None:
            raise CheckpointError(f"{self._folder} is in use by another live job. Stop it, or use another folder.")
        resources.callback(release)

    def candidates(self, resume: str | int | bool) -> list[str]:
        """The steps to try, in order. None means a fresh start."""
        found = self._found = scanning.scan(self._folder)
        for place in found.marked:
            commit.sweep(place)
            place.tidy()
        self._steps = list(found.steps)
        self._serial = max((step._record.serial for step in found.steps), default=0)
        occupied = bool(found.steps or found.damaged or found.set_aside)
        if resume is False:
            if occupied:
                raise CheckpointError(f"{self._folder} holds steps, and resume is False. Use a new folder.")
            return []
        if resume == "latest":
            order = found.steps[::-1]
        elif resume == "best":
            order = scanning.ranked(found.steps, self._keep.metric, self._keep.mode)
            if found.steps and not order:
                raise CheckpointError(f'{self._folder} has no step with a ranking metric, so none is "best".')
        elif not (order := [step for step in found.steps if step.step == resume]):
            held = ", ".join(str(step.step) for step in found.steps[-20:]) or "none"
            raise CheckpointError(f"{self._folder} has no step {resume}. Its whole steps: {held}.")
        if occupied and not order:
            raise self.none_loads([])
        return [step._place.name for step in order]

    def none_loads(self, failures: list[tuple[str, str]]) -> CorruptCheckpointError:
        reasons = [text for _, text in failures] + [str(error) for _, error in self._found.damaged]
        reasons += [f"{place} is set aside; see its {scanning.SET_ASIDE}." for place in self._found.set_aside]
        lines = "\n".join(f"  {reason.splitlines()[0]}" for reason in reasons[:10])
        return CorruptCheckpointError(
            f"{self._folder} holds steps, and none that was asked for loads:\n{lines}\n"
            "Repair one, or use a new folder to start afresh."
        )

    def resumed(self, name: str, failures: list[tuple[str, str]]) -> None:
        """Now that a step has loaded, set aside the damaged ones and any that are later."""
        step = next(step for step in self._steps if step._place.name == name)
        for place, error in self._found.damaged:
            log.warning("statekeep: passing over %s: %s", printable(place), error)
        damaged = dict(failures) | {place.name: str(error) for place, error in self._found.damaged}
        for earlier in self._found.superseded:
            self._remove(earlier)
        later = [other._place.name for other in self._steps if other.step > step.step]
        for other in dict.fromkeys([*reversed(later), *damaged]):
            scanning.set_aside(self._folder / other, damaged.get(other, f"The run went back to step {step.step}."))
        self._steps = [other for other in self._steps if other.step <= step.step and other._place.name not in damaged]
        aside = f"; {len(later)} later set aside" if later else ""
        log.warning("statekeep: resumed from step %d in %s%s", step.step, printable(step._place), aside)

    def next_save(self, step: int, epoch: int, metrics: dict[str, float]) -> tuple[str, StepRecord, str | None]:
        """The folder for a step, its record, and the folder of the newest step so far."""
        same = next((other for other in self._steps if other.step == step), None)
        base = self._template.format(step=step, epoch=epoch)
        names = itertools.chain([base, f"{base}-{step}"], (f"{base}-{step}-{n}" for n in itertools.count(2)))
        own = same._place.name if same else ""
        name = own if own.startswith(f"{base}-{step}") else next(n for n in names if n == own or self._is_free(n))
        record = self._record(step, epoch, {**(same.metrics if same else {}), **metrics})
        return name, record, self._steps[-1]._place.name if self._steps else None

    def _record(self, step: int, epoch: int, metrics: dict[str, float]) -> StepRecord:
        self._serial += 1
        stored = {key: value if abs(value) < float("inf") else repr(value) for key, value in metrics.items()}
        return StepRecord(step, epoch, self._serial, stored, self._keep.metric, self._keep.mode)

    def add_metrics(self, number: int, metrics: dict[str, float]) -> None:
        for step in [step for step in self._steps if step.step == number]:
            contents = folders.read_manifest(step._place, FolderManifest)
            contents.run = self._record(number, step._record.epoch, {**step.metrics, **metrics})
            (step._place / folders.MANIFEST).write_bytes(folders.encode(contents, step._place))
            self.saved(step._place, contents.run)

    def _is_free(self, name: str) -> bool:
        place = self._folder / name
        return place.kind() != "file" and not {folders.MANIFEST, scanning.SET_ASIDE} & set(place.names())

    def saved(self, place: Path, record: StepRecord) -> None:
        """Called once the step is durable."""
        old = [step for step in self._steps if step.step == record.step]
        self._steps = [step for step in self._steps if step.step != record.step] + [Step._at(place, record)]
        self._steps.sort(key=lambda step: step.step)
        for step in old:
            if step._place.name != place.name:
                self._remove(step)
        for step in to_prune(self._keep, self._steps):
            if step.metrics:
                self.flag_unreported()
            if self._remove(step):
                self._steps.remove(step)
                log.info("statekeep: pruned step %d in %s", step.step, printable(step._place))

    def _remove(self, step: Step) -> bool:
        try:
            with commit.Change(step._place) as change:
                change.remove()
        except OSError as error:  # The new step is safe, so this need not stop the job.
            log.warning("statekeep: could not remove %s: %s", printable(step._place), error)
            return False
        return True

    def flag_unreported(self) -> None:
        metric = self._keep.metric
        reported = sorted({key for step in self._steps for key in step.metrics})
        if metric and self._steps and metric not in reported and not self._flagged:
            self._flagged = True
            warn(
                f'Keep ranks by "{metric}", which was never reported (reported: {", ".join(reported) or "nothing"}). '
                f"Call run.report({metric}=...)."
            )
