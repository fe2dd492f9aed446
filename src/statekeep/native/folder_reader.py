"""Read a folder checkpoint: statekeep files under a manifest that says which holds each piece."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from statekeep.errors import CorruptCheckpointError, ReplacedError, missing_file, parsing
from statekeep.native import manifest, rank_records
from statekeep.native.chain import Chain
from statekeep.native.data_file import DataFile
from statekeep.native.file_reader import piece_of
from statekeep.native.folder import MANIFEST, current_save, read_manifest
from statekeep.native.manifest import FolderManifest, PieceRecord
from statekeep.runtime import threads
from statekeep.snapshot import boxes
from statekeep.snapshot.arrays import Array, ManyPieces, Piece
from statekeep.snapshot.boxes import Box, Shape
from statekeep.snapshot.dtypes import DType
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Path
from statekeep.storage.files import Reader

_MOST_OPEN, _MOST_OPEN_OF_A_BASE = 64, 16


def read(folder: Path, chain: Chain) -> Snapshot:
    contents = read_manifest(folder, FolderManifest, chain.key)
    is_encrypted = manifest.ENCRYPTED in contents.features
    link = chain.link(contents.base, is_encrypted=is_encrypted)
    with parsing(str(folder / MANIFEST)):
        most_open = _MOST_OPEN_OF_A_BASE if chain.patches else _MOST_OPEN
        files = DataFiles(folder, contents, chain.verify, chain.key, most_open)
        layout_for = functools.cache(
            lambda number, shape: _Layout(contents.layouts[number], shape, len(contents.files))
        )

        def piece(name: str, dtype: DType, shape: Shape, record: PieceRecord) -> Piece:
            return piece_of(files.openers[record.file], name, dtype, shape, record.box, link)

        def pieces(position: int, name: str, dtype: DType, shape: Shape) -> Sequence[Piece]:
            if not (layout := layout_for(contents.layout_of[position], shape)).is_sound:
                raise ValueError(f"the pieces of {name} do not make up the array")
            return _Pieces(layout, functools.partial(piece, name, dtype, shape))

        def array_from(position: int, records: list[PieceRecord]) -> Array:
            array, name = arrays[position], contents.arrays[position].name
            found = [piece(name, array.dtype, array.shape, record) for record in records]
            return Array(array.dtype, array.shape, found, array.kind)

        arrays = manifest.arrays_of(contents, str(folder), pieces)
        snapshot = manifest.with_arrays(contents, str(folder), arrays)
        if contents.ranks is not None:
            snapshot.ranks = rank_records.read(contents, snapshot, arrays, array_from)
    snapshot.identity, snapshot.step = contents.save, contents.run.step if contents.run else None
    snapshot.is_encrypted = is_encrypted
    snapshot.resources.callback(files.close)
    if folder.keeps_open_files and len(contents.files) <= most_open:
        with contextlib.ExitStack() as on_error:
            on_error.push(snapshot)
            threads.for_each(range(len(contents.files)), files.open_ahead, 1)
            on_error.pop_all()
    return link.attached_to(snapshot) if link else snapshot


class DataFiles:
    """A folder's data files, each opened when it is first needed."""

    def __init__(
        self, folder: Path, contents: FolderManifest, verify: bool, key: bytes | None, most_open: int = _MOST_OPEN
    ) -> None:
        self._folder, self._contents, self._verify, self._key = folder, contents, verify, key
        self._most_open = most_open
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
                if len(self._readers) > self._most_open:
                    self._readers.popitem(last=False)  # It closes once no thread is reading from it.
            if number not in self._headers:
                file, _ = DataFile.parse(reader, self._verify, self._key, self._contents.files[number].identity)
                self._headers[number] = file
            return self._headers[number], reader

    def _open(self, number: int) -> Reader:
        for folder in self._folder.nearer_copies:
            with contextlib.suppress(OSError):
                return (folder / self.paths[number].name).open()
        try:
            return self.paths[number].open()
        except FileNotFoundError:
            if current_save(self._folder) != self._contents.save:
                raise ReplacedError.at(self._folder) from None
            raise missing_file(str(self._folder), self.paths[number].name) from None

    def open_ahead(self, number: int) -> None:
        """Open a file now, so that a later save cannot take it away. Damage is raised when it is read."""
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
        found = [record.box or Box.whole(shape) for record in records]
        self.is_sound = boxes.tiles(shape, found) and all(record.file < files for record in records)
        corners = np.array(found if self.is_sound else [], np.int64).reshape(len(found) * self.is_sound, 2, len(shape))
        self._starts, self._ends = corners[:, 0], corners.sum(axis=1)

    def overlapping(self, wanted: Box) -> list[int]:
        hits = (self._starts < np.add(wanted.start, wanted.shape)) & (self._ends > wanted.start)
        return list(np.flatnonzero(hits.all(axis=1)).tolist())


class _Pieces(ManyPieces):
    """An array's pieces, made on demand: a save from a thousand ranks has millions."""

    def __init__(self, layout: _Layout, piece: Callable[[PieceRecord], Piece]) -> None:
        self._layout, self._piece = layout, piece

    def __len__(self) -> int:
        return len(self._layout.records)

    def __getitem__(self, position: Any) -> Any:
        return self._piece(self._layout.records[position])

    def near(self, wanted: Box) -> Sequence[Piece]:
        return [self[position] for position in self._layout.overlapping(wanted)]
