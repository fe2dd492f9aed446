"""What a drill has found."""

import dataclasses
from typing import Literal

from statekeep.drill.stops import Place
from statekeep.errors import CheckpointError


class DrillError(CheckpointError):
    """The drill could not be carried out, so it says nothing about resuming."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output
        """The end of what the command printed."""


class Interrupted(BaseException):
    """The drill itself has had a signal."""

    def __init__(self, signal: int) -> None:
        self.signal = signal
        self.output = ""
        """The end of what the launch under way had printed."""


@dataclasses.dataclass
class Resume:
    """A stop that happened, and the launch after it."""

    signal: str
    step: int
    resumed_from: int
    place: Place | None
    """Of the step that was resumed from, if the unbroken run passed a save point there."""

    def __str__(self) -> str:
        place = f" ({self.place.value})" if self.place else ""
        return f"{self.signal} at step {self.step}, resumed from step {self.resumed_from}{place}"


@dataclasses.dataclass
class Finding:
    cause: Literal["nondeterministic", "resume"]
    step: int
    entries: list[str]
    ranks: list[int]
    message: str
    fix: str
    output: str | None = None
    """Of a resumed launch that failed."""


@dataclasses.dataclass
class Report:
    steps: int = 0
    """How many an unbroken launch did."""
    ranks: int = 1
    resumes: list[Resume] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    """What the drill did not cover, or did otherwise than the program would."""
    finding: Finding | None = None
