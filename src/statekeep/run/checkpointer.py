"""Checkpointers save, resume and remove checkpoints, in an order that never leaves a job without a durable one.

They know nothing of training loops. `Run` and the integrations decide when to call them.
"""

from collections.abc import Callable, Collection
from typing import Any, cast

from statekeep.api.background import Write, queue_for
from statekeep.api.reading import read_with
from statekeep.api.save import save
from statekeep.distributed.group import Group
from statekeep.native.manifest import FORMAT_NAME
from statekeep.objects.build import Builder
from statekeep.snapshot.tree import Branch, Snapshot
from statekeep.storage.base import as_path
from statekeep.storage.locating import Location, locate


class Checkpointer:
    """Has at most one write under way. The next call that waits for it raises its error."""

    def __init__(self, *, background: bool, compression: bool) -> None:
        self._background, self._compression = background, compression
        self._write: Write | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A trainer may be pickled for its child processes, and the write is not theirs."""
        return {**vars(self), "_write": None}

    def has_failed(self) -> bool:
        return self._write is not None and self._write.has_ended and self._write.error is not None

    def wait_without_raising(self) -> None:
        if self._write is not None:
            self._write.wait()

    def wait(self) -> None:
        self.wait_without_raising()
        write, self._write = self._write, None
        if write is not None:
            write.result()


class FileCheckpointer(Checkpointer):
    """For a trainer that names its own checkpoints, and decides which to remove."""

    def save(self, state: object, path: Location, *, wait: bool = False, format: str = FORMAT_NAME) -> None:
        self.wait()
        background = self._background and not wait
        write = save(state, path, format=format, compression=self._compression, background=background)
        self._write = cast("Write | None", write)

    def load(
        self,
        path: Location,
        *,
        keys: Collection[str] | None = None,
        device: object = None,
        find_class: Callable[[str], type | None] | None = None,
    ) -> Any:
        """With `keys`, only those of the top-level keys are read. `find_class` is as for `Builder`."""

        def build(stored: Snapshot) -> Any:
            stored.check()
            tree = stored.tree
            if keys is not None and type(tree) is Branch:
                tree = tree.with_items({key: node for key, node in tree.items.items() if key in keys})
            return Builder(stored.source, device=device, find_class=find_class).build(tree)

        self.wait()
        place = locate(path)
        queue_for(place).wait()  # Another checkpointer may be writing this file.
        return read_with(place, Group(), build)

    def remove(self, path: Location) -> None:
        """The file goes only once the one that is being written is durable."""
        place, earlier = as_path(locate(path), "Removing a checkpoint"), self._write
        if earlier is None:
            place.remove()
            return

        def remove_after_write() -> None:
            earlier.result()
            place.remove()

        queue = queue_for(place)
        with queue.lock:
            self._write = queue.submit(remove_after_write)
