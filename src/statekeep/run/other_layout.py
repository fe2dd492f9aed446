"""What a rank's record still means once the state is split over the ranks in another way than at the save."""

from collections.abc import Callable, Iterable, Mapping

import msgspec

from statekeep.distributed import schedulers
from statekeep.distributed.group import Group
from statekeep.objects.growth import Grown
from statekeep.run.journal import Journal
from statekeep.run.record import Notes
from statekeep.run.state.parts import name_of
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Node

_REQUIRES_GRAD = ".requires_grad"


class ByName(msgspec.Struct):
    """The part of the ranks' notes that goes by name, and so can follow an entry to another rank."""

    grown: Grown
    switched: dict[str, bool]


def of_all_ranks(group: Group, notes_of: Callable[[int], Notes], saved_ranks: int) -> ByName:
    """Every rank must call this. Each reads a few of the records."""
    with group.together("read the ranks' records") as exchange:
        notes = map(notes_of, range(group.rank, saved_ranks, group.size))
        found = exchange.gather(_joined([ByName(each.grown, each.switched) for each in notes]), ByName)
        return exchange.scatter([_joined(found)] * group.size if found else None, ByName)


def _joined(parts: list[ByName]) -> ByName:
    growth = [part.grown for part in parts]
    grown = Grown(
        sorted({each for grown in growth for each in grown.differences}),
        sorted({each for grown in growth for each in grown.rebound}),
        _joined_tables(grown.classes for grown in growth),
        _joined_tables(grown.traits for grown in growth),
        {name: cls for grown in growth for name, cls in grown.objects.items()},
    )
    return ByName(grown, {name: on for part in parts for name, on in part.switched.items()})


def _joined_tables(tables: Iterable[Mapping[str, list[str]]]) -> dict[str, list[str]]:
    found: dict[str, set[str]] = {}
    for key, names in (pair for table in tables for pair in table.items()):
        found.setdefault(key, set()).update(names)
    return {key: sorted(names) for key, names in found.items()}


def growth_within(grown: Grown, share: Node) -> Grown:
    """A rank does not wait for the objects that another one makes."""
    names = _names_in(share)
    return msgspec.structs.replace(grown, objects={name: cls for name, cls in grown.objects.items() if name in names})


def with_tied_names(switched: Mapping[str, bool], stored: Node) -> dict[str, bool]:
    """A tied parameter's switch is under its first name, and two stages each have it under one."""
    leaves = trees.leaves(stored)
    found = ((leaves.get(name.removesuffix(_REQUIRES_GRAD)), on) for name, on in switched.items())
    by_array = {leaf: on for leaf, on in found if type(leaf) is Array}
    tied = ((name, leaf) for name, leaf in leaves.items() if type(leaf) is Array and leaf in by_array)
    return {**{name + _REQUIRES_GRAD: by_array[leaf] for name, leaf in tied}, **switched}


def forget_values_of_other_parts(journal: Journal, own: Node) -> None:
    """A replay must not be lent another stage's entries, nor anything that goes by the positions of its parameters."""
    names = _names_in(own) - {name for name, branch in trees.branches(own) if schedulers.is_scheduler(branch)}
    for stretch in (event.before for event in journal.events):
        stretch.values = [each for each in stretch.values if each.layout is None and name_of(each.path) in names]


def _names_in(tree: Node) -> set[str]:
    return {*trees.leaves(tree), *(name or "" for name, _ in trees.branches(tree))}
