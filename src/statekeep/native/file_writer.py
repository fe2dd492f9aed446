"""Write one statekeep file: threads have its blocks encoded, and send them on in an order that the place allows."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple, cast

from statekeep.native import image
from statekeep.native.destination import Destination
from statekeep.native.encoder import Encoder, compresses
from statekeep.native.layout import Batch
from statekeep.native.spool import InPlaceSpool, Spool, spool_for
from statekeep.runtime import buffers, progress, threads
from statekeep.runtime.buffers import BLOCK
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import StagedPiece
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Place
from statekeep.storage.files import Writer

_SPAN = 16 * BLOCK
"""Of one write from the staging buffer. Each call takes the GIL from training once more."""


def write(snapshot: Snapshot, dest: Destination, data_file: "DataFileOptions | None" = None) -> str:
    """Write and commit the file, and return its identity."""
    file, is_alone = _FileWriter(snapshot, dest, data_file), data_file is None
    in_any_order, replaces = dest.place.has_random_writes, data_file.replaces if data_file else None
    with dest.place.create(
        overwrite=dest.overwrite, read_only=dest.read_only, atomic=is_alone, replaces=replaces
    ) as writer:
        if in_any_order:
            return file.write_header_last(writer)
        return file.write_front_to_back(writer, spools=dest.place.is_remote or dest.compression or bool(dest.base))


class DataFileOptions(NamedTuple):
    """For a file of a folder checkpoint. Its name is new, and nothing refers to it yet."""

    replaces: Place
    boxes: Mapping[str, Box]
    """Of its arrays that are parts of larger ones."""


class _FileWriter:
    """Making one plans the file, and raises for whatever cannot be stored, before a byte is written."""

    def __init__(self, snapshot: Snapshot, dest: Destination, data_file: DataFileOptions | None) -> None:
        names = trees.arrays(snapshot.tree)
        self._arrays, found = list(names), image.find(names)
        self._is_staged = found is not None
        """If so, the arrays are copies that were made for this file alone."""
        staged = None if compresses(dest) else found
        self._encoder = Encoder(
            snapshot, names, dest, data_file.boxes if data_file else None, staged[0] if staged else None
        )
        self._layout, self._header = self._encoder.layout, self._encoder.header
        self._image = staged[1] if staged and dest.key is None else None
        in_order = not staged and any(piece.read_queue is not None for array in names for piece in array.pieces)
        self._threads = 1 if in_order else threads.THREADS
        self._max_size = self._header.size + sum(self._layout.most_lengths)

    def _write_image(self, writer: Writer, data: memoryview) -> None:
        """One thread hashes, which is quicker than a disk and leaves the other cores to training. The rest write."""

        def hash_all() -> None:
            for batch in self._layout.batches:
                threads.raise_if_cancelled()
                self._encoder.hash_in_place(batch, data)

        def write_span(low: int, high: int) -> None:
            writer.write_at(self._header.size + low, data[low:high])
            progress.advance(high - low)

        edges = [0, *range(_SPAN - self._layout.lead, len(data), _SPAN), len(data)]
        tasks: list[Callable[[], None]] = [hash_all, *(partial(write_span, *span) for span in pairwise(edges))]
        threads.for_each(tasks, lambda task: task(), self._threads if len(data) > BLOCK else 1)

    def write_header_last(self, writer: Writer) -> str:
        """For a place with random writes."""
        batches, turns, end = self._layout.batches, threads.Turns(), self._header.size
        writer.expect(self._max_size, exact=not self._layout.codecs)

        def write_unencoded(batch: Batch) -> None:
            with writer.range_at(self._header.size + batch.offset, batch.size) as out:
                progress.advance(self._encoder.fill(batch, out))

        def write_encoded(batch: Batch) -> None:
            """Its offset is known only once every earlier batch has been encoded."""
            nonlocal end
            with buffers.scratch(batch.capacity) as buffer:
                with turns.of(batch.number) as wait_for_turn:
                    size = self._encoder.fill(batch, buffer)
                    progress.advance(batch.size)
                    wait_for_turn()
                    offset, end = end, end + size
                writer.write_at(offset, buffer[:size])

        if self._image is not None:
            self._write_image(writer, self._image)
        else:
            threads.for_each(batches, write_encoded if self._layout.codecs else write_unencoded, self._threads)
        header, identity = self._header.finish()
        writer.write_at(0, header)
        return identity

    def write_front_to_back(self, writer: Writer, *, spools: bool) -> str:
        """The header comes first and holds the hashes, so the data waits: in the staging buffer, or in a spool.

        What is in neither is made a second time, and must then hash as it did.
        """
        batches, turns = self._layout.batches, threads.Turns()
        writer.expect(self._max_size, exact=not self._layout.codecs)

        def make(batch: Batch) -> None:
            if self._image is not None:
                self._encoder.hash_in_place(batch, self._image)
            else:
                with buffers.scratch(batch.capacity) as buffer:
                    spool.keep(batch.number, buffer[: self._encoder.fill(batch, buffer)])
            progress.advance(0)

        def send(batch: Batch) -> None:
            with turns.of(batch.number) as wait_for_turn, buffers.scratch(batch.capacity) as buffer:
                if self._image is not None:
                    data = self._image[batch.offset : batch.offset + batch.size]
                else:
                    data = buffer[: spool.read(batch.number, buffer) or self._encoder.fill_again(batch, buffer)]
                wait_for_turn()
                writer.stream.write(data)
                progress.advance(batch.size)

        with spool_for(sum(self._layout.most_lengths) if spools and not self._is_staged else 0) as temporary:
            spool: Spool = InPlaceSpool(self._staged_blocks) if self._is_staged else temporary
            threads.for_each(batches, make, self._threads)
            header, identity = self._header.finish()
            for at in range(0, len(header), BLOCK):
                writer.stream.write(header[at : at + BLOCK])
            threads.for_each(batches, send, self._threads if self._image is None else 1)
        return identity

    def _staged_blocks(self, batch: int) -> list[memoryview]:
        blocks = ((self._arrays[number], at, size) for number, at, size in self._layout.batches[batch].blocks)
        return [cast("StagedPiece", array.pieces[0]).memory[at : at + size] for array, at, size in blocks]
