"""Put a folder in the place of a file, or a file in the place of a folder, which an ordinary rename cannot do."""

import contextlib
import os
from collections.abc import Iterator

from statekeep.distributed.group import Group
from statekeep.storage.local import system

_NEW, _OLD = ".statekeep-new", ".statekeep-old"


@contextlib.contextmanager
def replacing(path: str, group: Group) -> Iterator[str]:
    """Gives a path beside the old checkpoint to write to, and then swaps the two."""
    group.on_leader("clear what a killed save left", lambda: system.remove(path + _NEW), type(None))
    yield path + _NEW
    group.on_leader("replace the checkpoint", lambda: _swap(path), type(None))


def _swap(path: str) -> None:
    system.remove(path + _OLD)
    if not system.exchange(path + _NEW, path):
        os.rename(path, path + _OLD)
    _finish(path)


def finish_killed_swap(path: str) -> None:
    """Where the swap takes two renames, a kill between them leaves both checkpoints whole, and neither at `path`."""
    if not os.path.lexists(path) and os.path.lexists(path + _OLD) and os.path.lexists(path + _NEW):
        _finish(path)


def _finish(path: str) -> None:
    if not os.path.lexists(path):
        os.rename(path + _NEW, path)
    system.sync_folder(os.path.dirname(os.path.abspath(path)))
    system.remove(path + _OLD)
    system.remove(path + _NEW)
