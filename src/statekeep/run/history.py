"""A run's folder: which step to resume, what to call the next, and which to remove. Only rank 0 uses this."""

import contextlib
import itertools
import logging
import math

import msgspec

from statekeep.errors import CheckpointError, CorruptCheckpointError, printable, warn
from statekeep.native import commit, steps
from statekeep.native import folder as folders
from statekeep.native.manifest import FolderManifest, StepRecord
from statekeep.native.steps import StoredStep
from statekeep.run.retention import Keep, to_prune
from statekeep.storage.base import Path

log = logging.getLogger("statekeep")

_LOCK = ".statekeep-run.lock"


def check_template(name: str) -> None:
    try:
        example = name.format(step=1, epoch=1)
    except (KeyError, IndexError, ValueError, AttributeError):
        raise ValueError(f"name may use only {{step}} and {{epoch}}, and is {name!r}.") from None
    if example in ("", ".", "..") or "/" in example or "\\" in example:
        raise ValueError(f"name must give the name of one folder, and gives {example!r}.")


class NextSave(msgspec.Struct):
    """Where a step is to go. Rank 0 sends this to the others."""

    name: str
    record: StepRecord
    newest: tuple[str, int] | None
    """The folder and the number of the newest step so far."""


class History:
    def __init__(self, folder: Path, template: str, keep: Keep) -> None:
        self.folder, self._template, self._keep = folder, template, keep
        self._at_start = steps.Scan()
        self._steps: list[StoredStep] = []
        """Oldest first."""
        self._serial = 0
        self._has_warned_of_metric = False

    def lock(self, resources: contextlib.ExitStack) -> None:
        if folders.is_checkpoint(self.folder, self.folder.names()):
            raise CheckpointError(f"{self.folder} is one checkpoint. Give Run the folder that holds the steps.")
        if (unlock := (self.folder / _LOCK).lock()) is None:
            raise CheckpointError(f"{self.folder} is in use by another live job. Stop it, or use another folder.")
        resources.callback(unlock)

    def candidates(self, resume: str | int | bool) -> list[str]:
        """The folders to try to resume from, in order. An empty list means a fresh start."""
        found = self._at_start = steps.scan(self.folder)
        for place in found.unfinished:
            commit.clean_up(place)
            place.remove_if_empty()
        self._steps = list(found.steps)
        self._serial = max((step.record.serial for step in found.steps), default=0)
        if resume is False:
            if not found.is_empty:
                raise CheckpointError(f"{self.folder} holds steps, and resume is False. Use a new folder.")
            return []
        if resume == "latest":
            order = found.steps[::-1]
        elif resume == "best":
            order = steps.ranked(found.steps, self._keep.metric, self._keep.mode)
            if found.steps and not order:
                raise CheckpointError(f'{self.folder} has no step with a ranking metric, so none is "best".')
        elif not (order := [step for step in found.steps if step.number == resume]):
            held = ", ".join(str(step.number) for step in found.steps[-20:]) or "none"
            raise CheckpointError(f"{self.folder} has no step {resume}. Its whole steps: {held}.")
        if not order and not found.is_empty:
            self.raise_none_loads({})
        return [step.place.name for step in order]

    def raise_none_loads(self, failures: dict[str, str]) -> None:
        """`failures` has the error of each folder that was tried."""
        reasons = [*failures.values(), *(str(error) for _, error in self._at_start.damaged)]
        reasons += [f"{place} is set aside; see its {steps.SET_ASIDE}." for place in self._at_start.set_aside]
        lines = "\n".join(f"  {reason.splitlines()[0]}" for reason in reasons[:10])
        raise CorruptCheckpointError(
            f"{self.folder} holds steps, and none that was asked for loads:\n{lines}\n"
            "Repair one, or use a new folder to start afresh."
        )

    def note_resumed(self, name: str, failures: dict[str, str]) -> None:
        """Now that a step has loaded, set aside the damaged ones and any that are later."""
        resumed = next(step for step in self._steps if step.place.name == name)
        for place, error in self._at_start.damaged:
            log.warning("statekeep: passing over %s: %s", printable(place), error)
        damaged = failures | {place.name: str(error) for place, error in self._at_start.damaged}
        for step in self._at_start.superseded:
            self._remove(step)
        later = [step.place.name for step in self._steps if step.number > resumed.number]
        for other in dict.fromkeys([*reversed(later), *damaged]):
            steps.set_aside(self.folder / other, damaged.get(other, f"The run went back to step {resumed.number}."))
        self._steps = [step for step in self._steps if step.number <= resumed.number and step.place.name not in damaged]
        aside = f"; {len(later)} later set aside" if later else ""
        log.warning("statekeep: resumed from step %d in %s%s", resumed.number, printable(resumed.place), aside)

    def next_save(self, number: int, epoch: int, metrics: dict[str, float]) -> NextSave:
        earlier_save = next((step for step in self._steps if step.number == number), None)
        name = self._name_for(number, epoch, earlier_save.place.name if earlier_save else "")
        record = self._new_record(number, epoch, {**(earlier_save.metrics if earlier_save else {}), **metrics})
        return NextSave(name, record, (self._steps[-1].place.name, self._steps[-1].number) if self._steps else None)

    def _name_for(self, number: int, epoch: int, own_name: str) -> str:
        """The template's name, or that with the step's number added. A step that is saved again may reuse its own."""
        base = self._template.format(step=number, epoch=epoch)
        if own_name.startswith(f"{base}-{number}"):
            return own_name
        names = itertools.chain([base, f"{base}-{number}"], (f"{base}-{number}-{n}" for n in itertools.count(2)))
        return next(name for name in names if name == own_name or self._is_free(name))

    def _is_free(self, name: str) -> bool:
        place = self.folder / name
        return place.kind() != "file" and not {folders.MANIFEST, steps.SET_ASIDE} & set(place.names())

    def _new_record(self, number: int, epoch: int, metrics: dict[str, float]) -> StepRecord:
        self._serial += 1
        stored = {key: value if math.isfinite(value) else repr(value) for key, value in metrics.items()}
        return StepRecord(number, epoch, self._serial, stored, self._keep.metric, self._keep.mode)

    def add_metrics(self, number: int, metrics: dict[str, float]) -> None:
        for step in [step for step in self._steps if step.number == number]:
            contents = folders.read_manifest(step.place, FolderManifest)
            contents.run = self._new_record(number, step.record.epoch, {**step.metrics, **metrics})
            (step.place / folders.MANIFEST).write_bytes(folders.encode(contents, step.place))
            self.note_saved(StoredStep(step.place, contents.run))

    def note_saved(self, new: StoredStep) -> None:
        """Now that a step is durable, remove any earlier save of it, and the steps that `Keep` does not want."""
        replaced = [step for step in self._steps if step.number == new.number]
        self._steps = sorted([new, *(step for step in self._steps if step not in replaced)], key=lambda s: s.number)
        for step in replaced:
            if step.place.name != new.place.name:
                self._remove(step)
        for step in to_prune(self._keep, self._steps):
            if step.metrics:
                self.warn_if_metric_is_unreported()
            if self._remove(step):
                self._steps.remove(step)
                log.info("statekeep: pruned step %d in %s", step.number, printable(step.place))

    def _remove(self, step: StoredStep) -> bool:
        try:
            with commit.Transaction(step.place) as transaction:
                transaction.remove()
        except OSError as error:  # The new step is safe, so this need not stop the job.
            log.warning("statekeep: could not remove %s: %s", printable(step.place), error)
            return False
        return True

    def warn_if_metric_is_unreported(self) -> None:
        metric = self._keep.metric
        reported = sorted({key for step in self._steps for key in step.metrics})
        if metric and self._steps and metric not in reported and not self._has_warned_of_metric:
            self._has_warned_of_metric = True
            warn(
                f'Keep ranks by "{metric}", which was never reported (reported: {", ".join(reported) or "nothing"}). '
                f"Call run.report({metric}=...)."
            )
