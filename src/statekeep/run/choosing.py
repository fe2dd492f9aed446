"""Which of a run's steps to try to resume from, and in which order."""

import msgspec

from statekeep.errors import CheckpointError, CorruptCheckpointError, listing, warn
from statekeep.native import steps
from statekeep.native.manifest import StepRecord
from statekeep.native.steps import StoredStep
from statekeep.run.earlier_work import signs_of_earlier_work
from statekeep.run.retention import Keep
from statekeep.storage.base import Path


class Candidates(msgspec.Struct):
    """Rank 0 sends this to the others."""

    names: list[str]
    """The folders to try to resume from, in order. Empty means a fresh start."""
    records: list[StepRecord]


def candidates(folder: Path, found: steps.Scan, resume: str | int | bool, keep: Keep) -> Candidates:
    order = _order(folder, found, resume, keep)
    if not order and not found.is_empty:
        raise none_loads(folder, found, {})
    if order and resume == "latest":
        _warn_of_later_steps_from_other_runs(found, order[0])
    if not order and resume is not False and (signs := signs_of_earlier_work(found)):
        warn(
            f"{folder} has no step to resume, so the run starts from 0. But it holds earlier work:\n"
            f"{listing(signs)}\nIf a copy broke off, finish it. To go on from a checkpoint that is no step, "
            "call statekeep.restore before entering the run. To start afresh without this warning, move these away."
        )
    # If a step turns out to be damaged, a copy of it is as good.
    order = [each for step in order for each in (step, *(d for d in found.duplicates if d.save == step.save))]
    return Candidates([step.place.name for step in order], [step.record for step in order])


def _order(folder: Path, found: steps.Scan, resume: str | int | bool, keep: Keep) -> list[StoredStep]:
    if resume is False:
        if not found.is_empty:
            raise CheckpointError(f"{folder} holds steps, and resume is False. Use a new folder.")
        return []
    if resume == "latest":
        return found.steps[::-1]
    if resume == "best":
        order = steps.ranked(found.steps, keep.metric, keep.mode)
        if found.steps and not order:
            raise CheckpointError(f'{folder} has no step with a ranking metric, so none is "best".')
    elif not (order := [step for step in found.steps if step.number == resume]):
        raise CheckpointError(f"{folder} has no step {resume}. Its whole steps: {steps.list_numbers(found.steps)}.")
    return order


def none_loads(folder: Path, found: steps.Scan, failures: dict[str, str]) -> CorruptCheckpointError:
    """`failures` has the error of each folder that was tried."""
    reasons = [*failures.values(), *(str(error) for _, error in found.damaged)]
    reasons += [f"{place} is set aside; see its {steps.SET_ASIDE}." for place in found.set_aside]
    lines = "\n".join(f"  {reason.splitlines()[0]}" for reason in reasons[:10])
    return CorruptCheckpointError(
        f"{folder} holds steps, and none that was asked for loads:\n{lines}\n"
        "Repair one, or use a new folder to start afresh."
    )


def _warn_of_later_steps_from_other_runs(found: steps.Scan, latest: StoredStep) -> None:
    for step in found.not_counted[::-1]:
        if step.number > latest.number and step.record.run_id != latest.record.run_id:
            warn(
                f"{step.place} is step {step.number} of another run, so this one resumes from its own step "
                f"{latest.number}. To go on from the other, put it in a new folder and run there."
            )
            return
