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
    """Whether ties must come out as the file has them. A new entry then shares the memory of one that it is tied to,
    and a model's tied weights take no two values."""
    keeps_what_fits: bool = False
    """Whether an optimizer with other parameters than the file's gets the slots of those that they share."""


NO_LEEWAY = Leeway()
