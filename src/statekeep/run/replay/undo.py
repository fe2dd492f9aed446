"""Find what a replay has changed in the state, and put it back.

The code between entering and the first loop is the opening. It is where a program changes a setting on resuming, so
what it changes stays, unless it did the same when the run first started.
"""

import enum
from typing import NamedTuple

from statekeep.distributed.group import Group
from statekeep.errors import listing, log, name_listing, warn
from statekeep.run.journal import Opening, Stretch
from statekeep.run.record import Resumed
from statekeep.run.restorer import LEAVE_ALONE, Restorer, is_made_by
from statekeep.run.state.fingerprints import fingerprints_of
from statekeep.run.state.parts import name_of
from statekeep.run.state.small_values import Earlier
from statekeep.runtime.collector import gc_paused
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Branch, Node, key_name
from statekeep.snapshot.values import SCALARS


class Intent(enum.Enum):
    """What is known of a resumed program's opening."""

    REPEATS = enum.auto()
    """It is, or may be, the top of a loop of the program's own."""
    SAME_AS_BEFORE = enum.auto()
    MAY_DIFFER = enum.auto()
    """It has been edited, or has looked at `run.step` or `run.resumed`."""


class _Fingerprints(NamedTuple):
    by_name: dict[str, int]
    names_by_key: dict[str, list[str]]
    plain_values: dict[str, Node]

    def changed_since(self, earlier: "_Fingerprints") -> list[str]:
        return [
            name for name in {**earlier.by_name, **self.by_name} if earlier.by_name.get(name) != self.by_name.get(name)
        ]


class Undo:
    """Every rank must make the same calls."""

    def __init__(self, restorer: Restorer, group: Group) -> None:
        self._restorer, self._group = restorer, group
        self._on_entering = self._after_opening = self._read()
        self._repeated: set[str] = set()
        self._kept: dict[str, Node] = {}
        self._resets: list[str] = []

    @gc_paused()
    def _read(self) -> _Fingerprints:
        tree = self._restorer.own_tree()
        names = {key_name(key): list(trees.leaves(Branch("dict", {key: node}))) for key, node in tree.items.items()}
        plain = {name: leaf for name, leaf in trees.leaves(tree).items() if type(leaf) not in (Array, Branch)}
        return _Fingerprints(fingerprints_of(tree), names, plain)

    def end_opening(self) -> dict[str, int]:
        """Returns what it has changed, with the new fingerprints."""
        now = self._after_opening = self._read()
        return {name: now.by_name.get(name, 0) for name in now.changed_since(self._on_entering)}

    def judge_opening(self, changed: dict[str, int], first: Opening, stretch: Stretch, intent: Intent) -> None:
        """`first` and `stretch` are from the run's first start."""
        plain, paths = self._after_opening.plain_values, [name_of(earlier.path) for earlier in stretch.values]
        resets = []
        for name, fingerprint in changed.items():
            is_reset = name not in first.changed and fingerprint == self._restorer.initial.get(name, 0)
            is_repeated = is_reset and intent is Intent.SAME_AS_BEFORE  # The first time, that changed nothing.
            if is_repeated or intent is Intent.REPEATS or _was_done_before(name, fingerprint, plain, first, paths):
                self._repeated.add(name)
            else:
                self._kept[name] = plain.get(name, LEAVE_ALONE)
                resets += [name] * is_reset
        self._resets = resets

    def keeps(self, earlier: Earlier) -> bool:
        """Whether going back to this value would lose a change that the program meant."""
        return earlier.layout is None and is_made_by(name_of(earlier.path), self._kept)

    def _tell_what_is_kept(self) -> None:
        if self._kept and self._group.rank == 0:
            rows = name_listing(self._kept)
            log.warning("statekeep: keeping what the program changed before its first loop:\n%s", rows)
        if resets := [(name, "") for name in self._resets if name in self._kept]:
            warn(
                f"Before its first loop, the program has put these back to their initial values:\n{listing(resets)}\n"
                "The run keeps that, since the program has been edited or has asked whether it was resumed. If the "
                "code is meant for a fresh start only, the resume is not exact: move it before entering the run."
            )

    def put_back(self, resumed: Resumed, *, has_gone_past_the_opening: bool) -> None:
        before = self._after_opening
        now = self._read() if has_gone_past_the_opening else before
        changed = self._repeated.union(now.changed_since(before))
        stored = self._on_entering.by_name  # A later stretch may have set an entry again, as it is in the step.
        self._kept = {name: node for name, node in self._kept.items() if now.by_name.get(name) != stored.get(name)}
        self._tell_what_is_kept()
        keys = list(self._on_entering.names_by_key)

        def has_changed(key: str) -> bool:
            first, names = self._on_entering.names_by_key[key], before.names_by_key.get(key, [])
            was_reordered = first != names and sorted(first) == sorted(names)
            return was_reordered or now.names_by_key.get(key) != names or not changed.isdisjoint([*first, *names])

        wanted = list(filter(has_changed, keys))
        needs_all = self._restorer.awaits_objects or list(now.names_by_key) != keys
        needs_all, needs_some = map(bool, self._group.maximum(needs_all, bool(wanted)))  # Ranks may have other keys.
        if needs_all or needs_some:
            self._restorer.restore_again(resumed, None if needs_all else wanted, self._kept)


def _was_done_before(name: str, fingerprint: int, plain: dict[str, Node], first: Opening, paths: list[str]) -> bool:
    was_changed = name in first.changed or is_made_by(name, paths)
    if first.has_own_loop:  # What came after that loop cannot be told from the loop, except in small values.
        return was_changed or name not in plain
    is_one_value = type(plain.get(name, ())) in SCALARS and name in paths
    return was_changed and not (is_one_value and first.changed.get(name, fingerprint) != fingerprint)
