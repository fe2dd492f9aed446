"""Check that the ranks see one folder, and not each a disk of its own under the same path."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence

from statekeep.distributed.exchange import NotShared
from statekeep.distributed.group import Group
from statekeep.native import commit
from statekeep.storage.base import Path

_PROBE = ".statekeep-probe-"

_LONGEST_DELAY = 65.0
"""By default, NFS may show a machine what a folder held up to a minute ago."""

_SHORT_DELAY = 5.0


def check_on_entering(group: Group, folder: Path, lock_name: str) -> None:
    """Rank 0, which holds the folder's lock, makes an empty file, and every other rank must see it."""
    if group.size == 1:
        return
    purpose = "check that they see one folder"
    with contextlib.ExitStack() as cleanup:

        def make_probe() -> str:
            for name in folder.names():
                if name.startswith(_PROBE):  # A job was killed at this point.
                    _remove(folder / name)
            probe = folder / f"{_PROBE}{os.urandom(8).hex()}"
            cleanup.callback(_remove, probe)
            try:
                cleanup.callback(probe.create_marker())
            except OSError:  # The disk is full. The run can still resume and prune, and each save is checked too.
                return lock_name
            return probe.name

        name = group.on_leader(purpose, make_probe, str)
        with group.together(purpose):
            # Listing a folder makes NFS ask its server again.
            if group.rank and not _soon(group, folder, lambda: bool((folder / name).kind()) or name in folder.names()):
                raise _error(folder, blind=group.rank, writer=0)


def check_files_are_seen(group: Group, folder: Path, files: Sequence[Sequence[str]]) -> None:
    """For rank 0, before it commits. `files` has the names of those that each rank has written."""

    def unseen_ranks() -> list[int]:
        names = set(folder.names())
        return [rank for rank, own in enumerate(files) if not names.issuperset(own)]

    if any(files[1:]) and not _soon(group, folder, lambda: not unseen_ranks()) and (ranks := unseen_ranks()):
        raise _error(folder, blind=0, writer=ranks[0])


def check_save_is_seen(group: Group, folder: Path, save: str) -> None:
    """For a rank that has written no file, of which rank 0 can therefore not tell."""

    def sees_marker() -> bool:
        return any(match and match["save"] == save for match in map(commit.MARKER.fullmatch, folder.names()))

    if group.rank and not _soon(group, folder, sees_marker):
        raise _error(folder, blind=group.rank, writer=0)


def _soon(group: Group, folder: Path, is_seen: Callable[[], bool]) -> bool:
    since, pause = time.monotonic(), 0.02
    while not is_seen():
        deadline = since + min(_LONGEST_DELAY if folder.shows_changes_late else _SHORT_DELAY, group.timeout / 2)
        group.raise_if_a_rank_is_lost()
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(pause := min(2 * pause, 2), left))
    return True


def _remove(probe: Path) -> None:
    with contextlib.suppress(OSError):
        probe.remove()


def _error(folder: Path, *, blind: int, writer: int) -> NotShared:
    return NotShared(
        f"Rank {blind} does not see a file that rank {writer} made in {folder}, so the ranks do not share that folder, "
        "and what they saved there could not be loaded. Give every rank the same path on a file system that all the "
        "machines mount, or a bucket's URL."
    )
