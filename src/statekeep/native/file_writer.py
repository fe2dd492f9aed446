"""Write one statekeep file: threads hash each block where nothing can change it any more, and send it on."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import cast

from xxhash import xxh3_128, xxh3_128_digest

from statekeep.errors import CheckpointError, printable
from statekeep.native import container, image, manifest
from statekeep.native.checksum import BLANK_CHECKSUM, CHECKSUM_KEY, HEADER_CHECKSUM, MANIFEST_KEY
from statekeep.native.destination import Destination
from statekeep.native.layout import Batch, Layout
from statekeep.native.spool import InPlaceSpool, Spool, spool_for
from statekeep.runtime import buffers, progress, threads
from statekeep.runtime.buffers import BLOCK, PAGE
from statekeep.runtime.copying import CHUNK
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, LivePiece, StagedPiece
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Place
from statekeep.storage.files import Writer

_SPAN = 16 * BLOCK
"""Of one write from the staging buffer. Each call takes the GIL from training once more."""


def write(snapshot: Snapshot, dest: Destination, *, atomic: bool = True, replaces: Place | None = None) -> str:
    """Write and commit the file, and return its header's checksum. The options are as for `Place.create`."""
    file = _FileWriter(snapshot, dest.compression, str(dest.place))
    in_any_order = dest.place.has_random_writes
    with dest.place.create(
        overwrite=dest.overwrite, read_only=dest.read_only, atomic=atomic, replaces=replaces
    ) as writer:
        if in_any_order:
            return file.write_header_last(writer)
        return file.write_front_to_back(writer, spools=dest.place.is_remote or dest.compression)


def _copy_and_hash(array: Array, offset: int, out: memoryview) -> bytes:
    """The copy is what is hashed, so the file is sound even if another thread changes the array meanwhile."""
    piece = array.pieces[0] if len(out) > CHUNK else None
    # For a staged piece, whole blocks take the GIL from training least often.
    if not isinstance(piece, LivePiece) or isinstance(piece, StagedPiece) or piece.device is not None:
        array.read_into(offset, out)
        return xxh3_128_digest(out)
    hasher = xxh3_128()
    for at in range(0, len(out), CHUNK):
        array.read_into(offset + at, out[at : at + CHUNK])
        hasher.update(out[at : at + CHUNK])
    return hasher.digest()


class _FileWriter:
    """Making one plans the file, and raises for whatever cannot be stored, before a byte is written."""

    def __init__(self, snapshot: Snapshot, compress: bool, where: str) -> None:
        names = trees.arrays(snapshot.tree)
        self._where, self._arrays = where, list(names)
        found = image.find(names)
        self._is_staged = found is not None
        """If so, the arrays are copies that were made for this file alone."""
        staged = None if compress else found
        self._layout = staged[0] if staged else Layout(names, compress=compress)
        self._image = staged[1] if staged else None
        self._manifest_fields, _ = manifest.describe(snapshot, names, self._layout.records(names, where))
        self._text_metadata = {
            key: text
            for key, text in snapshot.metadata.items()
            if type(text) is str and text.isprintable() and key != "format" and not key.startswith("statekeep.")
        }
        in_order = not staged and any(piece.read_queue is not None for array in names for piece in array.pieces)
        self._threads = 1 if in_order else threads.THREADS
        self._lengths = list(self._layout.most_lengths)
        self._hashes = [bytes(16)] * len(self._lengths)
        self._unencoded_hashes = list(self._hashes)
        # Each length starts at its maximum, so no number in the final header is longer than in this one.
        self._header_size = buffers.round_up(8 + len(self._header()) - self._layout.lead, PAGE) + self._layout.lead
        self._max_size = self._header_size + sum(self._lengths)

    def _header(self) -> bytes:
        layout, encodings, block = self._layout, {}, 0
        for number in layout.order if layout.codecs else ():
            blocks = slice(block, block := block + -(-layout.sizes[number] // BLOCK))
            if (codec := layout.codecs.get(number)) is not None:
                unencoded = b"".join(self._unencoded_hashes[blocks]).hex()
                encodings[layout.name_of(number)] = manifest.EncodingRecord(
                    codec.name, layout.sizes[number], codec.width, self._lengths[blocks], unencoded
                )
        hashes = b"".join(self._hashes).hex()
        contents = manifest.FileManifest(**self._manifest_fields, block_size=BLOCK, hashes=hashes, encodings=encodings)
        text = container.to_json(contents, self._where).decode()
        metadata = {CHECKSUM_KEY: BLANK_CHECKSUM, MANIFEST_KEY: text, "format": "pt", **self._text_metadata}
        return container.encode(metadata, layout.table(self._lengths, self._where), self._where)

    def _final_header(self) -> tuple[memoryview, str]:
        """The header and its checksum, once every block's hash and length are known."""
        header = container.framed(self._header(), self._header_size)
        return memoryview(header), HEADER_CHECKSUM.insert(header)

    def _fill(self, batch: Batch, out: memoryview) -> int:
        """Put a batch's stored bytes in `out`, note their hashes, and return their length."""
        position = 0
        for block, (number, at, size) in enumerate(batch.blocks, batch.first_block):
            array = self._arrays[number]
            if (codec := self._layout.codecs.get(number)) is None:
                self._hashes[block] = _copy_and_hash(array, at, out[position : position + size])
            else:
                with array.read_temporary(at, size) as unencoded:
                    self._unencoded_hashes[block] = xxh3_128_digest(unencoded)
                    size = self._lengths[block] = codec.encode(unencoded, out[position:])
                self._hashes[block] = xxh3_128_digest(out[position : position + size])
            position += size
        return position

    def _hash_in_place(self, batch: Batch, data: memoryview) -> None:
        position = batch.offset
        for block, (_, _, size) in enumerate(batch.blocks, batch.first_block):
            self._hashes[block] = xxh3_128_digest(data[position : (position := position + size)])

    def _write_image(self, writer: Writer, data: memoryview) -> None:
        """One thread hashes, which is quicker than a disk and leaves the other cores to training. The rest write."""

        def hash_all() -> None:
            for batch in self._layout.batches:
                threads.raise_if_cancelled()
                self._hash_in_place(batch, data)

        def write_span(low: int, high: int) -> None:
            writer.write_at(self._header_size + low, data[low:high])
            progress.advance(high - low)

        edges = [0, *range(_SPAN - self._layout.lead, len(data), _SPAN), len(data)]
        tasks: list[Callable[[], None]] = [hash_all, *(partial(write_span, *span) for span in pairwise(edges))]
        threads.for_each(tasks, lambda task: task(), self._threads if len(data) > BLOCK else 1)

    def write_header_last(self, writer: Writer) -> str:
        """For a place with random writes."""
        batches, turns, end = self._layout.batches, threads.Turns(), self._header_size
        writer.expect(self._max_size, exact=not self._layout.codecs)

        def write_unencoded(batch: Batch) -> None:
            with writer.range_at(self._header_size + batch.offset, batch.size) as out:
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
        header, checksum = self._final_header()
        writer.write_at(0, header)
        return checksum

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

        with spool_for(sum(self._lengths) if spools and not self._is_staged else 0) as temporary:
            spool: Spool = InPlaceSpool(self._staged_blocks) if self._is_staged else temporary
            threads.for_each(batches, make, self._threads)
            header, checksum = self._final_header()
            for at in range(0, len(header), BLOCK):
                writer.stream.write(header[at : at + BLOCK])
            threads.for_each(batches, send, self._threads if self._image is None else 1)
        return checksum

    def _staged_blocks(self, batch: int) -> list[memoryview]:
        blocks = ((self._arrays[number], at, size) for number, at, size in self._layout.batches[batch].blocks)
        return [cast("StagedPiece", array.pieces[0]).memory[at : at + size] for array, at, size in blocks]

    def _fill_again(self, batch: Batch, out: memoryview) -> int:
        in_header = self._hashes[batch.first_block : batch.first_block + len(batch.blocks)]
        size = self._fill(batch, out)
        for block, ((number, _, _), earlier) in enumerate(zip(batch.blocks, in_header, strict=True), batch.first_block):
            if self._hashes[block] != earlier:
                raise CheckpointError(
                    f"{self._where}: {printable(self._layout.name_of(number))} changed while it was being saved. "
                    "Keep other threads off the state during a save, or pass background=True."
                )
        return size
