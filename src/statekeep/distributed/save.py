"""Save a folder checkpoint from any number of ranks, with one commit for all.

In `plan`, each rank sends rank 0 an `Offer`, and replies to its questions until it gets an `Order`. In
`PlannedSave.write` it writes its files and sends a `Report`. Rank 0 commits the manifest, and answers with
the `Outcome`.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import msgspec

from statekeep.distributed import shared_folder
from statekeep.distributed.exchange import Exchange, GaveUp, NotShared
from statekeep.distributed.group import Group
from statekeep.distributed.joining import Plan
from statekeep.distributed.leader import Leader
from statekeep.distributed.messages import Answer, Offer, Order, Outcome, Reply, Report
from statekeep.distributed.part import Part, Receipt
from statekeep.errors import CheckpointError
from statekeep.native import commit, encryption
from statekeep.native import folder as folders
from statekeep.native.destination import Destination
from statekeep.native.folder_writer import DataFileWriter, LinkSource, group_into_files
from statekeep.native.manifest import StepRecord
from statekeep.native.steps import later_entries, size_of, warn_if_part_of_a_run, without_run_entries
from statekeep.runtime import progress
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.nan import names_with_nan
from statekeep.snapshot.tree import Branch, Snapshot
from statekeep.storage.base import Path, as_path, no_guard

_ANSWER: Any = Answer
_REPLY: Any = Reply


@dataclasses.dataclass(frozen=True)
class JointSave:
    """What to save where. One process is a group too."""

    group: Group
    dest: Destination
    writers: Collection[int] | None = None
    """The ranks that may write what several hold."""
    step: StepRecord | None = None
    link_from: LinkSource | None = None
    finds_nan: bool = False
    """Whether to look through the arrays for NaN, and mark the step."""
    known_arrays: Collection[str] = ()
    """The names of the arrays that this rank had before. A new one that comes with a NaN is no alarm by itself."""
    guard: Callable[[], None] = no_guard
    """Called on rank 0 just before the commit, which it may refuse."""
    is_shared: bool = True
    """Whether the ranks must all see one folder. If not, rank 0's gets the manifest, and each its own ranks' files."""

    @property
    def folder(self) -> Path:
        return as_path(self.dest.place, "A folder checkpoint")

    def exchange(self, channel: int) -> Exchange:
        return self.group.together(f"save {self.folder.name}", channel)


def plan(save: JointSave, capture: Callable[[], Snapshot]) -> "tuple[PlannedSave, Snapshot]":
    """Returns the plan, and the arrays that this rank must write. Follow it with the plan's `write` or `fail`.

    The state is captured in here, so that a rank which cannot capture it tells the others.
    """
    channel, leader = save.group.new_channel(), Leader(save.writers)
    with contextlib.ExitStack() as on_error:
        transaction = on_error.enter_context(commit.Transaction(save.folder))

        def begin_save() -> str:
            transaction.begin(overwrite=save.dest.overwrite)
            if save.step is None:
                warn_if_part_of_a_run(save.folder)
            return transaction.save

        part, order = _agree(save.group, lambda: save.exchange(channel), capture, leader, begin_save, save.dest)
        order = (
            order if save.dest.key is None else msgspec.structs.replace(order, branches=[])
        )  # They would name files.
        receipt, parts = part.follow(order)
        on_error.pop_all()
    to_write = Branch("list", {number: Branch("dict", arrays) for number, arrays in enumerate(parts)})
    return PlannedSave(save, channel, receipt, order, leader.plan, transaction), Snapshot(to_write)


def check(group: Group, capture: Callable[[], Snapshot]) -> None:
    """Raise, on every rank, if the ranks' states do not make up one checkpoint. No array is read."""
    _agree(group, lambda: group.together("check the state"), capture, Leader(None, compares=False), lambda: "")


def _agree(
    group: Group,
    new_exchange: Callable[[], Exchange],
    capture: Callable[[], Snapshot],
    leader: Leader,
    begin_save: Callable[[], str],
    dest: Destination | None = None,
) -> tuple[Part, Order]:
    with new_exchange() as exchange:
        part = Part(capture(), is_alone=group.size == 1)
        offer = part.offer()
        if dest is not None:
            offer.settings = encryption.fingerprint(dest.key), dest.base.identity if dest.base else ""
        offers = exchange.gather(offer, Offer)
        _check_same_settings(offers or ())
        talk = leader.lead(part, offers or (), begin_save)
        answer: Answer = exchange.scatter(next(talk) if offers else None, _ANSWER)
    while not isinstance(answer, Order):
        with new_exchange() as exchange:
            replies = exchange.gather(part.reply(answer), _REPLY)
            answer = exchange.scatter(talk.send(replies) if replies else None, _ANSWER)
    return part, answer


def _check_same_settings(offers: Sequence[Offer]) -> None:
    for rank, offer in enumerate(offers):
        for option, own, first in zip(("encryption_key", "base"), offer.settings, offers[0].settings, strict=True):
            if own != first:
                raise CheckpointError(f"Rank {rank} has another {option} than rank 0, so nothing was saved.")


@dataclasses.dataclass(frozen=True)
class PlannedSave:
    """A save that the ranks have agreed on. Any thread may finish it."""

    save: JointSave
    channel: int
    receipt: Receipt
    order: Order
    plan: Plan | None
    """On rank 0."""
    transaction: commit.Transaction
    """Only rank 0's has been begun."""

    @property
    def nbytes(self) -> int:
        return self.receipt.nbytes

    @property
    def names(self) -> list[str]:
        return [*self.receipt.shared, *(array.name for array in self.receipt.per_rank_arrays)]

    def files(self, arrays: Snapshot) -> list[dict[Array, str]]:
        """What each file is to hold of the arrays that `plan` gave, unless some turn out to be unchanged."""
        files = group_into_files([part.items for part in arrays.tree.items.values()], self.order.branches)
        return [dict(zip(file.values(), file, strict=True)) for file in files.values()]

    def write(self, arrays: Snapshot) -> Outcome:
        """`arrays` is what `plan` gave, or a copy of it."""
        save, parts = self.save, [part.items for part in arrays.tree.items.values()]
        with self._finishing() as (exchange, files):
            with_nan = self._names_with_unexpected_nan(parts)
            may_have_diverged = any(name in save.known_arrays or not save.known_arrays for name in with_nan)
            with progress.storing():
                written = files.write(parts, self.order.branches, save.link_from)
            if not written and save.is_shared:
                shared_folder.check_save_is_seen(save.group, save.folder, self.order.save)
            reports = exchange.gather(
                self.receipt.report(written, with_nan, may_have_diverged=may_have_diverged), Report
            )
            outcomes = None if reports is None else [self._commit(reports)] * save.group.size
            return exchange.scatter(outcomes, Outcome)

    def _names_with_unexpected_nan(self, parts: list[dict[str, Array]]) -> list[str]:
        if not self.save.finds_nan or self.save.step is None:
            return []
        expected = set(self.save.step.nan_at_start or ())
        views = [*map(without_run_entries, parts), *map(later_entries, parts)]
        unexpected = ({name: array for name, array in view.items() if name not in expected} for view in views)
        return sorted({name for view in unexpected for name in names_with_nan(view)})

    def _commit(self, reports: list[Report]) -> Outcome:
        assert self.plan is not None
        save, step = self.save, self.save.step
        if save.is_shared:
            files = [[file.name for file in report.files] for report in reports]
            shared_folder.check_files_are_seen(save.group, save.folder, files)
        new_nan = sorted({name for report in reports for name in report.with_nan})
        if step is not None:
            step = msgspec.structs.replace(step, time=time.time())
            if save.finds_nan:
                step.has_nan = any(report.may_have_diverged for report in reports)
                if not step.has_nan:
                    step.nan_at_start, new_nan = sorted({*(step.nan_at_start or ()), *new_nan}), []
        manifest = self.plan.manifest(reports, self.order.save, step, save.dest.base.record if save.dest.base else None)
        if step is not None:
            step.nbytes = size_of(manifest.arrays)
        with progress.storing():
            self.transaction.commit(
                folders.encode(manifest, save.folder, save.dest.key),
                [file.name for file in manifest.files],
                overwrite=save.dest.overwrite,
                read_only=save.dest.read_only,
                guard=save.guard,
            )
        return Outcome(self.order.save, step, new_nan[:10])

    def fail(self, error: BaseException) -> None:
        """In place of `write`: tell the other ranks, and clean up."""
        with contextlib.suppress(Exception), self._finishing():
            raise error

    @contextlib.contextmanager
    def _finishing(self) -> Iterator[tuple[Exchange, DataFileWriter]]:
        group = self.save.group
        files = DataFileWriter(
            self.save.dest, self.order.save, None if group.is_local else group.rank, self.receipt.boxes
        )
        with self.transaction, self.save.dest.closing():
            try:
                with self.save.exchange(self.channel) as exchange:
                    yield exchange, files
            except GaveUp:
                files.discard()  # Rank 0 may have cleaned the folder up before a late rank wrote to it.
                raise
            except NotShared:
                files.discard()
                if group.rank:
                    self.save.folder.remove_if_empty()
                raise
            except CheckpointError:
                if group.is_broken and self.plan is None:  # Rank 0 may or may not have committed.
                    commit.leave_marker(self.save.folder, self.order.save)
                raise
