"""Prune a run's folder from outside the job."""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

from statekeep.api.inspect import verify
from statekeep.errors import CheckpointError, CorruptCheckpointError
from statekeep.formats.opening import open_snapshot
from statekeep.native import steps
from statekeep.native.steps import StoredStep
from statekeep.run.history import History, locked
from statekeep.run.retention import Keep
from statekeep.snapshot import tree as trees
from statekeep.snapshot.nan import names_with_nan
from statekeep.storage.base import Path


class Pruned(NamedTuple):
    removed: list[StoredStep]
    kept: list[StoredStep]


def prune(
    folder: Path, key: bytes | None, make_keep: Callable[[list[StoredStep]], Keep], template: str, *, dry_run: bool
) -> Pruned:
    """`make_keep` is given the steps, since they record the metric to rank by."""
    if folder.kind() != "folder":
        raise CheckpointError(f"{folder} is no run's folder.")
    with locked(folder) as lock:
        if not (found := steps.scan(folder, key, template).steps):
            raise CheckpointError(f"{folder} holds no steps to prune.")
        history = History(folder, key, template, make_keep(found), lock)
        latest = next((step for step in reversed(found) if not step.is_users), found[-1])
        history.adopt(found, latest)
        if history.to_prune():
            _search_for_nan([step for step in found if not step.is_users], key)
        removed = history.to_prune()
        if removed and not dry_run:
            try:
                verify(latest.place.for_users(), decryption_key=key)  # A run too prunes only once a step has loaded.
            except CorruptCheckpointError as error:
                raise CorruptCheckpointError(
                    f"{error}\nNothing was pruned, since the latest step is damaged."
                ) from None
            pruned = history.prune()
            if failed := [step for step in removed if step not in pruned]:
                raise CheckpointError(f"{folder}: steps {steps.list_numbers(failed)} could not be removed.")
        return Pruned(removed, [step for step in found if step not in removed])


def _search_for_nan(found: list[StoredStep], key: bytes | None) -> None:
    """Mark, in memory, the steps that were never searched, back to the newest without NaN."""

    @functools.cache
    def with_nan(step: StoredStep) -> set[str]:
        with open_snapshot(step.place, verify=False, key=key) as stored:
            arrays = trees.arrays(steps.without_run(stored).tree)
            return set(names_with_nan({name: array for array, name in arrays.items()}))

    def expected_in(step: StoredStep) -> Collection[str]:
        """If the run never noted what began with a NaN, its oldest step is the nearest thing to its start."""
        return with_nan(found[0]) if step.record.nan_at_start is None else step.record.nan_at_start

    for step in reversed(found):
        if step.record.has_nan is None:
            step.record.has_nan = any(name not in expected_in(step) for name in with_nan(step))
        if not step.record.has_nan:
            return
