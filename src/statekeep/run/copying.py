"""Copy a run's folder, or one checkpoint, from outside the job."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from statekeep.errors import CheckpointError, CorruptCheckpointError, FormatError, ReplacedError, missing_file, warn
from statekeep.formats.opening import open_snapshot
from statekeep.native import copying, steps
from statekeep.native import folder as folders
from statekeep.native.steps import StoredStep
from statekeep.run.history import locked
from statekeep.storage.base import Path


class Copied(NamedTuple):
    step: int | None
    source: Path
    dest: Path
    nbytes: int = 0
    """How much was sent."""
    was_there: bool = False
    was_set_aside: bool = False
    damage: CorruptCheckpointError | None = None


def copy(source: Path, dest: Path, which: int | str | None, key: bytes | None) -> Iterator[Copied]:
    """A run goes into a run, as does the step of it that `which` chooses. Any other checkpoint becomes `dest`.

    Only choosing the best step needs the key.
    """
    dest.check_writable()
    if which is not None:
        yield from _copy_steps([steps.choose(source, which, key)], dest)
    elif steps.is_run(source):
        found = steps.scan_as_shown(source)
        yield from (Copied(None, place, dest / place.name, damage=error) for place, error in found.damaged)
        for place in found.without_manifest:
            yield Copied(None, place, dest / place.name, damage=missing_file(str(place), folders.MANIFEST))
        yield from _copy_steps(found.steps, dest, whole_run=found)
    elif (
        source.kind() == "folder"
        and steps.is_run(dest)
        and (step := steps.step_at(source, None, needs_key=False)) is not None
    ):
        yield from _copy_steps([step], dest)
    else:
        sent = copying.copy_folder(source, dest) if source.kind() == "folder" else copying.copy_file(source, dest)
        _warn_if_base_is_missing(dest, key)
        step = steps.step_at(source, None, needs_key=False) if source.kind() == "folder" else None
        yield Copied(step.number if step else None, source, dest, sent or 0, was_there=sent is None)


def _warn_if_base_is_missing(copy: Path, key: bytes | None) -> None:
    with contextlib.suppress(FormatError), open_snapshot(copy, key=key) as stored:
        try:
            stored.check()
        except CorruptCheckpointError as error:
            warn(f"{error} Its bases are not copied with it; convert makes a whole checkpoint of it.")


def _copy_steps(chosen: list[StoredStep], dest: Path, whole_run: steps.Scan | None = None) -> Iterator[Copied]:
    """Oldest first, so that a copy which breaks off leaves a run that resumes from an earlier step."""
    with locked(dest) as lock:
        _check_same_run(chosen, dest)
        copied_files: dict[Hashable, Path] = {}
        for step in chosen:
            target = dest / step.place.name
            try:
                sent = copying.copy_folder(step.place, target, guard=lock.check, copied_files=copied_files)
            except CorruptCheckpointError as error:
                yield Copied(step.number, step.place, target, damage=error)
            except (FileNotFoundError, ReplacedError):
                if (step.place / folders.MANIFEST).kind():  # Otherwise a live job has pruned it meanwhile.
                    raise
            else:
                yield Copied(step.number, step.place, target, sent or 0, was_there=sent is None)
        if whole_run is not None and chosen:
            for step in _given_up_since(whole_run, steps.scan_as_shown(dest).steps):
                lock.check()
                steps.set_aside(step.place, f"{steps.WENT_BACK} {chosen[-1].number} or an earlier one.")
                yield Copied(step.number, step.place, step.place, was_set_aside=True)


def _given_up_since(source: steps.Scan, copies: list[StoredStep]) -> list[StoredStep]:
    """The steps of an earlier copy that the run has gone back from. Left, they would be the copy's latest."""
    current, given_up = ({step.save for step in each} for each in (source.steps, source.given_up))
    of_a_known_run = [step for step in source.steps if step.record.run_id]
    return [
        step
        for step in copies
        if step.save not in current and not step.is_users
        if step.save in given_up or steps.is_overtaken(step, of_a_known_run)
    ]


def _check_same_run(chosen: list[StoredStep], dest: Path) -> None:
    ours, theirs = (
        {step.record.run_id for step in each} - {None} for each in (chosen, steps.scan_as_shown(dest).steps)
    )
    if ours and theirs and ours.isdisjoint(theirs):
        raise CheckpointError(f"{dest} holds the steps of another run, so nothing was copied. Copy to a new folder.")
