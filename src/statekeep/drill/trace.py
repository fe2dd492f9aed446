"""What one process has reported in one launch."""

import dataclasses
from typing import NamedTuple

from statekeep.run.probe_messages import Entered, Event, Halt, Hashes, Kind, Point


class State(NamedTuple):
    names: list[str]
    hashes: list[int]
    generators: dict[str, int]

    def entries_unlike(self, other: "State") -> list[str]:
        """Those that differ, or that only one of the two has."""
        if (self.names, self.hashes) == (other.names, other.hashes):
            return []
        ours, theirs = (dict(zip(state.names, state.hashes, strict=True)) for state in (self, other))
        return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]

    def generators_unlike(self, other: "State") -> list[str]:
        return [name for name, value in self.generators.items() if other.generators.get(name, value) != value]


class Sample(NamedTuple):
    """The state at a save point."""

    step: int
    epoch: int
    passes: int
    kind: Kind
    state: State


@dataclasses.dataclass
class Trace:
    entered: Entered
    at_entry: State
    samples: list[Sample] = dataclasses.field(default_factory=list)
    halt: Halt | None = None
    loops_in_other_thread: bool = False

    @classmethod
    def begin(cls, entered: Entered) -> "Trace":
        return cls(entered, _state(entered.hashes, []))

    def add(self, event: Event) -> None:
        if isinstance(event, Point):
            state = _state(event.hashes, (self.samples[-1].state if self.samples else self.at_entry).names)
            self.samples.append(Sample(event.step, event.epoch, event.passes, event.kind, state))
            self.loops_in_other_thread |= event.is_in_other_thread
        elif not isinstance(event, Entered):
            self.halt = event

    @property
    def first_step(self) -> int:
        return self.entered.resumed_step or 0

    @property
    def last_step(self) -> int:
        return self.samples[-1].step if self.samples else self.first_step


def _state(hashes: Hashes, names_before: list[str]) -> State:
    return State(names_before if hashes.names is None else hashes.names, hashes.values, hashes.generators)
