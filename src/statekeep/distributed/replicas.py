"""Find out which of the supposed replicas are equal. Rank 0 does this, from the ranks' fingerprints.

A rank first sends one fingerprint for each set of arrays. Only where those differ are single arrays looked at.
"""

import dataclasses
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from statekeep.distributed import messages
from statekeep.distributed.holdings import ArraySet, Holder, Holdings
from statekeep.distributed.messages import Answer
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.dtypes import NDArray
from statekeep.snapshot.ranks import Described


class Copy(NamedTuple):
    """A box with the ranks that hold the same bytes in it."""

    box: Box | None
    holders: list[Holder]


@dataclasses.dataclass
class Alike:
    """The arrays of a set whose replicas agree or differ in the same way."""

    of_set: ArraySet
    members: NDArray
    """Their places in the set."""
    copies: list[Copy]
    """Those of the lowest ranks come first, one for each box."""
    described: Sequence[Described] = ()
    """Each member, if the replicas differ."""


def taken_as_equal(found: ArraySet) -> Alike:
    return Alike(found, np.arange(len(found.arrays)), [Copy(*pair) for pair in found.holders.items()])


def compare(holdings: Holdings) -> Generator[Sequence[Answer], Sequence[Any], list[Alike]]:
    """Yields an answer for each rank, and is sent their replies."""
    compared = {number: found for number, found in enumerate(holdings.sets) if found.has_replicas}
    differing: dict[int, list[Copy]] = {}
    if compared:
        replies = yield _requests(holdings, list(compared))
        for number, found in compared.items():
            copies = _split(found, number, replies)
            if len(copies) > len(found.holders):
                differing[number] = copies
    alike = [taken_as_equal(found) for number, found in enumerate(holdings.sets) if number not in differing]
    if differing:
        asked: list[dict[int, None]] = [{} for _ in holdings.outline_of]
        for number, copies in differing.items():
            for copy in copies:
                asked[copy.holders[0].rank][number] = None
        details = yield [messages.AskForDetails(list(sets)) for sets in asked]
        for number, copies in differing.items():
            alike += _by_array(holdings.sets[number], number, copies, details)
    return alike


def _requests(holdings: Holdings, compared: list[int]) -> list[messages.Compare]:
    union = holdings.union
    set_of = np.where(np.isin(holdings.set_of, compared), holdings.set_of, -1).astype(np.int32)
    on_host = np.zeros(len(union.arrays), bool)
    for outline, arrays in zip(union.outlines, union.numbers, strict=True):
        on_host[np.delete(arrays, outline.on_device) if outline.on_device else arrays] = True
    requests = [
        messages.Compare(
            set_of[arrays].tobytes(),
            np.argsort(arrays).astype(np.uint32).tobytes(),
            [index for index in outline.on_device if on_host[arrays[index]]],
        )
        for outline, arrays in zip(union.outlines, union.numbers, strict=True)
    ]
    return [requests[number] for number in holdings.outline_of.tolist()]


def _split(found: ArraySet, number: int, replies: Sequence[messages.Fingerprints]) -> list[Copy]:
    copies: dict[tuple[Box | None, int], list[Holder]] = {}
    for box, holders in found.holders.items():
        for holder in holders:
            copies.setdefault((box, replies[holder.rank].by_set[number][holder.part]), []).append(holder)
    return [Copy(box, holders) for (box, _), holders in copies.items()]


def _by_array(found: ArraySet, number: int, copies: list[Copy], details: Sequence[messages.Details]) -> list[Alike]:
    """`copies` are those of the set as a whole. Two of them may well agree on a single array."""
    count, speakers = len(found.arrays), [copy.holders[0] for copy in copies]
    rows = [
        np.frombuffer(details[rank].fingerprints[number], np.uint64, count, 8 * count * part) for rank, part in speakers
    ]
    box_numbers = {box: place for place, box in enumerate(found.holders)}
    of_box = np.array([box_numbers[copy.box] for copy in copies], np.uint64)
    patterns: dict[bytes, list[int]] = {}
    for member, fingerprints in enumerate(np.stack(rows, axis=1) + of_box):  # The sum keeps equal boxes apart.
        _, firsts, labels = np.unique(fingerprints, return_index=True, return_inverse=True)
        patterns.setdefault(firsts[labels].astype(np.int64).tobytes(), []).append(member)
    described, alike = details[speakers[0].rank].described[number], []
    for pattern, members in patterns.items():
        joined: dict[int, Copy] = {}
        for copy, first in zip(copies, np.frombuffer(pattern, np.int64).tolist(), strict=True):
            joined.setdefault(first, Copy(copy.box, [])).holders.extend(copy.holders)
        own = [Copy(box, sorted(holders)) for box, holders in joined.values()]
        own.sort(key=lambda copy: copy.holders[0] != found.holders[copy.box][0])
        differs = len(own) > len(found.holders)
        alike.append(Alike(found, np.array(members), own, [described[each] for each in members] if differs else ()))
    return alike
