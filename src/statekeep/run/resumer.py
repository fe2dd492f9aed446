"""Find the step to go on from, in either tier or in another run, and put it into the state."""

import contextlib
import errno
import functools
import warnings
from collections.abc import Callable, Sequence

from statekeep.distributed.group import Group
from statekeep.errors import (
    CheckpointError,
    CheckpointWarning,
    CorruptCheckpointError,
    UnsupportedValueError,
    log,
    printable,
)
from statekeep.native import steps
from statekeep.native.manifest import StepRecord
from statekeep.native.steps import StoredStep
from statekeep.run.choosing import Candidates
from statekeep.run.history import History
from statekeep.run.nan_alarm import NanAlarm
from statekeep.run.record import Resumed
from statekeep.run.restorer import Restorer
from statekeep.run.tier import claim
from statekeep.run.tier.tier import LocalTier
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.nan import names_with_nan
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Path


class Resumer:
    """Every rank must make the same calls."""

    def __init__(
        self, history: History, group: Group, restorer: Restorer, nan_alarm: NanAlarm, capture: Callable[[], Snapshot]
    ) -> None:
        self._history, self._group, self._restorer = history, group, restorer
        self._nan_alarm, self._capture = nan_alarm, capture
        self._failures: dict[str, str] = {}
        """The error of each folder that has been tried."""
        self.first_arrays: set[str] | None = None
        """The names of the arrays that the program started with, if it had to look."""

    def resume(self, which: str | int | bool, fork_of: Path | None, tier: LocalTier | None) -> Resumed | None:
        """None on a fresh start."""
        if tier is None:
            has_claim = self._group.on_leader("choose a step", self._scan_for_claim, bool)
            resumed = self._from_folder(which, fork_of, ())
            if has_claim:
                self._group.on_leader("resume", self._give_up_local_steps)
            return resumed
        resumed, damaged = None, None
        if (newest := tier.survey(which)) is not None:
            self._look_at_first_state(newest.record, will_be_restored=True)
            resumed, damaged = self._try(tier.folder / newest.name, newest.record), newest.name
        if resumed is None:
            tier.drain_now(without=damaged)
            resumed = self._from_folder(which, fork_of, tier.nearer_copies())
        tier.begin()
        return resumed

    def _scan_for_claim(self) -> bool:
        return any(place.name == claim.FILE for place, _ in self._history.scan().others)

    def _give_up_local_steps(self) -> None:
        self._history.check_lock()
        (self._history.folder / claim.FILE).remove()
        log.warning("statekeep: the last launch had a local tier and this has none, so undrained steps are given up")

    def _from_folder(self, which: str | int | bool, fork_of: Path | None, copies: Sequence[Path]) -> Resumed | None:
        """Try each candidate in turn, falling back past the damaged ones."""
        history, group = self._history, self._group
        candidates = group.on_leader("choose a step", lambda: history.candidates(which), Candidates)
        first = candidates.records[0] if candidates.records else None
        self._look_at_first_state(first, will_be_restored=bool(first or fork_of))
        if fork_of is not None and first is None:
            return self._fork(fork_of)
        for name, record in zip(candidates.names, candidates.records, strict=True):
            if group.maximum(bool(copies))[0]:
                (place := history.folder / name).nearer_copies = copies
                if (resumed := self._try(place, record, is_last_try=False)) is not None:
                    return resumed
            if (resumed := self._try(history.folder / name, record)) is not None:
                return resumed
        if self._failures:
            group.on_leader("resume", lambda: history.raise_none_loads(self._failures))
        return None

    def _try(self, place: Path, record: StepRecord, *, is_last_try: bool = True) -> Resumed | None:
        history, group = self._history, self._group
        try:
            resumed = self._restorer.restore(StoredStep(place, record, "", is_encrypted=history.key is not None))
        except CorruptCheckpointError as error:
            if is_last_try:
                self._failures[place.name] = str(error)
            if group.rank == 0:
                tried = printable(place.name) if is_last_try else "the local tier"
                log.warning("statekeep: falling back from %s: %s", tried, str(error).splitlines()[0])
            return None
        with_nan = None
        if self._nan_alarm.is_on and record.has_nan is None:
            with_nan = self._names_with_nan(lambda: trees.arrays(self._restorer.own_tree()))
        note_resumed = functools.partial(
            history.note_resumed, place.name, self._failures, with_nan, is_read_in_place=is_last_try
        )
        record.has_nan = group.on_leader("resume", note_resumed, StepRecord).has_nan
        if record.has_nan:
            self._nan_alarm.warn_of_resuming(record.step, history.newest_without_nan())
        return resumed

    def _look_at_first_state(self, step: StepRecord | None, *, will_be_restored: bool) -> None:
        """Refuse now what the first save, hours from now, would. And note which arrays hold a NaN from the start."""
        is_known = step is not None and (step.nan_at_start is not None or not self._nan_alarm.is_on)
        if is_known or self.first_arrays is not None:
            return
        arrays = {}
        with self._group.together("check the state"), contextlib.ExitStack() as leniently:
            if will_be_restored:  # It may lack values until then, as a model on the meta device does.
                leniently.enter_context(contextlib.suppress(UnsupportedValueError))
                leniently.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore", CheckpointWarning)
            arrays = trees.arrays(self._capture().tree)
        self.first_arrays = set(arrays.values())
        if self._nan_alarm.is_on:
            self._history.nan_at_start = self._names_with_nan(lambda: arrays)

    def _names_with_nan(self, arrays: Callable[[], dict[Array, str]]) -> list[str]:
        """Rank 0 gets those of every rank."""
        with self._group.together("search the state for NaN") as exchange:
            own = names_with_nan({name: array for array, name in arrays().items()})
            return sorted({name for names in exchange.gather(own, list[str]) or () for name in names})

    def _fork(self, source: Path) -> Resumed:
        child, record = self._group.on_leader(
            "find start_from", lambda: _step_to_fork(source, self._history.key), tuple[str, StepRecord]
        )
        record.goes_on, record.finished = record.goes_on or record.finished, False
        resumed = self._restorer.restore(StoredStep(source / child if child else source, record, ""))
        if record.nan_at_start is not None:
            self._history.nan_at_start = record.nan_at_start
        if self._group.rank == 0:
            log.warning("statekeep: started from step %d in %s", record.step, printable(resumed.step.place))
        return resumed


def _step_to_fork(source: Path, key: bytes | None) -> tuple[str, StepRecord]:
    """The name of the step's folder in `source`, which is empty if `source` is the step, and its record."""
    if source.kind() is None:
        raise FileNotFoundError(errno.ENOENT, "start_from names nothing", str(source))
    if source.kind() == "folder":
        if (step := steps.step_at(source, key)) is not None:
            if source.expected_step not in (None, step.number):
                raise FileNotFoundError(errno.ENOENT, f"Step {source.expected_step} has been pruned", str(source))
            return "", step.record
        if (step := steps.latest(source, key)) is not None:
            return step.place.name, step.record
    raise CheckpointError(
        f"start_from must be a step of a run, or a run's folder, and {source} is neither. To start from the weights "
        "in another checkpoint, call statekeep.restore before entering the run."
    )
