"""Checkpoints that all ranks write and read together, each its own shards."""

import contextlib
import functools
import os
import shutil
from collections.abc import Mapping
from typing import Any

from statekeep.api.background import queue_for
from statekeep.api.load import restore
from statekeep.api.save import save_folder
from statekeep.distributed.group import Group
from statekeep.distributed.save import JointSave
from statekeep.distributed.transports.torch import default_group
from statekeep.errors import MismatchError, name_listing
from statekeep.formats.opening import open_snapshot
from statekeep.integrations.lightning import private
from statekeep.integrations.lightning.replacing import finish_killed_swap, replacing
from statekeep.native import folder as folders
from statekeep.native.commit import Transaction
from statekeep.native.destination import Destination
from statekeep.native.manifest import FORMAT_NAME
from statekeep.objects.capture import to_snapshot, walk
from statekeep.objects.roles import describer
from statekeep.run.checkpointer import FileCheckpointer
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Path, as_path
from statekeep.storage.locating import Location, locate


class FolderCheckpointer(FileCheckpointer):
    """Every rank must make the calls that it adds."""

    def save_shards(self, state: dict[Any, Any], models: Mapping[Any, Any], path: str, *, wait: bool) -> None:
        """`models` are those whose state dicts `state` has. Only they can tell a parameter from a buffer."""
        group = Group.of(default_group())

        def capture() -> Snapshot:
            self.wait()  # Inside the plan, so that the other ranks hear of an error.
            snapshot = to_snapshot(walk(state, NameFilter(), group.rank), NameFilter())
            roles = functools.cache(lambda: describer(walk({**state, **models}, NameFilter(), group.rank)))
            snapshot.describe = lambda name: roles()(name)
            return snapshot

        def has_another_kind() -> bool:
            finish_killed_swap(path)
            return os.path.isfile(path) or private.is_lightnings_folder(path)

        is_in_the_way = group.on_leader("look at the destination", has_another_kind, bool)
        with replacing(path, group) if is_in_the_way else contextlib.nullcontext(path) as dest:
            job = JointSave(group, Destination(locate(dest), compression=self._compression))
            self._write = save_folder(job, capture, background=self._background and not (wait or is_in_the_way))

    def stored_keys(self, path: str) -> list[Any] | None:
        """The top-level keys, once any write has ended. None if the checkpoint is not of statekeep's format."""

        def look() -> list[Any] | None:
            place = locate(path)
            self.wait()
            queue_for(place).wait()  # Another checkpointer may be writing it.
            finish_killed_swap(path)
            if private.is_lightnings_folder(path) or _is_pytorchs_file(path):
                return None
            with open_snapshot(place) as stored:
                return list(stored.tree.items) if stored.format == FORMAT_NAME else None

        return Group.of(default_group()).on_leader("open the checkpoint", look, list[Any] | None)

    def restore_shards(self, target: object, path: str, root: str | None, *, strict: bool = True) -> None:
        """As in `load_state_dict`, another shape is an error even without `strict`."""
        if mismatched := restore(target, path, root=root, strict=strict, group=default_group()).mismatched:
            raise MismatchError(f"{path} has other shapes for these:\n{name_listing(mismatched)}")

    def remove(self, path: Location) -> None:
        place, earlier = as_path(locate(path), "Removing a checkpoint"), self._write
        if place.kind() != "folder" or place.is_link():
            super().remove(path)
            return

        def remove_after_write() -> None:
            if earlier is not None:
                earlier.result()
            _remove_folder(place)

        if earlier is None:
            remove_after_write()
        else:
            with (queue := queue_for(place)).lock:
                self._write = queue.submit(remove_after_write)


def _is_pytorchs_file(path: str) -> bool:
    """It may hold objects that only `torch.load` can make, so it is not opened."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _remove_folder(folder: Path) -> None:
    if folders.is_checkpoint(folder, folder.names()):
        with Transaction(folder) as transaction:
            transaction.remove(folders.read_manifest(folder, folders.SaveId, None, needs_key=False).save)
    elif private.is_lightnings_folder(str(folder)):
        shutil.rmtree(str(folder))
