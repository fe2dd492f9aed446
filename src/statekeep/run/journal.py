"""The journal: the loops and hand saves that a resumed program will pass again, in order.

The code between two of them is a stretch. Of the epochs, only the one under way runs again, so only it is here.
"""

import enum
from types import FrameType
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from statekeep.run.state.small_values import Earlier


class Site(NamedTuple):
    """A line of the program."""

    function: int
    """A hash of the function that has the line, and of where the run was entered. An edit to either changes it."""
    line: int

    @classmethod
    def of(cls, frame: FrameType, entered_at: "Site | None" = None) -> "Site":
        code = frame.f_code
        text = b"".join([code.co_code, code.co_linetable, f"{code.co_name}{entered_at}".encode()])
        return cls(xxh3_64_intdigest(text), frame.f_lineno - code.co_firstlineno)


class Kind(enum.IntEnum):
    EPOCHS = 0
    BATCHES = 1
    STEPS = 2
    SAVE = 3
    """A `run.save` after a loop, which counts no step."""
    OWN_LOOP = 4
    """The last `run.save` that set the step. The program itself skips the code before that one."""
    LEAVING = 5

    @property
    def is_loop(self) -> bool:
        return self <= Kind.STEPS


class Ending(enum.IntEnum):
    NOT_YET = 0
    EXHAUSTED = 1
    LEFT = 2
    """By `break`, an exception or `run.finish`."""


class Stretch(msgspec.Struct, array_like=True):
    """What a stretch changed, as it was before."""

    generators: bytes | None = None
    values: list[Earlier] = []
    made: list[str] = []
    """The names of the objects that it put in the state."""
    stops: bool = False
    """Whether it called `run.stop`."""

    @property
    def nbytes(self) -> int:
        return len(self.generators or b"") + sum(len(earlier.frozen or b"") for earlier in self.values)


class Event(msgspec.Struct, array_like=True):
    kind: Kind
    site: Site | None
    in_epoch: bool
    before: Stretch
    first_step: int
    limit: int | None = None
    """For a loop of the program's own: the step that it has reached, once it has saved twice."""
    ending: Ending = Ending.NOT_YET
    loader: int | None = None
    """The loader's number among the run's."""


class Opening(msgspec.Struct):
    """What the code between entering and the first loop did when the run first started."""

    changed: dict[str, int] = {}
    """The entries, with the fingerprints that it left them with."""
    requests: int = 0
    """How often it asked for a save, a stop or the finish."""
    has_own_loop: bool = False


class Journal(msgspec.Struct):
    events: list[Event] = []
    """The last is where the step was saved."""
    opening: Opening = msgspec.field(default_factory=Opening)
    follows_changes: bool = False
    """Whether the step is a hand save that has no event, after code that changed the state or drew numbers."""

    def last_outer_loop(self) -> Event | None:
        return next((event for event in reversed(self.events) if event.kind.is_loop and not event.in_epoch), None)

    def has_saves_after_a_break(self) -> bool:
        loop = self.last_outer_loop()
        if loop is None or loop.ending is not Ending.LEFT:
            return False
        last = self.events[-1]
        return not last.kind.is_loop and not (last.kind is Kind.OWN_LOOP and last.limit is not None)

    def go_back_into_left_loop(self) -> None:
        while self.has_saves_after_a_break():
            self.events.pop()

    def remade(self) -> list[str]:
        """The names of the objects that a resumed program makes again before it arrives."""
        return [name for event in self.events for name in event.before.made]
