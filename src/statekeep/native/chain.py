"""Find a patch's base, when it is first needed."""

import dataclasses
import functools
import threading
from collections.abc import Callable

from statekeep.errors import CorruptCheckpointError, FormatError, damaged, parsing, printable
from statekeep.native.manifest import BaseRecord
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.dtypes import DType
from statekeep.snapshot.tree import Node, Snapshot
from statekeep.storage.base import Path, Place, as_path
from statekeep.storage.locating import locate


@dataclasses.dataclass(frozen=True)
class Chain:
    """How a checkpoint is being read, and through which patches it was reached."""

    place: Place
    verify: bool
    key: bytes | None = dataclasses.field(repr=False)
    open: "Callable[[Chain], Snapshot | None]"
    """Opens a place in our format. None if it holds something else."""
    patches: tuple[str, ...] = ()

    def link(self, record: BaseRecord | None, *, is_encrypted: bool) -> "Link | None":
        return None if record is None else Link(self, record, is_encrypted)


def part_of(node: Node, dtype: DType, box: Box) -> Array | None:
    """None unless the node is an array of this dtype that has the box."""
    if type(node) is not Array or node.dtype != dtype or len(node.shape) != len(box.shape) or not box.size:
        return None
    return node.part(box) if box.overlap(Box.whole(node.shape)) == box else None


def beside_its_base(patch: Path, base_name: str) -> Path:
    """The patch, or what it leads to if it is a link, such as `latest`, and the base lies there."""
    real = as_path(locate(patch.canonical()), "A patch") if patch.is_link() else patch
    return real if real is not patch and (real.parent / base_name).kind() else patch


class Link:
    """From a patch to its base. Any thread may use it."""

    def __init__(self, chain: Chain, record: BaseRecord, is_encrypted: bool) -> None:
        self._chain, self._record, self._is_encrypted = chain, record, is_encrypted
        self._lock = threading.Lock()
        self._base: Snapshot | None = None
        self._leaves: dict[str, Node] = {}

    def attached_to(self, patch: Snapshot) -> Snapshot:
        patch.bases, patch.check = self._record.names, lambda: self._opened().check()
        patch.resources.callback(self._close)
        return patch

    def _close(self) -> None:
        if self._base is not None:
            self._base.resources.close()

    def later(self, name: str, dtype: DType, box: Box) -> Callable[[], Array]:
        """Gives a box of the base's array."""

        @functools.cache
        def find() -> Array:
            self._opened()
            if (part := part_of(self._leaves.get(name), dtype, box)) is None:
                raise damaged(str(self._chain.place), f"its base has nothing that {name} could be a patch of")
            return part

        return find

    def _opened(self) -> Snapshot:
        with self._lock:
            if self._base is None:
                base = self._open()
                self._base, self._leaves = base, trees.leaves(base.tree)
            return self._base

    def _open(self) -> Snapshot:
        chain, name = self._chain, self._record.names[0]
        start = f"{chain.place} is a patch of {printable(name)}"
        if not isinstance(chain.place, Path):
            raise FormatError(f"{start}, which cannot be found from a file object. Name it by its path.")
        with parsing(str(chain.place)):
            patch = beside_its_base(chain.place, name)
            place = patch.parent / name
        if name in (patches := (*chain.patches, patch.name)) or len(patches) > 100:
            circle = printable(" -> ".join([*patches, name]))
            raise CorruptCheckpointError(f"{start}, so its bases go round in a circle: {circle}. Was one renamed?")
        try:
            base = chain.open(dataclasses.replace(chain, place=place, patches=patches))
        except FileNotFoundError:
            raise CorruptCheckpointError(f"{start}, which is missing. Put that in the same folder.") from None
        if base is None or (base.identity, base.is_encrypted) != (self._record.identity, self._is_encrypted):
            if base is not None:
                base.resources.close()
            raise CorruptCheckpointError(
                f"{start}, and {place} is not the checkpoint that it was made against. Put that one back, or use a "
                "checkpoint that is no patch."
            )
        return base
