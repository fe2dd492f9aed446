"""How a run lets its child processes know whether it has had a signal too. Only Linux has the means."""

import contextlib
import ctypes
import dataclasses
import os
import pathlib
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_CLOSE_ON_EXEC = 1
_EVERY_CHILD = -1


@dataclasses.dataclass(frozen=True)
class Notice:
    """Two files in the run's memory, which any of its descendants can open until the run has ended."""

    signals: tuple[int, ...]
    received: str
    """Has a byte for each signal that the run's process has had."""
    terminated: str
    """Has a line for each child that the program itself has told to stop, and one once the run has saved."""
    inode: int

    def is_current(self) -> bool:
        try:
            return os.stat(self.received).st_ino == self.inode
        except OSError:
            return False

    def run_had_signal_since(self, moment: float) -> bool:
        with contextlib.suppress(OSError):
            is_recent = self.is_current() and os.stat(self.received).st_mtime >= moment
            return is_recent and not set(self.signals).isdisjoint(pathlib.Path(self.received).read_bytes())
        return False

    def note_terminated(self, pid: int) -> None:
        if self.is_current():
            with contextlib.suppress(OSError), open(self.terminated, "ab") as file:
                file.write(b"%d\n" % pid)

    def was_terminated(self, pid: int) -> bool:
        with contextlib.suppress(OSError):
            return self.is_current() and b"%d" % pid in pathlib.Path(self.terminated).read_bytes().split()
        return False

    def note_saved(self) -> None:
        self.note_terminated(_EVERY_CHILD)

    def has_saved(self) -> bool:
        return self.was_terminated(_EVERY_CHILD)


class Board(NamedTuple):
    """The run's end of a notice."""

    notice: Notice
    fd: int

    def post(self, number: int) -> None:
        os.write(self.fd, bytes([number]))


@contextlib.contextmanager
def posting(signals: Sequence[int]) -> Iterator[Board | None]:
    with contextlib.ExitStack() as undo:
        try:
            received, terminated = (undo.enter_context(_memory_file()) for _ in range(2))
        except (AttributeError, OSError):
            received = None
        if received is None:
            yield None
            return
        # A Python handler runs only once the main thread is back from its C call, and children cannot wait for that.
        # The wake-up descriptor is written at once. If an event loop has it, the handler must do alone.
        if (earlier := signal.set_wakeup_fd(received)) != -1:
            signal.set_wakeup_fd(earlier)
        paths = (f"/proc/{os.getpid()}/fd/{fd}" for fd in (received, terminated))
        yield Board(Notice(tuple(map(int, signals)), next(paths), next(paths), os.fstat(received).st_ino), received)


@contextlib.contextmanager
def _memory_file() -> Iterator[int]:
    """`os.memfd_create` is missing from a Python that was built for old systems, as conda's is."""
    if sys.platform != "linux" or (fd := ctypes.CDLL(None).memfd_create(b"statekeep", _CLOSE_ON_EXEC)) < 0:
        raise OSError("There are no files in memory here")
    try:
        os.set_blocking(fd, False)
        yield fd
    finally:
        # If Ctrl-C comes between these, the file stays open. Were it closed while signals are still written to its
        # number, they would land in whatever file gets that number next.
        _give_up_wakeup_fd(fd)
        os.close(fd)


def _give_up_wakeup_fd(ours: int) -> None:
    if (current := signal.set_wakeup_fd(-1)) not in (ours, -1):
        signal.set_wakeup_fd(current)
