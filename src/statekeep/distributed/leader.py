"""Rank 0's side of planning a joint save. Nothing here sends a message or touches a file."""

import itertools
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from statekeep.distributed import messages, optimizers, replicas, union
from statekeep.distributed.assignment import Assignment
from statekeep.distributed.holdings import Holdings
from statekeep.distributed.joining import Plan
from statekeep.distributed.messages import Answer, Offer, Order
from statekeep.distributed.part import Part
from statekeep.distributed.union import Outline, Union
from statekeep.errors import name_listing, warn
from statekeep.native import folder_writer

T = TypeVar("T")

Talk: TypeAlias = Generator[Sequence[Answer], Sequence[Any], T]
"""Yields an answer for each rank, and is sent their replies."""


class Leader:
    def __init__(self, writers: Collection[int] | None, *, compares: bool = True) -> None:
        self._writers, self._compares = writers, compares
        self._optimizers: dict[str, optimizers.Joined] = {}
        self.plan: Plan | None = None
        """Once it has given the orders."""

    def lead(self, own: Part, offers: Sequence[Offer], begin_save: Callable[[], str]) -> Talk[None]:
        """The last answers are the orders. `begin_save` is called just before those, and gives the save's id."""
        offers = yield from self._join_optimizers(offers)
        outlines = yield from _outlines(own, offers)
        while len(outlines) > 1 and (names := union.names_to_untie(outlines)):
            offers = yield [messages.Adjust(untie=names)] * len(offers)
            outlines = yield from _outlines(own, offers)
        holdings = Holdings(whole := Union(outlines), offers)
        if self._compares:
            alike = yield from replicas.compare(holdings)
        else:
            alike = list(map(replicas.taken_as_equal, holdings.sets))
        _warn_of_diverged_parameters(whole, alike)
        assignment = Assignment(holdings, alike, self._writers)
        by_values = _ranks_by((offer.outline_hash, offer.values_hash) for offer in offers)
        by_values = by_values if len(by_values) > 1 else []
        self.plan, speakers = Plan(holdings, assignment, self._optimizers, by_values), {ranks[0] for ranks in by_values}
        branches, save = folder_writer.large_branches(whole.snapshot, whole.contents.shared), begin_save()
        numbers = itertools.accumulate((offer.per_rank_arrays for offer in offers), initial=len(whole.arrays))
        orders = enumerate(zip(assignment.writes(), numbers, strict=False))
        yield [Order(save, branches, writes, rank in speakers, number) for rank, (writes, number) in orders]

    def _join_optimizers(self, offers: Sequence[Offer]) -> Talk[Sequence[Offer]]:
        """Returns the offers for the trees in which each parameter has one number on all ranks."""
        speakers: dict[str, dict[int, int]] = {}
        for rank, offer in enumerate(offers):
            for name, parameters in offer.optimizer_hashes.items():
                speakers.setdefault(name, {}).setdefault(parameters, rank)
        if not (speakers := {name: found for name, found in speakers.items() if len(found) > 1}):
            return offers
        hashes = [{name: at for name, at in offer.optimizer_hashes.items() if name in speakers} for offer in offers]
        asked = ([name for name, at in own.items() if speakers[name][at] == rank] for rank, own in enumerate(hashes))
        replies = yield list(map(messages.AskForOptimizers, asked))
        self._optimizers = {name: optimizers.Joined() for name in speakers}
        numbers = {
            (name, parameters): self._optimizers[name].add(replies[rank].groups[name])
            for name, found in speakers.items()
            for parameters, rank in found.items()
        }
        return (yield [messages.Adjust({name: numbers[name, at] for name, at in own.items()}) for own in hashes])


def _ranks_by(keys: Iterable[Hashable]) -> list[list[int]]:
    found: dict[Hashable, list[int]] = {}
    for rank, key in enumerate(keys):
        found.setdefault(key, []).append(rank)
    return list(found.values())


def _outlines(own: Part, offers: Sequence[Offer]) -> Talk[list[Outline]]:
    first, *others = _ranks_by(offer.outline_hash for offer in offers)
    speakers, replies = {ranks[0] for ranks in others}, list[Any]()
    if others:
        replies = [*(yield [messages.AskForOutline(rank in speakers) for rank in range(len(offers))])]
    outline = Outline(first, own.without_per_rank_state(), own.on_device() if others else ())
    return [outline, *(Outline.decode(ranks, replies[ranks[0]]) for ranks in others)]


def _warn_of_diverged_parameters(whole: Union, alike: Sequence[replicas.Alike]) -> None:
    names = [
        whole.names[each.of_set.arrays[member]]
        for each in alike
        for member, described in zip(each.members, each.described, strict=False)
        if described.kept_equal_on >= sum(len(copy.holders) for copy in each.copies)
    ]
    if names:
        warn(
            f"DDP keeps these parameters equal on all ranks, and they differ:\n{name_listing(names)}\n"
            "Unless you let them drift, as local SGD does, that is a bug, such as a step that only some ranks take, or "
            "bad hardware. Each rank's values are saved."
        )
