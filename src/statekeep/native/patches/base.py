"""The checkpoint that a patch is being made against, and the results that this process keeps for its next patches."""

import collections
import contextlib
import dataclasses
import errno
import threading
from collections.abc import Hashable, Sequence
from typing import TypeAlias

import numpy as np
from xxhash import xxh3_128_digest

from statekeep.errors import FormatError, printable, warn
from statekeep.native import reading
from statekeep.native.chain import beside_its_base, part_of
from statekeep.native.codecs.delta import Delta
from statekeep.native.file_reader import BlockPiece
from statekeep.native.hashing import copy_and_hash, nth_hash
from statekeep.native.manifest import BaseRecord
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.schedule import SMALL
from statekeep.snapshot.tree import Node, Snapshot
from statekeep.storage.base import Path

MOST_PATCHES = 32
"""In one chain. The save after that writes a whole checkpoint."""

_MOST_KEPT, _MOST_SPARES = 4, 12

_Blocks: TypeAlias = dict[Hashable, tuple[bytes, memoryview]]
"""By their places, blocks with their hashes. One is used only if the base records that hash, so none can be stale."""

_kept: collections.OrderedDict[tuple[str, str], _Blocks] = collections.OrderedDict()
"""The last result of each series of patches, by where its base and it were saved."""
_kept_lock = threading.Lock()


def _exchange_kept(base: str, dest: str, new: _Blocks) -> _Blocks:
    """Takes the base's blocks, or else the memory of another patch of the same base."""
    with _kept_lock:
        found = [key for key in _kept if key[1] == base] or [key for key in _kept if key[0] == base]
        earlier = _kept.pop(found[0]) if found else {}
        _kept[base, dest] = new
        while len(_kept) > _MOST_KEPT:
            _kept.popitem(last=False)
        return earlier


class Base:
    """Call `open` once any earlier save of it has landed, and `close` once the patch is written."""

    def __init__(self, place: Path, dest: Path, key: bytes | None, *, keeps_result: bool) -> None:
        self._place, self._dest, self._key, self._keeps_result = place, dest, key, keeps_result
        self._snapshot: Snapshot | None = None
        self._leaves: dict[str, Node] = {}
        self._earlier: _Blocks = {}
        self._result: _Blocks | None = None
        self._spares: collections.deque[memoryview] = collections.deque(maxlen=_MOST_SPARES)
        self.identity = ""
        self.record: BaseRecord | None = None
        """None if the chain is so long that a whole checkpoint is to be written."""

    def open(self) -> None:
        place, dest = self._place, self._dest
        try:
            base = self._snapshot = reading.open_either(place, self._key)
        except FileNotFoundError:
            raise FileNotFoundError(
                errno.ENOENT, "The base is missing; leave base out to start anew", str(place)
            ) from None
        if base is None:
            raise FormatError(f"{place} is no statekeep checkpoint, so it has no checksums to pin. Convert it first.")
        if base.is_encrypted != (self._key is not None):
            raise FormatError(f"{place} is not encrypted, so a patch of it cannot be. Leave base out for this save.")
        refuse_to_replace_a_base(dest, place, names := [place.name, *base.bases])
        self.identity = base.identity
        if len(names) <= MOST_PATCHES:
            self.record, self._leaves = BaseRecord(names, base.identity), trees.leaves(base.tree)
            self._warn_of_missing(base.bases)
        if self._keeps_result:
            self._result = {}
            self._earlier = _exchange_kept(place.canonical(), dest.canonical(), self._result)

    def _warn_of_missing(self, names: Sequence[str]) -> None:
        """A kept result needs none of them, so nothing else would notice."""
        if names and (missing := set(names).difference(self._place.parent.names())):
            warn(
                f"{self._dest} rests on {printable(min(missing))}, which is missing, so only a target that holds "
                f"{self._place.name} can be restored from it. For a whole checkpoint, leave base out."
            )

    def close(self) -> None:
        if self._snapshot is not None:
            self._snapshot.resources.close()
        self._snapshot, self._leaves, self._earlier = None, {}, {}
        self._spares.clear()

    def array(self, name: str, like: Array, box: Box | None) -> "BaseArray | None":
        """What it has in the place of an array, which may be this box of a larger one."""
        if box is None and getattr(self._leaves.get(name), "shape", None) != like.shape:
            return None
        part = part_of(self._leaves.get(name), like.dtype, box or Box.whole(like.shape))
        return None if part is None else BaseArray(part, (name, box), self._earlier, self._result, self._spares)


def refuse_to_replace_a_base(dest: Path, patch: Path, names: list[str]) -> None:
    if dest.canonical() in {(beside_its_base(patch, name).parent / name).canonical() for name in names}:
        raise ValueError(
            f"{dest} is a base of this patch, which could never be read without it. Save under a new name."
        )


@dataclasses.dataclass
class BaseArray:
    array: Array
    place: Hashable
    earlier: _Blocks
    result: _Blocks | None
    """None if the result is not to be kept."""
    spares: collections.deque[memoryview]

    def encode(self, codec: Delta, new: Array, offset: int, size: int, out: memoryview) -> tuple[int, bytes, bytes]:
        """Encode a block of `new`. Returns the stored length, its hash, and the hash of the base's block."""
        old_digest, old = self.earlier.pop((self.place, offset), (b"", None))
        if old is None or len(old) != size:
            old_digest, old = b"", self._buffer(size)
        if not old_digest or old_digest != self._recorded_hash(offset):
            self.array.read_into(offset, old)
            old_digest = xxh3_128_digest(old)
        digest = copy_and_hash(new, offset, block := self._buffer(size))
        length = codec.encode(block, out, old)
        if self.result is not None:
            self.result[self.place, offset] = digest, block
        if size >= SMALL:
            self.spares.extend([old] if self.result is not None else [old, block])
        return length, digest, old_digest

    def _buffer(self, size: int) -> memoryview:
        """The memory of a base's block goes on to hold a later block of the result, which spares a copy."""
        for _ in range(len(self.spares)):
            with contextlib.suppress(IndexError):  # Another thread has taken the last.
                if len(spare := self.spares.popleft()) == size:
                    return spare
                self.spares.append(spare)
        return np.empty(size, np.uint8).data

    def _recorded_hash(self, offset: int) -> bytes | None:
        piece = self.array.pieces[0]
        hashes = piece.content_hashes() if isinstance(piece, BlockPiece) else None
        return hashes and nth_hash(hashes, offset // BLOCK)
