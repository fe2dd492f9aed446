"""Read a folder checkpoint: statekeep files under a manifest that says which holds each piece."""

import collections
import contextlib
import functools
import math
import re
import threading
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np

from statekeep.errors import CorruptCheckpointError, ReplacedError
from statekeep.formats.base import damaged, missing_shard, parsing
from statekeep.formats.native import manifest, seal
from statekeep.formats.native.manifest import FolderManifest, PieceRecord
from statekeep.formats.native.reader import BlockPiece, DataFile
from statekeep.formats.safetensors.layout import to_json
from statekeep.state import boxes, workers
from statekeep.state.arrays import ManyPieces, Piece
from statekeep.state.boxes import Box, Shape
from statekeep.state.dtypes import DType
from statekeep.state.tree import Snapshot
from statekeep.storage import Path, Reader

MANIFEST = "manifest.json"
DATA_FILE = re.compile(r".+-(?P<save>[0-9a-f]{16})\.safetensors")

_MAX_MANIFEST = 1 << 30
_MOST_OPEN = 64
_M = TypeVar("_M")


class _Sealed(msgspec.Struct):
    contents: msgspec.Raw = msgspec.field(name=seal.MANIFEST_KEY)


def encode(contents: FolderManifest, where: object) -> bytes:
    data = bytearray(to_json({seal.CHECKSUM_KEY: seal.BLANK, seal.MANIFEST_KEY: contents}, where))
    seal.FOLDER.apply(data)
    return bytes(data)


def decode(data: bytes, kind: type[_M], where: str) -> _M:
    seal.FOLDER.check(bytearray(data), where)
    with parsing(where):
        return manifest.decode(msgspec.json.decode(data, type=_Sealed).contents, kind, where)


def read_manifest(folder: Path, kind: type[_M]) -> _M:
    """`kind` is `FolderManifest`, or a struct with just the fields that are wanted."""
    path = folder / MANIFEST
    return decode(path.read_bytes(_MAX_MANIFEST), kind, str(path))


def is_checkpoint(folder: Path, names: Sequence[str]) -> bool:
    """Whether a folder with this listing has a manifest of ours, be it sound or damaged."""
    if MANIFEST not in names:
        return False
    if any(map(DATA_FILE.fullmatch, names)):
        return True
    try:
        return seal.FOLDER.marks((folder / MANIFEST).read_bytes(128))
    except (FileNotFoundError, IsADirectoryError):
        return False


class Saved(msgspec.Struct):
    save: str


def current_save(folder: Path) -> str | None:
    try:
        return read_manifest(folder, Saved).save
    except FileNotFoundError:
        return None


def read(folder: Path, verify: bool) -> Snapshot:
    contents = read_manifest(folder, FolderManifest)
    with parsing(str(folder / MANIFEST)):
        files = Files(folder, contents, verify)
        cut = functools.cache(lambda number, shape: _Layout(contents.layouts[number], shape, len(contents.files)))

        def pieces(position: int, entry: str, dtype: DType, shape: Shape) -> Sequence[Piece]:
            if not (found := cut(contents.layout_of[position], shape)).is_sound:
                raise ValueError(f"the pieces of {entry} do not make up the array")
            return _Pieces(files, found, entry, dtype.itemsize, shape)

        snapshot = manifest.to_snapshot(contents, str(folder), pieces)
    snapshot.identity = contents.save
    snapshot.resources.callback(files.close)
    if folder.has_locks and len(contents.files) <= _MOST_OPEN:
        with contextlib.ExitStack() as on_error:
            on_error.push(snapshot)
            workers.for_each(range(len(contents.files)), files.pin, 1)
            on_error.pop_all()
    return snapshot


def _box(record: PieceRecord) -> Box | None:
    return None if record.start is None else Box(record.start, record.shape or ())


class Files:
    """A folder's data files, each opened when it is first needed."""

    def __init__(self, folder: Path, contents: FolderManifest, verify: bool) -> None:
        self._folder, self._contents, self._verify = folder, contents, verify
        self.paths = [folder / record.name for record in contents.files]
        self.openers = [functools.partial(self.open, number) for number in range(len(self.paths))]
        self._locks = [threading.Lock() for _ in self.paths]
        self._headers: dict[int, DataFile] = {}
        self._readers: collections.OrderedDict[int, Reader] = collections.OrderedDict()
        self._closed = False

    def open(self, number: int) -> tuple[DataFile, Reader]:
        with self._locks[number]:
            if self._closed:
                raise ValueError(f"{self._folder} is closed.")
            if (reader := self._readers.get(number)) is None:
                reader = self._readers[number] = self._open(number)
                if len(self._readers) > _MOST_OPEN:
                    self._readers.popitem(last=False)  # It closes once no thread is reading from it.
            if number not in self._headers:
                file, _ = DataFile.parse(reader, self._verify)
                if file.checksum != self._contents.files[number].checksum:
                    raise damaged(reader.name, "it is not the file that the manifest names")
                self._headers[number] = file
            return self._headers[number], reader

    def _open(self, number: int) -> Reader:
        try:
            return self.paths[number].open()
        except FileNotFoundError:
            if current_save(self._folder) != self._contents.save:
                raise ReplacedError.at(self._folder) from None
            raise missing_shard(str(self._folder), self.paths[number].name) from None

    def pin(self, number: int) -> None:
        """Open a file now, so that a later save cannot take it away. Damage waits for whoever reads it."""
        with contextlib.suppress(CorruptCheckpointError):
            self._readers[number] = self._open(number)

    def close(self) -> None:
        self._closed = True
        while self._readers:
            self._readers.popitem()[1].close()


class _Layout:
    """One way of cutting arrays of one shape, checked once for all that share it."""

    def __init__(self, records: list[PieceRecord], shape: Shape, files: int) -> None:
        self.records = records
        found = [_box(record) or Box.whole(shape) for record in records]
        self.is_sound = boxes.tiles(shape, found) and all(record.file < files for record in records)
        corners = np.array(found if self.is_sound else [], np.int64).reshape(len(found) * self.is_sound, 2, len(shape))
        self._starts, self._ends = corners[:, 0], corners.sum(axis=1)

    def overlapping(self, wanted: Box) -> list[int]:
        hits = (self._starts < np.add(wanted.start, wanted.shape)) & (self._ends > wanted.start)
        return list(np.flatnonzero(hits.all(axis=1)).tolist())


class _Pieces(ManyPieces):
    """An array's pieces, made on demand: a save from a thousand ranks has millions."""

    def __init__(self, files: Files, layout: _Layout, entry: str, width: int, shape: Shape) -> None:
        self._files, self._layout, self._entry, self._width, self._shape = files, layout, entry, width, shape

    def __len__(self) -> int:
        return len(self._layout.records)

    def __getitem__(self, position: Any) -> Any:
        record = self._layout.records[position]
        box = _box(record)
        size = math.prod(box.shape if box else self._shape) * self._width
        return BlockPiece(self._files.openers[record.file], self._entry, size, box)

    def near(self, wanted: Box) -> Sequence[Piece]:
        return [self[position] for position in self._layout.overlapping(wanted)]
