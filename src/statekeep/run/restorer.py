"""Put a step into the state: on entering, and again for what a replay has changed."""

import dataclasses
import functools
import glob
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeVar

from statekeep.api.reading import read_with, restore_together
from statekeep.distributed.group import Group
from statekeep.distributed.shares import Shares
from statekeep.errors import FormatError, MismatchError, UnsupportedValueError, listing, log, printable, warn
from statekeep.native.steps import LATER_KEY, RUN_KEY, StoredStep, without_run
from statekeep.objects import apply, growth, hints
from statekeep.objects.build import Builder
from statekeep.objects.capture import Walked, walk
from statekeep.objects.growth import Grown, Outline
from statekeep.objects.ledger import Findings
from statekeep.objects.match import Match, match
from statekeep.run import metadata, other_layout
from statekeep.run.earlier_weights import as_at_the_save_point
from statekeep.run.record import Progress, RankRecord, Resumed
from statekeep.run.settings import Settings
from statekeep.run.state.fingerprints import fingerprints_of
from statekeep.runtime.collector import gc_paused
from statekeep.snapshot import selection
from statekeep.snapshot import tree as trees
from statekeep.snapshot.origin import Origin
from statekeep.snapshot.renaming import renamed, renamer
from statekeep.snapshot.selection import NameFilter, renamed_branch
from statekeep.snapshot.tree import Branch, Node, Snapshot, key_name, prefix_of

LEAVE_ALONE: Node = object()

T = TypeVar("T")


class _Fit(NamedTuple):
    """How a step was made to fit the state. It is read again in the same way."""

    is_renamed: bool
    grown: Grown
    edits: set[str]
    """The entries in whose form the program now differs from the one that saved the step."""
    is_partial: bool = False
    awaited: Mapping[str, str] = {}
    """The objects that the program has yet to make, with their classes."""
    origin: Origin = Origin()


class Restorer:
    @gc_paused()
    def __init__(self, state: object, group: Group, settings: Settings) -> None:
        self._state, self._group, self._settings = state, group, settings
        self._name_filter = settings.name_filter
        walked = self.walk()
        if type(tree := walked.tree) is not Branch or tree.kind == "ranks" or RUN_KEY in tree.items:
            raise UnsupportedValueError(f'A run\'s state must be a dict or a model, without the key "{RUN_KEY}".')
        self.outline = Outline(walked, self._name_filter, group.rank)
        self.array_names: set[str] = set()
        """Of the steps that it has tried."""
        self._overwritten: set[str] = set()
        """The entries that each try has written to. A later try must overwrite them all."""
        self._fit = _Fit(False, Grown(), set())
        self.initial: dict[str, int] = {}
        """The fingerprints of the state that the program starts with, if there is to be a replay."""
        self._of_all_ranks: other_layout.ByName | None = None
        """If the step that is being tried was saved by ranks with different names."""

    def walk(self) -> Walked:
        return walk(self._state, self._name_filter, None if self._group.is_local else self._group.rank)

    def own_tree(self) -> Branch:
        """This rank's view of the state. What cannot be saved is a leaf too."""
        selected = selection.select(Snapshot(self.walk().tree), name_filter=self._name_filter)
        tree: Branch = selection.for_rank(selected, self._group.rank).tree
        return tree

    @property
    def is_whole(self) -> bool:
        """Whether the state is all that the step has, and nothing else."""
        return not self._fit.is_partial and not self._fit.awaited

    # On entering.

    def restore(self, step: StoredStep) -> Resumed:
        group = self._group

        def read(stored: Snapshot) -> Resumed:
            def record_of(rank: int) -> RankRecord:
                return RankRecord.from_state(Builder(stored.source).build(by_rank.get(rank, by_rank[0])))

            with group.together("read the run's counters"):
                items = {key: node for key, node in stored.tree.items[RUN_KEY].items.items() if key != LATER_KEY}
                by_rank = items.pop("ranks").items
                progress = Progress.from_state(Builder(stored.source).build(Branch("dict", items)))
                record = record_of(group.rank)
            resumed, self._of_all_ranks = Resumed(step, progress, record, len(by_rank), []), None
            if stored.ranks is not None and not stored.ranks.were_alike:
                self._of_all_ranks = other_layout.of_all_ranks(group, lambda at: record_of(at).notes, len(by_rank))
            if resumed.needs_replay and not self.initial:
                with gc_paused():
                    self.initial = fingerprints_of(self.own_tree())
            shares = self._shares(stored)
            _, report = restore_together(group, lambda: self._first_match(shares, resumed))
            if group.maximum(shares.has_moved)[0]:
                self._fit_record_to_another_layout(resumed, stored)
            self._check_gradients(resumed)
            if self._fit.is_renamed:
                rename = renamer(self._settings.rename)
                record.notes.switched = {rename(name): on for name, on in record.notes.switched.items()}
                for facts, _ in record.loaders:
                    if facts.name is not None:
                        facts.name = renamed_branch(rename, facts.name)
            if group.rank == 0:
                metadata.log_differences(stored.metadata, self._settings.metadata)
            return dataclasses.replace(resumed, cast=report.cast)

        return self._read(step, read)

    def _read(self, step: StoredStep, use: Callable[[Snapshot], T]) -> T:
        def checked(stored: Snapshot) -> T:
            if step.is_encrypted and not stored.is_encrypted:
                raise FormatError(f"{step.place} has been replaced by a step that is not encrypted. Move it away.")
            return use(stored)

        return read_with(step.place, self._group, checked, key=self._settings.key)

    def _fit_record_to_another_layout(self, resumed: Resumed, stored: Snapshot) -> None:
        record = resumed.rank_record
        switched = self._of_all_ranks.switched if self._of_all_ranks else record.notes.switched
        record.notes.switched = other_layout.with_tied_names(switched, stored.tree)
        record.notes.ddp = []
        record.drop_gradients()
        if record.notes.journal is not None:
            other_layout.forget_values_of_other_parts(record.notes.journal, self.own_tree())
        if resumed.saved_ranks == self._group.size and self._group.rank == 0 and self.is_whole:
            warn(
                "The step was saved by ranks that held other parts of the state. The run goes on from the same place "
                "in the epoch, without any gradients that were pending, and is no longer bit-identical."
            )

    def _check_gradients(self, resumed: Resumed) -> None:
        """They are stored by position, so they are dropped if other parameters or shards are in those positions."""
        record, group = resumed.rank_record, self._group
        is_same_size, is_unlike = resumed.saved_ranks == group.size, False
        has_any = any(each.get("present") for each in record.gradients)
        if has_any and (stored := record.notes.grown.arrangement) is not None and self.is_whole:
            own = self.outline.arrangement(self.walk(), self._fit.origin.earlier_name)
            is_unlike = own is None or own[0] != stored[0] or (is_same_size and own[1] != stored[1])
        do_differ, were_pending = group.maximum(is_unlike, any(each.get("pending") for each in record.gradients))
        if do_differ:
            record.drop_gradients()
        if do_differ and were_pending and is_same_size and group.rank == 0:
            warn(
                "The step has gradients that no optimizer step had used, and the parameters are now in another order "
                "or sharded otherwise. The run goes on without them, and is no longer bit-identical."
            )

    def _shares(self, stored: Snapshot) -> Shares:
        return Shares(self._group, stored, functools.cache(self.own_tree), loose_values_too=True)

    def _first_match(self, shares: Shares, resumed: Resumed) -> Match:
        fit, matched = self._try(shares, resumed, is_renamed=False)
        if self._settings.rename and _misfits(matched.findings, fit.awaited):
            fit, matched = self._try(shares, resumed, is_renamed=True)
        self._check_objects_can_come(fit, matched, resumed)
        if _misfits(matched.findings, fit.awaited):
            if self._settings.strict:
                note = " These names are after rename, whose patterns are regular expressions." * fit.is_renamed
                raise MismatchError(hints.explain_for_run(matched) + note)
            fit, matched = self._try(shares, resumed, is_renamed=fit.is_renamed, is_partial=True)
            self._log_what_is_left(matched)
        apply.check(matched, strict=False)
        found = matched.findings
        found.warnings += shares.check(matched.snapshot, found.restored, found.sharded)
        if spoiled := sorted(self._overwritten.intersection(matched.snapshot.excluded)):
            raise MismatchError(
                f"{matched.snapshot.source} leaves out {printable(spoiled[0])}, which a damaged step has overwritten. "
                "Pass that step as resume."
            )
        self._overwritten.update(matched.findings.restored)
        self.array_names.update(trees.arrays(without_run(shares.stored).tree).values())
        self._fit = (
            fit if resumed.needs_replay else fit._replace(awaited={}, is_partial=fit.is_partial or bool(fit.awaited))
        )
        return matched

    def _try(
        self, shares: Shares, resumed: Resumed, *, is_renamed: bool, is_partial: bool = False
    ) -> tuple[_Fit, Match]:
        snapshot, grown = self._view(shares, self._name_filter, is_renamed=is_renamed), resumed.rank_record.notes.grown
        grown = self._of_all_ranks.grown if shares.has_moved and self._of_all_ranks else grown
        grown = grown.renamed(renamer(self._settings.rename)) if is_renamed else grown
        grown = other_layout.growth_within(grown, snapshot.tree) if shares.has_moved else grown
        changed, edits = self.outline.compare(snapshot, grown)
        classes = growth.classes_by_name(self.walk()) if grown.objects else {}
        journal = resumed.rank_record.notes.journal
        remade = journal.remade() if journal else []
        # A place that holds None takes an object's state as plain data, if nothing better can come.
        awaited = {
            name: cls
            for name, cls in grown.objects.items()
            if (classes.get(name) != cls or any(is_within(other, name) for other in changed))
            and (classes.get(name) != "builtins.NoneType" or is_made_by(name, remade))
        }
        absent = {name: LEAVE_ALONE for name, cls in awaited.items() if classes.get(name) != cls}
        leeway = dataclasses.replace(grown.leeway(changed), keeps_what_fits=is_partial)
        matched = match(self._state, _overlaid(snapshot, absent), self._name_filter, leeway=leeway)
        if awaited and matched.findings.all_fit and not absent:
            awaited = {}  # The program has been changed to have them from the start.
        return _Fit(is_renamed, grown, edits, is_partial, awaited, matched.snapshot.origin), matched

    def _view(self, shares: Shares, name_filter: NameFilter, *, is_renamed: bool) -> Snapshot:
        def select(stored: Snapshot) -> Snapshot:
            snapshot = without_run(as_at_the_save_point(stored))
            snapshot = renamed(snapshot, renamer(self._settings.rename)) if is_renamed else snapshot
            return selection.select(snapshot, name_filter=name_filter)

        return shares.of(select)

    def _check_objects_can_come(self, fit: _Fit, matched: Match, resumed: Resumed) -> None:
        if fit.awaited and not resumed.needs_replay:
            self._refuse_or_log(matched.snapshot.source, fit.awaited, "before entering the run")

    def _refuse_or_log(self, source: str, objects: Mapping[str, str], where: str) -> None:
        rows = listing([(name or "the state", f"a {cls}") for name, cls in objects.items()], len(objects))
        if self._settings.strict:
            raise MismatchError(
                f"{source} holds objects that the program made or changed during training, and has not made again:\n"
                f"{rows}\nMake them {where}, as they were when the step was saved. To resume without them, pass "
                "strict=False to Run."
            )
        log.warning("statekeep: not restored from %s:\n%s", printable(source), rows)

    def _log_what_is_left(self, matched: Match) -> None:
        rows = [row for table in hints.misfits(matched.findings) for row in table]
        if rows and self._group.rank == 0:
            source = printable(matched.snapshot.source)
            log.warning("statekeep: not restored from %s:\n%s", source, listing(rows, len(rows)))

    # On arriving.

    @property
    def awaits_objects(self) -> bool:
        return bool(self._fit.awaited)

    def restore_again(self, resumed: Resumed, keys: Collection[str] | None, kept: Mapping[str, Node]) -> None:
        """Restore the top-level keys that any rank gives, or all. `kept` has what the program meant to change."""
        fit, keys = self._fit, None if keys is None else self._keys_of_all_ranks(keys)
        name_filter = self._name_filter if keys is None else self._name_filter.narrowed_to(map(glob.escape, keys))

        def match_again(shares: Shares) -> Match:
            walked = self.walk()
            classes = growth.classes_by_name(walked) if fit.awaited else {}
            absent = {name: cls for name, cls in fit.awaited.items() if classes.get(name) != cls}
            if absent:
                self._refuse_or_log(shares.stored.source, absent, "after entering the run and before its first loop")
            snapshot = self._view(shares, name_filter, is_renamed=fit.is_renamed)
            changed = self.outline.changes_to_undo(walked, snapshot).union(fit.grown.rebound) - fit.edits
            meant = {name: node for name, node in kept.items() if not is_made_by(name, fit.awaited)}
            snapshot = _overlaid(snapshot, {**meant, **dict.fromkeys(absent, LEAVE_ALONE)})
            leeway = dataclasses.replace(fit.grown.leeway(changed), keeps_what_fits=fit.is_partial)
            matched = match(self._state, snapshot, name_filter, leeway=leeway)
            if not matched.findings.all_fit and not fit.is_partial:
                if self._settings.strict:
                    raise MismatchError(hints.explain_for_run(matched))
                self._log_what_is_left(matched)
            apply.check(matched, strict=False)
            is_partial = fit.is_partial or bool(absent) or not matched.findings.all_fit
            self._fit = fit._replace(awaited={}, is_partial=is_partial)
            return matched

        def read(stored: Snapshot) -> None:
            restore_together(self._group, functools.partial(match_again, self._shares(stored)))

        self._read(resumed.step, read)
        self._check_gradients(resumed)

    def _keys_of_all_ranks(self, keys: Collection[str]) -> list[str]:
        with self._group.together("match the checkpoint") as exchange:
            found = exchange.gather(list(keys), list[str])
            union = sorted({key for each in found or () for key in each})
            return exchange.scatter([union] * self._group.size if found else None, list[str])


def is_within(name: str, branch: str) -> bool:
    return not branch or name == branch or name.startswith(branch + "/")


def is_made_by(name: str, made: Collection[str]) -> bool:
    """Whether the entry lies in one of the made ones, or one of them in it."""
    return any(is_within(name, other) or is_within(other, name) for other in made)


def warn_of_lost_objects(objects: Mapping[str, str]) -> None:
    rows = listing([(name or "the state", f"a {cls}") for name, cls in objects.items()])
    warn(
        "A resume cannot make these objects, and will not run the code again that made or changed them:\n"
        f"{rows}\nThey are saved. For the run to resume exactly, put them in the state before entering it, or make "
        "them before its first loop when run.resumed says that they are due."
    )


def _misfits(found: Findings, awaited: Collection[str]) -> list[str]:
    """An optimizer does not fit until the layers that it trains are there."""
    names = [*found.mismatched, *found.missing, *found.unexpected]
    return [name for name in names if not is_made_by(name, awaited) and not (awaited and "param_groups" in name)]


def _overlaid(snapshot: Snapshot, entries: Mapping[str, Node]) -> Snapshot:
    """With these entries in place of the stored ones. Those that are LEAVE_ALONE count as excluded."""
    if not entries:
        return snapshot
    left_out = {name for name, node in entries.items() if node is LEAVE_ALONE}
    return dataclasses.replace(
        snapshot, tree=_overlaid_branch(snapshot.tree, None, entries, left_out), excluded=[*snapshot.excluded, *entries]
    )


def _overlaid_branch(branch: Branch, name: str | None, entries: Mapping[str, Node], left_out: set[str]) -> Branch:
    items = {}
    for key, node in branch.items.items():
        if (child := prefix_of(name) + key_name(key)) not in left_out:
            is_branch = type(node) is Branch and child not in entries
            items[key] = _overlaid_branch(node, child, entries, left_out) if is_branch else entries.get(child, node)
    return branch.with_items(items)
