"""What ranks send each other."""

import msgspec

from statekeep.native.manifest import FileRecord, StepRecord
from statekeep.snapshot.boxes import Box


class Failure(msgspec.Struct, array_like=True):
    error_class: str
    text: str


class Envelope(msgspec.Struct, array_like=True):
    purpose: str
    """What the sender is doing, which shows a rank that is at another call."""
    body: msgspec.Raw
    failure: Failure | None = None


# A joint save sends these four in turn. "Shared" arrays are those outside per-rank state, in the order of their names.


class Offer(msgspec.Struct, array_like=True):
    """From each rank to rank 0: what it holds."""

    outline_hash: str
    """Of the shared arrays' names, dtypes and shapes, and the names of the per-rank branches."""
    boxes: list[Box | None]
    """The distinct boxes that it holds. None is a whole array."""
    box_of: list[int]
    """For each shared array, its box's index."""


class Order(msgspec.Struct, array_like=True):
    """From rank 0 to each rank: what to write."""

    save: str
    """The id that goes into the files' names."""
    branches: list[str]
    """The top-level branches that get a file each."""
    writes: bytes
    """For each shared array, 1 if this rank writes its box of it."""


NOT_WRITTEN = -1


class Report(msgspec.Struct, array_like=True):
    """From each rank to rank 0: what it has written, durably."""

    files: list[FileRecord]
    file_of_shared: list[int]
    """For each shared array, an index into `files`, or NOT_WRITTEN."""
    per_rank_manifest: bytes
    """A manifest of this rank's per-rank branches."""
    file_of_per_rank: list[int]
    """As above, for each array in that manifest."""
    with_nan: list[str]
    """The arrays in whose written part it found a NaN, if it was asked to look."""
    may_have_diverged: bool
    """Whether one of those is not new in this save, and did not always hold a NaN."""


class Outcome(msgspec.Struct, array_like=True):
    """From rank 0 to each rank, once the save is committed."""

    save: str
    step: StepRecord | None
    """As the manifest has it."""
    new_nan: list[str]
    """A few of the arrays that hold a NaN and began with none."""
