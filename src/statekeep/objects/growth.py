"""Tell what a program did to its state's structure while it ran from what an edit to the program did.

A launch notes the state's outline before it restores anything, which is the outline at the run's first start for as
long as the program is the same. Each step records how it differs from that. A resume lets the state differ from the
step in just those ways.
"""

import collections
import enum
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from statekeep.adapters import classes
from statekeep.adapters import table as adapters
from statekeep.adapters.base import LiveBranch, Role
from statekeep.adapters.registered import PerRank
from statekeep.objects.capture import Walked
from statekeep.objects.leeway import Leeway
from statekeep.runtime.collector import gc_paused
from statekeep.snapshot import outline
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.outline import Difference, Form
from statekeep.snapshot.selection import NameFilter, for_rank, renamed_branch, select
from statekeep.snapshot.tree import Branch, Node, Snapshot, key_name, prefix_of
from statekeep.snapshot.values import Tagged, class_name


class Grown(msgspec.Struct, omit_defaults=True):
    """How a state differed from the outline that its program starts with."""

    differences: list[Difference] = []
    rebound: list[str] = []
    """The entries that have their first form, but must be made anew: a tie was made or broken, or the class differs."""
    classes: dict[str, list[str]] = {}
    """For each class of named tuple, dataclass or enum, the entries that need making as one."""
    traits: dict[str, list[str]] = {}
    """The same for what an array has besides its values, such as its device."""
    objects: dict[str, str] = {}
    """The entries that only the program can make, such as an optimizer, with their classes."""
    arrangement: tuple[int, int] | None = None
    """Hashes of what it had come to: the order of its models' and optimizers' parameters, and this rank's shards."""

    def renamed(self, rename: Callable[[str], str]) -> "Grown":
        of = functools.partial(renamed_branch, rename)
        return Grown(
            [Difference(of(name), before) for name, before in self.differences],
            list(map(of, self.rebound)),
            {key: list(map(of, names)) for key, names in self.classes.items()},
            {key: list(map(of, names)) for key, names in self.traits.items()},
            {of(name): cls for name, cls in self.objects.items()},
        )

    def leeway(self, names: set[str]) -> Leeway:
        """For giving the entries of these names the structure that they had grown to."""
        makers = [(classes.maker(cls), made) for cls, made in self.classes.items()]
        makers += [(adapters.giving_traits(traits), made) for traits, made in self.traits.items()]
        return Leeway(names, {name: make for make, made in makers if make for name in made}, keeps_ties=True)


class _Entry(msgspec.Struct):
    name: str
    value: Any
    node: Node
    live: LiveBranch | None
    is_in_model: bool
    is_reported: bool
    """Whether it comes from an object's `state_dict`, and is no part of the state's own containers."""


class Outline:
    """A state's structure at one moment."""

    def __init__(self, walked: Walked, name_filter: NameFilter, rank: int) -> None:
        self._name_filter, self._rank = name_filter, rank
        with gc_paused():
            self._form = self._form_of(walked)
            entries = list(self._entries(walked))
            self._classes = {entry.name: type(entry.value) for entry in entries if _has_a_class_to_keep(entry)}
            self._ids = {entry.name: id(entry.value) for entry in entries if type(entry.node) is Array}
            self._tied = _tied_names(entries)
            self._held = [entry.value for entry in entries if entry.name in self._tied and _is_loose_array(entry)]
            """So that no other array gets the `id` of one that was tied."""

    def _form_of(self, walked: Walked) -> Form:
        selected = select(Snapshot(walked.tree), name_filter=self._name_filter)
        return outline.form_of(for_rank(selected, self._rank).tree)

    def _entries(self, walked: Walked) -> Iterator[_Entry]:
        found = _entries_under(walked, walked.tree, None)
        return (entry for entry in found if not self._name_filter.excludes(entry.name)) if self._name_filter else found

    def growth(self, walked: Walked) -> Grown:
        """How the state, as it is now, differs from this outline."""
        with gc_paused():
            entries = list(self._entries(walked))
            grown = Grown(sorted(outline.differences(self._form, self._form_of(walked))), self._rebound(entries))
            grown.arrangement = _arrangement(entries, str)
            new = {difference.name for difference in grown.differences}.union(grown.rebound)
            self._note_new_entries(entries if new else [entry for entry in entries if entry.live], new, grown)
        if (root := walked.live.get(walked.tree)) and root.has_fixed_keys and _added_or_removed(grown):
            grown.objects[""] = class_name(type(walked.state))
        return grown

    def _note_new_entries(self, entries: list[_Entry], new: set[str], grown: Grown) -> None:
        added_or_removed = _added_or_removed(grown)
        made_by_program: set[str] = set()
        for entry in entries:
            parent = entry.name.rpartition("/")[0]
            if parent in made_by_program:
                made_by_program.add(entry.name)
            elif self._needs_the_program(entry, new, added_or_removed):
                made_by_program.add(entry.name)
                grown.objects[entry.name] = class_name(type(entry.value))
            if entry.name in new or parent in new or entry.name in made_by_program:
                new.add(entry.name)
                _note_how_to_make(entry, grown)

    def _rebound(self, entries: list[_Entry]) -> list[str]:
        tied, classes = self._tied | _tied_names(entries), self._classes
        retied = [entry for entry in entries if entry.name in tied and self._ids.get(entry.name) != id(entry.value)]
        reclassed = [
            entry for entry in entries if entry.name in classes and classes[entry.name] is not type(entry.value)
        ]
        return [entry.name for entry in (*filter(_is_loose_array, retied), *filter(_can_be_made, reclassed))]

    def _needs_the_program(self, entry: _Entry, new: set[str], added_or_removed: set[str]) -> bool:
        if entry.live is None:
            return type(entry.node) is Array and entry.name in new and entry.node.boxes is not None
        if self._classes.get(entry.name) is not type(entry.value):
            return not _can_be_made(entry)
        if entry.live.has_fixed_keys:
            return any(name.rpartition("/")[0] == entry.name for name in added_or_removed)
        if entry.live.parameters is not None and entry.name in new:  # Its groups are made again by name.
            return not all(entry.node.attrs.get("parameters", [None]))
        return False

    def arrangement(self, walked: Walked, as_stored: Callable[[str], str]) -> tuple[int, int] | None:
        """As `Grown` would have it. `as_stored` gives the name that an entry had in a step."""
        return _arrangement(self._entries(walked), as_stored)

    def compare(self, stored: Snapshot, grown: Grown) -> tuple[set[str], set[str]]:
        """Where a step differs from this outline: by its program's growth, and by an edit to the program."""
        found = outline.differences(self._form, outline.form_of(stored.tree))
        growth = {name for name, _ in found.intersection(grown.differences)}.union(grown.rebound)
        return growth, {name for name, _ in found} - growth

    def changes_to_undo(self, walked: Walked, stored: Snapshot) -> set[str]:
        """Where the state, whatever has happened to it since it had this outline, differs from a stored one."""
        found = outline.differences(self._form_of(walked), outline.form_of(stored.tree))
        return {name for name, _ in found}.union(self._rebound(list(self._entries(walked))))


def _arrangement(entries: Iterable[_Entry], as_stored: Callable[[str], str]) -> tuple[int, int] | None:
    names: list[str | None] = []
    shards = []
    for entry in entries:
        if type(entry.node) is Array and (entry.is_in_model or getattr(entry.value, "requires_grad", False)):
            names.append(as_stored(entry.name))
            shards.append(entry.node.boxes)
        elif entry.live is not None and entry.live.parameters is not None:
            names += [name and as_stored(name) for name in entry.node.attrs.get("parameters", ())]
    return (xxh3_64_intdigest(ascii(names).encode()), xxh3_64_intdigest(ascii(shards).encode())) if names else None


def classes_by_name(walked: Walked) -> dict[str, str]:
    entries = _entries_under(walked, walked.tree, None)
    return {"": class_name(type(walked.state)), **{entry.name: class_name(type(entry.value)) for entry in entries}}


def _entries_under(walked: Walked, branch: Node, name: str | None, is_reported: bool = False) -> Iterator[_Entry]:
    """Parents come first. Per-rank state adds no level to the names."""
    if (live := walked.live.get(branch) if type(branch) is Branch else None) is None or live.parameters is not None:
        return
    prefix, place = prefix_of(name), (live.has_fixed_keys, is_reported or live.role is not Role.CONTAINER)
    for (key, node), child in zip(branch.items.items(), live.items.values(), strict=True):
        if type(node) is Branch and node.kind == "ranks":
            (node,) = node.items.values()
        while isinstance(child, PerRank):
            child = child.value
        child_name = prefix + (key if type(key) is str else key_name(key))
        if type(node) is Branch:
            yield _Entry(child_name, child, node, walked.live.get(node), *place)
            yield from _entries_under(walked, node, child_name, place[1])
        else:
            yield _Entry(child_name, child, node, None, *place)


def _has_a_class_to_keep(entry: _Entry) -> bool:
    return entry.live is not None or isinstance(entry.value, enum.Enum)


def _can_be_made(entry: _Entry) -> bool:
    """Whether a restore can make such a value from what a file holds."""
    if entry.live is None or "type" in entry.live.attrs or "prng" in entry.live.attrs:
        return True
    return entry.live.role is Role.CONTAINER and classes.can_be_made(entry.value, entry.live)


def _note_how_to_make(entry: _Entry, grown: Grown) -> None:
    if type(entry.node) is Array:
        array_type = adapters.array_type(entry.value)
        if not entry.is_in_model and array_type and (traits := array_type.traits(entry.value)):
            grown.traits.setdefault(traits, []).append(entry.name)
    elif type(entry.node) in (Branch, Tagged) and classes.needs_its_class(entry.value) and _is_plain_class(entry):
        grown.classes.setdefault(classes.description(entry.value), []).append(entry.name)


def _is_plain_class(entry: _Entry) -> bool:
    return entry.live is None or entry.live.role is Role.CONTAINER


def _is_loose_array(entry: _Entry) -> bool:
    """An array that belongs to no object, and that a restore fills in place."""
    if type(entry.node) is not Array or entry.is_reported:
        return False
    array_type = adapters.array_type(entry.value)
    return array_type is not None and array_type.fills_in_place(entry.value)


def _tied_names(entries: list[_Entry]) -> set[str]:
    counts = collections.Counter(entry.node for entry in entries if type(entry.node) is Array)
    tied = {array for array, count in counts.items() if count > 1}
    return {entry.name for entry in entries if type(entry.node) is Array and entry.node in tied} if tied else set()


def _added_or_removed(grown: Grown) -> set[str]:
    return {name for name, before in grown.differences if before in (outline.ADDED, outline.REMOVED)}
