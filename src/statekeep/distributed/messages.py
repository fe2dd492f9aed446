"""What ranks send each other."""

from typing import Any, TypeAlias

import msgspec

from statekeep.native.manifest import ArrayRecord, FileRecord, StepRecord
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.ranks import Described


class Failure(msgspec.Struct, array_like=True):
    error_class: str
    text: str


class Envelope(msgspec.Struct, array_like=True):
    purpose: str
    """What the sender is doing, which shows a rank that is at another call."""
    body: msgspec.Raw
    failure: Failure | None = None


# To plan a joint save, each rank sends an `Offer`, and replies to rank 0's answers until one is an `Order`.
# "Shared" arrays are those outside per-rank state, in the order of the rank's tree. Lists of numbers travel as bytes.


class Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Offer(Message):
    """What a rank holds. Ranks with equal hashes are alike in that respect, and one of them speaks for all."""

    outline_hash: int
    """Of the entries' names and ties, and of the arrays' dtypes, shapes and places."""
    values_hash: int
    optimizer_hashes: dict[str, int]
    """By each optimizer's name, of its parameters' names."""
    cuts: list[tuple[Box, ...] | None]
    """The distinct sets of boxes that it holds of arrays of one shape. None is a whole array of any shape."""
    cut_of: bytes
    """For each shared array, its cut's index, as 32 bits."""
    per_rank_arrays: int
    settings: tuple[str, str] = ("", "")
    """A fingerprint of its key, and its base's identity."""


class Nothing(Message):
    """The reply of a rank that was not asked."""


class AskForOptimizers(Message):
    names: list[str]


class GroupOutline(msgspec.Struct, array_like=True):
    parameters: list[str | None]
    lists: dict[str, list[Any]]
    """What else is known of each parameter: its `forms`, and PyTorch's `param_names`."""
    settings_hash: int


class Optimizers(Message):
    groups: dict[str, list[GroupOutline]]
    """By the optimizer's name."""


class Numbers(msgspec.Struct, array_like=True):
    """The places of an optimizer's groups and parameters among those of all ranks."""

    groups: list[int]
    parameters: list[int]


class AskForOutline(Message):
    is_asked: bool


class Outline(Message):
    manifest: bytes
    """Of its tree, with its per-rank branches empty."""
    on_device: list[int]
    """The shared arrays that are."""


class Adjust(Message):
    """Change the tree so that it agrees with the others', and send a new offer."""

    optimizers: dict[str, Numbers] = {}
    untie: list[str] = []


class Compare(Message):
    """Send the fingerprints of the arrays that other ranks hold too, joined into one for each box of each set."""

    set_of: bytes
    """For each shared array, the number of its set or else -1, as 32 bits."""
    order: bytes
    """The arrays' indices in the order in which they are joined."""
    through_host: list[int]
    """The arrays to hash on the host even if they are on a device, since another rank has them there."""


class Fingerprints(Message):
    by_set: dict[int, list[int]]
    """For each box."""


class AskForDetails(Message):
    sets: list[int]


class Details(Message):
    """For sets whose fingerprints differ."""

    fingerprints: dict[int, bytes]
    """For each box, each array's, as 64 bits."""
    described: dict[int, list[Described]]


class Order(Message):
    """What to write."""

    save: str
    """The id that goes into the files' names."""
    branches: list[str]
    """The top-level branches that get a file each."""
    writes: bytes
    """For each shared array, 1 if this rank writes its first box of it; then the same for the second box, and so on."""
    sends_values: bool
    first_number: int
    """In the manifest's table, of its per-rank arrays."""


Reply: TypeAlias = Offer | Nothing | Optimizers | Outline | Fingerprints | Details
Answer: TypeAlias = AskForOptimizers | AskForOutline | Adjust | Compare | AskForDetails | Order

NOT_WRITTEN = -1


class Report(msgspec.Struct, array_like=True):
    """From each rank to rank 0: what it has written, durably."""

    files: list[FileRecord]
    file_of_shared: bytes
    """Laid out as `Order.writes`: an index into `files`, or NOT_WRITTEN, as 16 bits."""
    per_rank_trees: dict[str, bytes]
    """By the name of each per-rank branch, this rank's child, as the manifest is to have it."""
    per_rank_arrays: list[ArrayRecord]
    file_of_per_rank: list[int]
    values: list[bytes]
    """If it was asked to send them: its shared plain values, as JSON."""
    in_objects: bytes
    """For each of those, 1 unless it is a loose one."""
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
