"""What a checkpoint of several ranks holds beside its tree, where the ranks' states differed.

The tree is the union of their entries, each as the lowest rank that had it had it.
"""

import dataclasses
import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from statekeep.snapshot.arrays import Array
from statekeep.snapshot.boxes import Box


class Role(enum.Enum):
    """What an entry is to the program. It decides whether one rank's value may stand in for another's."""

    PARAMETER = "parameter"
    SLOT = "slot"
    BUFFER = "buffer"
    IN_OBJECT = "in object"
    """Any other part of an object that reports its own state."""
    LOOSE = "loose"


class Described(NamedTuple):
    role: Role
    kept_equal_on: int = 0
    """For a parameter under DDP, on how many ranks."""


class OwnCopy(NamedTuple):
    array: Array
    """Outside `boxes`, it has the values of the tree's array."""
    boxes: frozenset[Box] | None
    """Those that the rank held. None is the whole array."""


class Differing(NamedTuple):
    """An array that several ranks held, with other values."""

    role: Role
    of_rank: Callable[[int], OwnCopy | None]
    every_copy: Callable[[], Array]
    """Its pieces overlap, so it serves only to check them."""


@dataclasses.dataclass(frozen=True)
class Ranks:
    count: int
    differing: Mapping[Array, Differing]
    """By the tree's array."""
    values_of: Callable[[int], Mapping[str, Any]]
    """By name, the plain values that a rank had where the tree has something else."""
    in_objects: Collection[str]
    """Those of these names that are not loose values, which come from rank 0."""
    not_held_by: Callable[[int], Collection[str]]
    """The names of the entries that a rank did not have."""
    order_of: Callable[[int], Sequence[str]]
    """The names of those that it had, in its order, if that was not the tree's."""
    were_alike: bool
    """Whether all had the same entries."""
