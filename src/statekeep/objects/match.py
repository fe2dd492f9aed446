"""A restore's first step: compare the target with a snapshot by name, changing nothing."""

import dataclasses
from collections.abc import Callable, Set

from statekeep.adapters import table as adapters
from statekeep.objects.ledger import Findings, Ledger
from statekeep.objects.leeway import NO_LEEWAY, Leeway
from statekeep.objects.match_arrays import ArrayMatcher
from statekeep.objects.match_tree import Walk
from statekeep.objects.mode import Mode
from statekeep.objects.running import excuse_running_values
from statekeep.objects.undo import Undo
from statekeep.objects.updates import Update
from statekeep.runtime.collector import gc_paused
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, LivePiece
from statekeep.snapshot.renaming import renamed
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import Snapshot


@dataclasses.dataclass(frozen=True)
class Match:
    """What a restore would do."""

    target: object
    snapshot: Snapshot
    copy: bool
    """Whether the result is a new object like the target, which is left alone."""
    findings: Findings
    reads: list[tuple[Array, LivePiece]]
    update: Update | None
    meta_checks: list[tuple[str, Callable[[], list[str]]]]
    """For each model: its names' prefix, and what lists its arrays that have no memory behind them."""
    undo: Undo
    second_try: list[tuple[Array, LivePiece]] | None = None
    """Other reads with the same result, in case `reads` finds damage."""


def match(
    target: object, snapshot: Snapshot, name_filter: NameFilter, *, copy: bool = False, leeway: Leeway = NO_LEEWAY
) -> Match:
    """`name_filter` is the one that the snapshot was selected with."""
    with gc_paused():
        found = _match_as_named(target, snapshot, name_filter, copy, leeway)
        if found.findings.unused and (
            names := adapters.unwrap_names(trees.leaves(snapshot.tree), found.findings.wanted)
        ):
            return _match_as_named(
                target, renamed(snapshot, lambda name: names.get(name, name)), name_filter, copy, leeway
            )
    return found


def _match_as_named(
    target: object,
    snapshot: Snapshot,
    name_filter: NameFilter,
    copy: bool,
    leeway: Leeway,
    untied: Set[str] = frozenset(),
) -> Match:
    ledger = Ledger(snapshot, name_filter, leeway)
    arrays = ArrayMatcher(ledger, untied)
    walk = Walk(ledger, arrays)
    ledger.visit = lambda item, name: walk.visit(item, name, Mode(in_reported_state=True, takes_extra_entries=True))
    update = walk.visit(target, None, Mode(copy=copy))
    if not untied and (names := arrays.names_to_untie()):
        return _match_as_named(target, snapshot, name_filter, copy, leeway, names)
    for custom in walk.custom_matches:
        custom.match()
    arrays.note_missing()
    if leeway.keeps_ties:
        arrays.share_with_new_entries()
    findings = ledger.close()
    del ledger.visit  # It makes a cycle, which would leave the whole match to the cycle collector.
    excuse_running_values(findings, snapshot, walk.running_names)
    return Match(
        target, snapshot, copy, findings, ledger.reads, update, walk.meta_checks, Undo() if copy else ledger.undo
    )
