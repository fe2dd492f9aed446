"""Ask the system whether another rank of this machine is still running. That needs no answer from the rank itself."""

import collections
import os
import pathlib
from collections.abc import Sequence

import msgspec

from statekeep.storage import owner

_MOST_WATCHED = 16


class Process(msgspec.Struct, array_like=True):
    machine: str
    pid: int
    started: int | None
    """Tells it from a later process with the same id. Only Linux gives it."""

    def is_visible(self) -> bool:
        """The system may hide other users' processes."""
        return self.started is not None and _start_time(self.pid, if_unknown=None) == self.started

    def has_ended(self) -> bool:
        """For one that was visible."""
        return _start_time(self.pid, if_unknown=self.started) != self.started


def this_process() -> Process:
    return Process(owner.machine(), os.getpid(), _start_time(os.getpid(), if_unknown=None))


def to_watch(processes: Sequence[Process]) -> list[dict[int, Process]]:
    """For each rank, a few ranks of its machine, itself among them."""
    circles: dict[str, dict[int, Process]] = collections.defaultdict(dict)
    found = []
    for rank, process in enumerate(processes):
        if len(circles[process.machine]) == _MOST_WATCHED:
            del circles[process.machine]
        circles[process.machine][rank] = process
        found.append(circles[process.machine])
    return found


def _start_time(pid: int, *, if_unknown: int | None) -> int | None:
    """None if it has ended, even if its parent has not asked yet."""
    try:
        state, *fields = pathlib.Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if state in (b"Z", b"X") else int(fields[18])
    except (FileNotFoundError, ProcessLookupError):
        return None
    except (OSError, ValueError, IndexError):
        return if_unknown
