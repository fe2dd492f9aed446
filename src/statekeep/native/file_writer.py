"""Write one statekeep file: threads copy each block, hash it while it is in cache, and send it on."""

from xxhash import xxh3_128, xxh3_128_digest

from statekeep.errors import CheckpointError, printable
from statekeep.native import container, manifest
from statekeep.native.checksum import BLANK_CHECKSUM, CHECKSUM_KEY, HEADER_CHECKSUM, MANIFEST_KEY
from statekeep.native.codecs import table as codecs
from statekeep.native.destination import Destination
from statekeep.runtime import buffers, copying, progress, threads
from statekeep.runtime.buffers import BLOCK, PAGE
from statekeep.runtime.copying import CHUNK
from statekeep.snapshot.arrays import Array, LivePiece, StagedPiece
from statekeep.snapshot.tree import Snapshot
from statekeep.storage.base import Place
from statekeep.storage.files import Writer


def write(snapshot: Snapshot, dest: Destination, *, atomic: bool = True, replaces: Place | None = None) -> str:
    """Write and commit the file, and return its header's checksum. The options are as for `Place.create`."""
    file = _FileWriter(snapshot, dest.compression, str(dest.place))
    in_any_order = dest.place.has_random_writes
    with dest.place.create(
        overwrite=dest.overwrite, read_only=dest.read_only, atomic=atomic, replaces=replaces
    ) as writer:
        return file.write_header_last(writer) if in_any_order else file.write_front_to_back(writer)


def _copy_and_hash(array: Array, offset: int, out: memoryview) -> bytes:
    """The copy is what is hashed, so the file is sound even if another thread changes the array meanwhile."""
    piece = array.pieces[0] if len(out) > CHUNK else None
    if isinstance(piece, StagedPiece):  # Nothing changes it, and whole blocks take the GIL from training least often.
        digest = xxh3_128_digest(piece.memory[offset : offset + len(out)])
        piece.read_into(offset, out)
        return digest
    if not isinstance(piece, LivePiece):
        array.read_into(offset, out)
        return xxh3_128_digest(out)
    hasher = xxh3_128()
    for at in range(0, len(out), CHUNK):
        array.read_into(offset + at, out[at : at + CHUNK])
        hasher.update(out[at : at + CHUNK])
    return hasher.digest()


class _Batch:
    """Neighbouring blocks that one thread handles in one buffer: one full block, or many small arrays."""

    __slots__ = ("blocks", "capacity", "first_block", "number", "offset", "size")

    def __init__(self, number: int, first_block: int, offset: int) -> None:
        self.number, self.first_block = number, first_block
        self.offset = offset
        """Where it starts after the header, if no array has a codec."""
        self.size = 0
        self.capacity = 0
        """The most that it can take once encoded."""
        self.blocks: list[tuple[Array, int, int]] = []
        """Each block's array, its offset there, and its size."""


class _FileWriter:
    """Making one plans the file, and raises for whatever cannot be stored, before a byte is written."""

    def __init__(self, snapshot: Snapshot, compress: bool, where: str) -> None:
        self._where = where
        self._manifest_fields, self._names = manifest.describe(snapshot)
        self._text_metadata = {
            key: text
            for key, text in snapshot.metadata.items()
            if type(text) is str and text.isprintable() and key != "format" and not key.startswith("statekeep.")
        }
        self._codecs = {
            array: codec for array in self._names if (codec := codecs.for_writing(array, compress=compress))
        }
        self._order = sorted(self._names, key=container.packing_order)
        if self._codecs:  # Encoded arrays have any length, so they go last, where they misalign no other.
            self._order.sort(key=self._codecs.__contains__)
        in_order = any(piece.read_queue is not None for array in self._order for piece in array.pieces)
        self._threads = 1 if in_order else threads.THREADS

        self._batches, self._lengths = self._cut_into_batches()
        self._hashes = [bytes(16)] * len(self._lengths)
        self._unencoded_hashes = list(self._hashes)
        self._table = self._tensor_table()
        # Each length starts at its maximum, so no number in the final header is longer than in this one.
        self._header_size = -(-(8 + len(self._header())) // PAGE) * PAGE
        self._max_size = self._header_size + sum(self._lengths)

    def _cut_into_batches(self) -> tuple[list[_Batch], list[int]]:
        """The batches, and the most bytes that each block can take in the file."""
        batches: list[_Batch] = []
        lengths: list[int] = []
        batch = None
        for array in self._order:
            codec = self._codecs.get(array)
            for at in range(0, array.nbytes, BLOCK):
                size = min(BLOCK, array.nbytes - at)
                if batch is None or batch.size + size > BLOCK:
                    batch = _Batch(len(batches), len(lengths), batch.offset + batch.size if batch else 0)
                    batches.append(batch)
                lengths.append(codec.max_encoded_size(size) if codec else size)
                batch.blocks.append((array, at, size))
                batch.size += size
                batch.capacity += lengths[-1]
        return batches, lengths

    def _tensor_table(self) -> dict[str, container.TensorInfo]:
        table = {}
        block = position = 0
        for array in self._order:
            size, count = array.nbytes, -(-array.nbytes // BLOCK)
            code, shape = container.code_of(array.dtype), array.shape
            if array in self._codecs:
                code, size = None, sum(self._lengths[block : block + count])
            table[self._names[array]] = container.TensorInfo(
                code or "U8", shape if code else (size,), (position, position + size)
            )
            block, position = block + count, position + size
        return table

    def _header(self) -> bytes:
        encodings, block = {}, 0
        for array in self._order if self._codecs else ():
            blocks = slice(block, block := block + -(-array.nbytes // BLOCK))
            if (codec := self._codecs.get(array)) is not None:
                unencoded = b"".join(self._unencoded_hashes[blocks]).hex()
                encodings[self._names[array]] = manifest.EncodingRecord(
                    codec.name, array.nbytes, codec.width, self._lengths[blocks], unencoded
                )
        hashes = b"".join(self._hashes).hex()
        contents = manifest.FileManifest(**self._manifest_fields, block_size=BLOCK, hashes=hashes, encodings=encodings)
        text = container.to_json(contents, self._where).decode()
        metadata = {CHECKSUM_KEY: BLANK_CHECKSUM, MANIFEST_KEY: text, "format": "pt", **self._text_metadata}
        return container.encode(metadata, self._table, self._where)

    def _final_header(self) -> tuple[memoryview, str]:
        """The header and its checksum, once every block's hash and length are known."""
        if self._codecs:
            self._table = self._tensor_table()
        header = container.framed(self._header(), self._header_size)
        return memoryview(header), HEADER_CHECKSUM.insert(header)

    def _fill(self, batch: _Batch, out: memoryview) -> int:
        """Put a batch's stored bytes in `out`, note their hashes, and return their length."""
        position = 0
        for number, (array, at, size) in enumerate(batch.blocks, batch.first_block):
            if (codec := self._codecs.get(array)) is None:
                self._hashes[number] = _copy_and_hash(array, at, out[position : position + size])
            else:
                with buffers.scratch(size) as block:
                    self._unencoded_hashes[number] = _copy_and_hash(array, at, block)
                    size = self._lengths[number] = codec.encode(block, out[position:])
                self._hashes[number] = xxh3_128_digest(out[position : position + size])
            position += size
        progress.advance(batch.size)
        return position

    def write_header_last(self, writer: Writer) -> str:
        """One pass over the arrays, for a place with random writes."""
        writer.expect(self._max_size, exact=not self._codecs)
        turns = threads.Turns()
        end = self._header_size

        def write_unencoded(batch: _Batch) -> None:
            with writer.range_at(self._header_size + batch.offset, batch.size) as out:
                self._fill(batch, out)

        def write_encoded(batch: _Batch) -> None:
            """Its offset is known only once every earlier batch has been encoded."""
            nonlocal end
            with buffers.scratch(batch.capacity) as buffer:
                with turns.of(batch.number) as wait_for_turn:
                    size = self._fill(batch, buffer)
                    wait_for_turn()
                    offset, end = end, end + size
                with writer.range_at(offset, size) as out:
                    copying.copy(out, buffer[:size])

        threads.for_each(self._batches, write_encoded if self._codecs else write_unencoded, self._threads)
        header, checksum = self._final_header()
        for at in range(0, len(header), BLOCK):
            with writer.range_at(at, min(BLOCK, len(header) - at)) as out:
                out[:] = header[at : at + BLOCK]
        return checksum

    def write_front_to_back(self, writer: Writer) -> str:
        """Two passes: the header comes first and holds the hashes, so the first pass only computes those."""
        writer.expect(self._max_size, exact=not self._codecs)
        turns = threads.Turns()

        def hash_batch(batch: _Batch) -> None:
            with buffers.scratch(batch.capacity) as buffer:
                self._fill(batch, buffer)

        def write_batch(batch: _Batch) -> None:
            with turns.of(batch.number) as wait_for_turn, buffers.scratch(batch.capacity) as buffer:
                size = self._fill(batch, buffer)
                for number, (array, _, _) in enumerate(batch.blocks, batch.first_block):
                    if self._hashes[number] != hashes_in_header[number]:
                        raise CheckpointError(
                            f"{self._where}: {printable(self._names[array])} changed while it was being saved. "
                            "Keep other threads off the state during a save, or pass background=True."
                        )
                wait_for_turn()
                writer.stream.write(buffer[:size])

        with progress.watching(lambda _: None):
            threads.for_each(self._batches, hash_batch, self._threads)
        hashes_in_header = list(self._hashes)
        header, checksum = self._final_header()
        for at in range(0, len(header), BLOCK):
            writer.stream.write(header[at : at + BLOCK])
        threads.for_each(self._batches, write_batch, self._threads)
        return checksum
