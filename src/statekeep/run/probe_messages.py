"""What a drill and its probes tell each other, through files in the scratch folder."""

from typing import Literal

import msgspec

VARIABLE = "STATEKEEP_DRILL"
"""In the drilled command's environment, the path of a file of `Orders`. The file goes when the launch is over."""

TRAINED, READ = "trained", "read"
"""Suffixes of the empty files in `Orders.marks`: the program trains in a real folder, or has read its real steps."""

Kind = Literal["step", "pass", "epoch", "save", "end"]
"""What has just ended: an item, a pass over a loader, an epoch, a call of `run.save`, or the `with` block."""


class Stop(msgspec.Struct, frozen=True):
    """Save at this point, or at the first one after it that allows a save, and then be stopped."""

    step: int
    kind: Kind
    by_signal: bool
    """Stop as a scheduler's signal would. Otherwise go on, and be killed with work unsaved."""


class Orders(msgspec.Struct):
    runs: str
    """The folder under which each run gets a folder in place of its own."""
    events: str
    """The folder in which each process writes a file of events, one to a line."""
    marks: str
    """The folder of marks, which lasts from launch to launch."""
    steps: int
    first_step: int | None
    """What `steps` counts from. None means from wherever the run is on entering."""
    stop: Stop | None


class Hashes(msgspec.Struct):
    names: list[str] | None
    """The entries' names. None means those of the event before."""
    values: list[int]
    generators: dict[str, int]
    """Of the global generators."""


class Entered(msgspec.Struct, tag=True):
    folder: str
    """The real one."""
    rank: int
    ranks: int
    resumed_step: int | None
    resume: str | int | bool
    """What the program asked for. The probe always resumes from the latest step."""
    hashes: Hashes


class Point(msgspec.Struct, tag=True):
    """A save point, or the end of the `with` block."""

    step: int
    epoch: int
    passes: int
    kind: Kind
    is_in_other_thread: bool
    """Than the one which entered the run."""
    hashes: Hashes


class Finished(msgspec.Struct, tag=True):
    """The process has done its steps, or left its run. After this event or the next two, it waits to be killed."""


class Stopped(msgspec.Struct, tag=True):
    signal: str
    step: int
    saved_step: int | None
    """None if the program took the signal itself."""
    saved_kind: Kind | None


class Failed(msgspec.Struct, tag=True):
    error: str


Halt = Finished | Stopped | Failed
Event = Entered | Point | Halt
