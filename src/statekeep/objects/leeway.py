"""Where a restore may change the target's structure to the file's. An ordinary restore may do so nowhere."""

import dataclasses
from collections.abc import Callable, Mapping, Set
from typing import Any


@dataclasses.dataclass(frozen=True)
class Leeway:
    names: Set[str] = frozenset()
    """The entries to add, remove or replace, and the branches to reorder, named as in a `Difference`."""
    finishers: Mapping[str, Callable[[Any], Any]] = dataclasses.field(default_factory=dict)
    """By name, what turns a new value of a standard type into the type that it was saved from."""
    keeps_ties: bool = False
    """Whether a new entry that is tied to another in the file shares that one's memory in the target."""
    keeps_what_fits: bool = False
    """Whether an optimizer with other parameters than the file's gets the slots of those that they share."""


NO_LEEWAY = Leeway()
