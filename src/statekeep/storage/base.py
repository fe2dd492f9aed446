"""What every kind of place offers."""

import abc
import contextlib
import contextvars
import errno
import os
import pathlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Literal

from statekeep.errors import ReplacedError
from statekeep.runtime import threads
from statekeep.storage.files import Reader, Writer

DAY = 24 * 3600
"""Where there are no locks, a marker counts as abandoned after this many seconds."""


patience = contextvars.ContextVar("patience", default=180.0)
"""For how many seconds a request to remote storage is tried again, when it fails for a reason that may pass."""


@contextlib.contextmanager
def impatiently(seconds: float = 5.0) -> Iterator[None]:
    """For work that can be left undone, such as cleaning up after an error."""
    token = patience.set(seconds)
    try:
        yield
    finally:
        patience.reset(token)


def no_guard() -> None:
    pass


class Lock(abc.ABC):
    """The right to change a folder."""

    @abc.abstractmethod
    def check(self) -> None:
        """Raise a CheckpointError if the right has been lost. Call this just before each change."""

    @abc.abstractmethod
    def release(self) -> None:
        """This never raises."""


class Place(abc.ABC):
    """Where a file or a folder is, or will be. `str` gives it for messages."""

    name: str
    """The last part of its path."""

    spelled_as_folder = False
    """Whether it was given with a slash at its end."""

    expected_step: int | None = None
    """Set if it was given as a run's `Step`. A later step can take the name of one that was pruned."""

    parallel_requests = threads.THREADS
    """How many reads to have under way at once."""

    # What a place can do. Each is independent of the others, and code asks only for the one that it needs.

    has_locks = False
    """Whether a file can be locked until its process ends. Without that, only age shows that work was abandoned."""

    has_rename = False
    """Whether a finished file gets its name by a rename. Then a commit that raises will not land later, and refusing
    to overwrite works at any size. A bucket takes a request instead, whose answer can be lost."""

    has_cheap_listing = False
    """Whether listing a folder is so quick that threads would only slow a scan of many folders down."""

    is_remote = False
    """Whether writing to it is slow beside writing to a temporary file."""

    keeps_open_files = False
    """Whether a file that is open stays readable after it has been replaced or removed."""

    @property
    def has_random_writes(self) -> bool:
        """Whether a new file's bytes can be written in any order, with `Writer.range_at`."""
        return False

    @property
    def shows_changes_late(self) -> bool:
        """Whether a file that another machine has made may take long to appear here."""
        return False

    @abc.abstractmethod
    def device(self) -> Hashable:
        """Equal for places on one disk, in one bucket or in one file object."""

    @abc.abstractmethod
    def kind(self) -> Literal["file", "folder"] | None: ...

    @abc.abstractmethod
    def open(self) -> Reader: ...

    @abc.abstractmethod
    def create(
        self, *, overwrite: bool = True, read_only: bool = False, atomic: bool = True, replaces: "Place | None" = None
    ) -> Writer:
        """Begin an atomic, durable write.

        Pass `atomic=False` if the name is new and nothing refers to it yet, which spares a rename. The file gets the
        permissions of the one that it replaces, which is `replaces` if that has another name.
        """

    def check_writable(self) -> None:  # noqa: B027
        """Raise a ValueError if this kind of place can only be read. It touches nothing."""

    def read_bytes(self, limit: int | None = None) -> bytes:
        while True:
            with contextlib.suppress(ReplacedError), self.open() as reader:  # Then read the new version.
                return bytes(reader.read(0, reader.size if limit is None else min(limit, reader.size)))

    def write_bytes(self, data: bytes, *, overwrite: bool = True, read_only: bool = False) -> None:
        with self.create(overwrite=overwrite, read_only=read_only) as writer:
            writer.stream.write(data)


class Path(Place):
    """A place in a tree of folders: anything but a file object."""

    nearer_copies: "Sequence[Path]" = ()
    """For a checkpoint's folder: others that are quicker to read, and may hold some of its data files."""

    def for_users(self) -> pathlib.Path | str:
        """The place as public results give it."""
        return str(self)

    @property
    @abc.abstractmethod
    def parent(self) -> "Path": ...

    @abc.abstractmethod
    def _child(self, name: str) -> "Path": ...

    def __truediv__(self, name: str) -> "Path":
        """A direct child. Names come from files too, so one that leads elsewhere is a ValueError."""
        if name in ("", ".", "..") or any(char in name for char in "/\\\0") or os.path.splitdrive(name)[0]:
            raise ValueError(f"{name!r} is not the name of a file in {self}")
        return self._child(name)

    @abc.abstractmethod
    def names(self) -> list[str]:
        """What the folder holds, sorted; nothing if it does not exist."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Remove the file, if it is there."""

    @abc.abstractmethod
    def compare_and_swap(
        self, update: Callable[[bytes | None], bytes], *, read_only: bool = False, guard: Callable[[], None] = no_guard
    ) -> None:
        """Replace a small file by `update(its bytes)`, with no other swap in between.

        `update` is called again if another swap came first. `guard` is called before every try to write, and may raise.
        """

    @abc.abstractmethod
    def link_to(self, source: "Path") -> bool:
        """Make this new name hold `source`'s bytes without sending them. False where that cannot be done."""

    @abc.abstractmethod
    def create_marker(self) -> Callable[[], None]:
        """Create this marker file as the sign of work under way. Returns a function that unlocks it."""

    @abc.abstractmethod
    def is_abandoned(self) -> bool:
        """Whether the work behind this marker file has surely stopped."""

    @abc.abstractmethod
    def modified(self) -> float:
        """When the file was last written, in seconds since 1970."""

    @abc.abstractmethod
    def lock(self) -> Lock | None:
        """Take this lock file, which stands for its folder. None if a live process has it."""

    def is_regular_file(self) -> bool:
        """Whether it is a file, and no pipe or device, which a read could wait on for ever."""
        return self.kind() == "file"

    def is_link(self) -> bool:
        """Whether this name is a symbolic link, so that what it shows belongs somewhere else."""
        return False

    def canonical(self) -> str:
        """The same for every spelling of the path."""
        return str(self)

    def file_id(self) -> Hashable:
        """Equal for two names only if they are hard links to one file."""
        return str(self)

    def remove_if_empty(self) -> None:
        """Remove the folder if it holds nothing but the temporary files of killed writes."""

    def sync(self) -> None:
        """Make the folder's list of names durable."""


def as_path(place: Place, purpose: str) -> Path:
    if not isinstance(place, Path):
        raise ValueError(f"{purpose} needs a path or a URL, not a file object.")
    return place


def exists_error(place: Place) -> FileExistsError:
    return FileExistsError(errno.EEXIST, "Already exists, and overwriting is off", str(place))
