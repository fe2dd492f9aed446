"""Write one statekeep file: threads hash each block where nothing can change it any more, and send it on."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple, cast

from xxhash import xxh3_128_digest

from statekeep.errors import CheckpointError, printable
from statekeep.native import image
from statekeep.native.codecs.delta import Delta
from statekeep.native.destination import Destination
from statekeep.native.encryption import Cipher
from statekeep.native.hashing import copy_and_hash
from statekeep.native.header import Header
from statekeep.native.layout import Batch, Layout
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
        self._where, self._arrays = str(dest.place), list(names)
        base = dest.base if dest.base and dest.base.record else None
        boxes = data_file.boxes if data_file else {}
        found_in_base = ((name, base.array(name, array, boxes.get(name))) for array, name in names.items() if base)
        self._bases = {name: array for name, array in found_in_base if array is not None}
        self._cipher = Cipher(dest.key, "file") if dest.key is not None else None
        found = image.find(names)
        self._is_staged = found is not None
        """If so, the arrays are copies that were made for this file alone."""
        compress = dest.compression or base is not None
        staged = None if compress else found
        self._layout = staged[0] if staged else Layout(names, compress=compress, patched=self._bases)
        self._image = staged[1] if staged and not self._cipher else None
        record = base.record if base and not data_file else None
        self._header = Header(snapshot, names, self._layout, self._where, record, self._bases.keys(), self._cipher)
        in_order = not staged and any(piece.read_queue is not None for array in names for piece in array.pieces)
        self._threads = 1 if in_order else threads.THREADS
        self._max_size = self._header.size + sum(self._layout.most_lengths)

    def _fill(self, batch: Batch, out: memoryview) -> int:
        """Put a batch's stored bytes in `out`, note them in the header, and return their length."""
        if self._cipher is None:
            return self._encode(batch, out)
        header, position = self._header, 0
        with buffers.scratch(batch.capacity) as plain:
            self._encode(batch, plain)
            for block in range(batch.first_block, batch.first_block + len(batch.blocks)):
                span = slice(position, position := position + header.lengths[block])
                header.tags[block] = self._cipher.encrypt(block, plain[span], out[span])
        header.spans[batch.number] = position, xxh3_128_digest(out[:position])
        return position

    def _encode(self, batch: Batch, out: memoryview) -> int:
        header, position = self._header, 0
        for block, (number, at, size) in enumerate(batch.blocks, batch.first_block):
            array = self._arrays[number]
            if (codec := self._layout.codecs.get(number)) is None:
                header.hashes[block] = copy_and_hash(array, at, out[position : position + size])
                position += size
                continue
            if isinstance(codec, Delta):
                encoded = self._bases[self._layout.name_of(number)].encode(codec, array, at, size, out[position:])
                size, header.unencoded_hashes[block], header.base_hashes[block] = encoded
            else:
                with array.read_temporary(at, size) as unencoded:
                    header.unencoded_hashes[block] = xxh3_128_digest(unencoded)
                    size = codec.encode(unencoded, out[position:])
            header.lengths[block], header.hashes[block] = size, xxh3_128_digest(out[position : position + size])
            position += size
        return position

    def _hash_in_place(self, batch: Batch, data: memoryview) -> None:
        position = batch.offset
        for block, (_, _, size) in enumerate(batch.blocks, batch.first_block):
            self._header.hashes[block] = xxh3_128_digest(data[position : (position := position + size)])

    def _write_image(self, writer: Writer, data: memoryview) -> None:
        """One thread hashes, which is quicker than a disk and leaves the other cores to training. The rest write."""

        def hash_all() -> None:
            for batch in self._layout.batches:
                threads.raise_if_cancelled()
                self._hash_in_place(batch, data)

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
                progress.advance(self._fill(batch, out))

        def write_encoded(batch: Batch) -> None:
            """Its offset is known only once every earlier batch has been encoded."""
            nonlocal end
            with buffers.scratch(batch.capacity) as buffer:
                with turns.of(batch.number) as wait_for_turn:
                    size = self._fill(batch, buffer)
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
                self._hash_in_place(batch, self._image)
            else:
                with buffers.scratch(batch.capacity) as buffer:
                    spool.keep(batch.number, buffer[: self._fill(batch, buffer)])
            progress.advance(0)

        def send(batch: Batch) -> None:
            with turns.of(batch.number) as wait_for_turn, buffers.scratch(batch.capacity) as buffer:
                if self._image is not None:
                    data = self._image[batch.offset : batch.offset + batch.size]
                else:
                    data = buffer[: spool.read(batch.number, buffer) or self._fill_again(batch, buffer)]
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

    def _fill_again(self, batch: Batch, out: memoryview) -> int:
        """A block that has changed is never sent, so no nonce is seen with two blocks."""
        in_header = self._header.hashes[batch.first_block : batch.first_block + len(batch.blocks)]
        size = self._fill(batch, out)
        for block, ((number, _, _), earlier) in enumerate(zip(batch.blocks, in_header, strict=True), batch.first_block):
            if self._header.hashes[block] != earlier:
                raise CheckpointError(
                    f"{self._where}: {printable(self._layout.name_of(number))} changed while it was being saved. "
                    "Keep other threads off the state during a save, or pass background=True."
                )
        return size
