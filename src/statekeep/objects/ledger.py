"""The running account of a match: what was found, and what is to be read."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from statekeep.adapters import table as adapters
from statekeep.adapters.base import ReadTarget
from statekeep.adapters.shard import Shard
from statekeep.objects import coercion, marks
from statekeep.objects.build import Builder
from statekeep.objects.leeway import Leeway
from statekeep.objects.undo import Undo
from statekeep.objects.updates import Update
from statekeep.snapshot.arrays import Array, LivePiece
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.index import NameIndex, names_under
from statekeep.snapshot.overflow import Overflows
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import Branch, Node, Snapshot


@dataclasses.dataclass
class Findings:
    """How the target's names compare with the file's. `RestoreReport` says what each means."""

    unused: dict[str, None]
    """The file's entries that nothing has taken, in order."""
    wanted: set[str] = dataclasses.field(default_factory=set)
    """The target's entries."""
    arrays: dict[str, object] = dataclasses.field(default_factory=dict)
    """Those of them that are arrays."""
    left_out: list[str] = dataclasses.field(default_factory=list)
    """Those that the file lacks on purpose."""
    name_filter: NameFilter = dataclasses.field(default_factory=NameFilter)
    """The one that the file's entries were chosen by."""
    restored: list[str] = dataclasses.field(default_factory=list)
    missing: list[str] = dataclasses.field(default_factory=list)
    unexpected: list[str] = dataclasses.field(default_factory=list)
    mismatched: dict[str, str] = dataclasses.field(default_factory=dict)
    """With the reason for each."""
    cast: list[str] = dataclasses.field(default_factory=list)
    replaced: list[tuple[Callable[[], Array], Sequence[LivePiece]]] = dataclasses.field(default_factory=list)
    """For each of the target's arrays that a new one replaces: what gives its values, and the new one's memory."""
    overflows: Overflows = dataclasses.field(default_factory=Overflows)
    sharded: dict[str, tuple[Box, ...]] = dataclasses.field(default_factory=dict)
    """The arrays of which this process has only these boxes."""
    overwriting: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """The weights that are loaded over one that they are tied to in the target, with that one's name."""
    kept: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """The classes and static fields that stay the target's although the file has others, with the difference."""
    warnings: list[str] = dataclasses.field(default_factory=list)
    """What to say, after the file's name, if the match is applied."""

    @property
    def all_fit(self) -> bool:
        return not (self.missing or self.unexpected or self.mismatched)


class Ledger:
    """This is the `MatchContext` that adapters see, and that class says what the methods do."""

    visit: Callable[[object, str], Update | None]
    """Matches one item of a reported state. The walk sets it."""

    def __init__(self, snapshot: Snapshot, name_filter: NameFilter, leeway: Leeway) -> None:
        self.stored = NameIndex(snapshot, name_filter)
        self.exact_types = snapshot.exact_types
        self.findings = Findings(unused=dict.fromkeys(self.stored.leaves), name_filter=name_filter)
        self.leeway, self.keeps_what_fits = leeway, leeway.keeps_what_fits
        self._source, self._builder = snapshot.source, Builder(snapshot.source)
        self.undo = Undo()
        self._may_be_absent: set[str] = set()
        for name, finish in leeway.finishers.items():
            if name in self.stored:
                self._builder.finishers[id(self.stored[name])] = finish
        self._reads: list[tuple[Array, LivePiece]] = []
        self._first_names: dict[Hashable, tuple[str, object]] = {}
        """The array is held too, so that no other can get its address, and with that its identity."""

    @property
    def reads(self) -> list[tuple[Array, LivePiece]]:
        return [*self._reads, *self._builder.reads]

    def note_array(self, name: str, value: object, identity: Hashable) -> None:
        self.findings.wanted.add(name)
        self.findings.arrays[name] = value
        self._first_names.setdefault(identity, (name, value))
        if isinstance(value, Shard):  # An optimizer knows the array by its mark's name.
            self._first_names[marks.identity_of(value)] = self._first_names[identity]

    def may_reshape(self, name: str | None) -> bool:
        return name in self.leeway.names

    def rearrange(self, name: str | None, items: dict[str, Node]) -> None:
        self.mark_used(name)
        self.findings.unused |= dict.fromkeys(self.stored.replace_items(name, items))

    def array_named(self, name: str | None) -> Any:
        return None if name is None else self.findings.arrays.get(name)

    def share_memory(self, stored: Array, filled: Callable[[], Any]) -> None:
        """Where a new entry is this stored array too, have it share the memory of the one that is filled with it."""
        if self._builder.will_make(stored):
            finish = self._builder.finishers.get(id(stored), adapters.giving_traits(""))
            self._builder.finishers[id(stored)] = lambda _: finish(filled())

    def name_of(self, array: object) -> str | None:
        known = self._first_names.get(adapters.identity(array))
        return known[0] if known else None

    def note_restored(self, name: str) -> None:
        self.findings.restored.append(name)
        self.findings.unused.pop(name, None)

    def is_restored(self, name: str) -> bool:
        return name in self.stored.leaves and name not in self.findings.unused and name not in self.findings.mismatched

    def allow_missing(self, names: Iterable[str]) -> None:
        self._may_be_absent.update(names)

    def note_missing(self, name: str) -> None:
        if name not in self._may_be_absent:
            (self.findings.left_out if self.stored.is_excluded(name) else self.findings.missing).append(name)

    def note_warning(self, text: str) -> None:
        self.findings.warnings.append(text)

    def note_mismatch(self, name: str, reason: str) -> None:
        self.findings.mismatched[name] = reason
        self.mark_used(name)

    def mark_used(self, name: str | None) -> list[str]:
        names = names_under(name, self.stored[name]) if name in self.stored else []
        for used in names:
            self.findings.unused.pop(used, None)
        return names

    def is_unused(self, name: str, node: Node) -> bool:
        return all(entry in self.findings.unused for entry in names_under(name, node))

    def plan_read(self, name: str, array: Array, target: ReadTarget) -> None:
        if array.dtype != target.array.dtype:
            self.findings.cast.append(name)
            array = self.findings.overflows.watched(name, array, target.array.dtype)
        if (boxes := target.array.boxes) is not None:
            self.findings.sharded[name] = boxes
        pieces = target.pieces
        if not target.replaces:
            self.undo.in_place[name] = pieces
        self._reads += zip(itertools.repeat(array), pieces)
        self.note_restored(name)

    def plan_build(self, name: str | None, node: Node, current: object) -> Callable[[], Any]:
        self.findings.restored += self.mark_used(name if type(node) is Branch else name or "")
        value = coercion.coerce(current, node, exact_types=self.exact_types)
        if value is not coercion.AS_STORED:
            return lambda: value
        self._builder.allocate(node)
        return lambda: self._builder.make(node)

    def plan_item(self, name: str, item: object) -> Callable[[], Any]:
        update = self.visit(item, name)
        return update.apply if update else lambda: item

    def read_now(self, node: Node) -> Any:
        return Builder(self._source).build(node)

    def close(self) -> Findings:
        self.findings.unexpected = [name for name in self.findings.unused if not self.stored.may_stay_unused(name)]
        return self.findings
