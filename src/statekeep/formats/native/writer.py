"""Write one statekeep file: threads copy each block, hash it while it is in cache, and send it on."""

from xxhash import xxh3_128, xxh3_128_digest

from statekeep.errors import CheckpointError, printable
from statekeep.formats.base import Destination
from statekeep.formats.native import manifest, planes, seal
from statekeep.formats.safetensors import layout
from statekeep.state import memory, workers
from statekeep.state.arrays import Array, LivePiece, StagedPiece
from statekeep.state.memory import BLOCK, HOT, PAGE
from statekeep.state.tree import Snapshot
from statekeep.storage import Writer
from statekeep.storage.base import RandomWriter

_PACK_FROM = 1024


def write(snapshot: Snapshot, dest: Destination) -> None:
    file = FileImage(snapshot, dest.compression, str(dest.place))
    with dest.create() as writer:
        file.write(writer)


def _copy_and_hash(array: Array, offset: int, out: memoryview) -> bytes:
    """The copy is what is hashed, so the file is sound even if another thread changes the array meanwhile."""
    piece = array.pieces[0] if len(out) > HOT else None
    if isinstance(piece, StagedPiece):  # Nothing changes it, and whole blocks take the GIL from training least often.
        digest = xxh3_128_digest(piece.memory[offset : offset + len(out)])
        piece.read_into(offset, out)
        return digest
    if not isinstance(piece, LivePiece):
        array.read_into(offset, out)
        return xxh3_128_digest(out)
    hasher = xxh3_128()
    for at in range(0, len(out), HOT):
        array.read_into(offset + at, out[at : at + HOT])
        hasher.update(out[at : at + HOT])
    return hasher.digest()


class _Span:
    """Neighbouring blocks that one thread handles in one buffer."""

    __slots__ = ("blocks", "first", "number", "offset", "size")

    def __init__(self, number: int, first: int, offset: int) -> None:
        self.number, self.first, self.offset = number, first, offset
        self.size = 0
        self.blocks: list[tuple[Array, int, int]] = []


class FileImage:
    """The plan of a file. Making it raises for whatever cannot be stored, before a byte is written."""

    def __init__(self, snapshot: Snapshot, compress: bool, where: str) -> None:
        self._where = where
        self._contents, self._names = manifest.describe(snapshot)
        self._shown = {
            key: text
            for key, text in snapshot.metadata.items()
            if type(text) is str and text.isprintable() and key != "format" and not key.startswith("statekeep.")
        }
        self._packed = {array for array in self._names if compress and array.nbytes >= _PACK_FROM}
        self._order = sorted(self._names, key=layout.packing_order)
        if self._packed:
            self._order.sort(key=self._packed.__contains__)
        in_order = any(piece.lane is not None for array in self._order for piece in array.pieces)
        self._threads = 1 if in_order else workers.THREADS
        self._spans: list[_Span] = []
        self._lengths: list[int] = []
        self._plan()
        self._size = sum(self._lengths)
        self._hashes = [bytes(16)] * len(self._lengths)
        self._plain = list(self._hashes)
        self._entries = self._table()
        # No block grows, so no number in the final header is longer than in this one.
        self._header_size = -(-(8 + len(self._header())) // PAGE) * PAGE

    def _plan(self) -> None:
        span = None
        for array in self._order:
            for at in range(0, array.nbytes, BLOCK):
                size = min(BLOCK, array.nbytes - at)
                if span is None or span.size + size > BLOCK:
                    span = _Span(len(self._spans), len(self._lengths), span.offset + span.size if span else 0)
                    self._spans.append(span)
                span.blocks.append((array, at, size))
                span.size += size
                self._lengths.append(size)

    def _table(self) -> dict[str, layout.Entry]:
        entries = {}
        block = position = 0
        for array in self._order:
            size, count = array.nbytes, -(-array.nbytes // BLOCK)
            code, shape = layout.code_of(array.dtype), array.shape
            if array in self._packed:
                code, size = None, sum(self._lengths[block : block + count])
            entries[self._names[array]] = layout.Entry(
                code or "U8", shape if code else (size,), (position, position + size)
            )
            block, position = block + count, position + size
        return entries

    def _header(self) -> bytes:
        packed, block = {}, 0
        for array in self._order if self._packed else ():
            blocks = slice(block, block := block + -(-array.nbytes // BLOCK))
            if array in self._packed:
                width, plain = planes.width_for(array.dtype), b"".join(self._plain[blocks]).hex()
                packed[self._names[array]] = manifest.Packed(
                    planes.NAME, array.nbytes, width, self._lengths[blocks], plain
                )
        hashes = b"".join(self._hashes).hex()
        contents = manifest.FileManifest(**self._contents, block_size=BLOCK, hashes=hashes, packed=packed)
        text = layout.to_json(contents, self._where).decode()
        metadata = {seal.CHECKSUM_KEY: seal.BLANK, seal.MANIFEST_KEY: text, "format": "pt", **self._shown}
        return layout.encode(metadata, self._entries, self._where)

    def write(self, writer: Writer) -> str:
        """Returns the header's checksum."""
        writer.expect(self._header_size + self._size, exact=not self._packed)
        if isinstance(writer, RandomWriter):
            self._write_anywhere(writer)
            header, checksum = self._sealed_header()
            for at in range(0, len(header), BLOCK):
                with writer.span(at, min(BLOCK, len(header) - at)) as out:
                    out[:] = header[at : at + BLOCK]
        else:
            with workers.watching(lambda _: None):
                workers.for_each(self._spans, self._measure, self._threads)
            header, checksum = self._sealed_header()
            for at in range(0, len(header), BLOCK):
                writer.stream.write(header[at : at + BLOCK])
            self._write_in_order(writer)
        return checksum

    def _sealed_header(self) -> tuple[memoryview, str]:
        if self._packed:
            self._entries = self._table()
        header = layout.framed(self._header(), self._header_size)
        return memoryview(header), seal.FILE.apply(header)

    def _fill(self, span: _Span, out: memoryview) -> int:
        """Put a span's stored bytes in `out`, note their hashes, and return their length."""
        position = 0
        for number, (array, at, size) in enumerate(span.blocks, span.first):
            block = out[position : position + size]
            digest = _copy_and_hash(array, at, block)
            if array in self._packed:
                self._plain[number] = digest
                size = self._lengths[number] = planes.encode(block, planes.width_for(array.dtype))
                digest = xxh3_128_digest(block[:size])
            self._hashes[number] = digest
            position += size
        workers.advance(span.size)
        return position

    def _measure(self, span: _Span) -> None:
        with memory.scratch(span.size) as buffer:
            self._fill(span, buffer)

    def _write_anywhere(self, writer: RandomWriter) -> None:
        turns = workers.Turns()
        end = self._header_size

        def write_raw(span: _Span) -> None:
            with writer.span(self._header_size + span.offset, span.size) as out:
                self._fill(span, out)

        def write_packed(span: _Span) -> None:
            nonlocal end
            with memory.scratch(span.size) as buffer:
                with turns.of(span.number) as wait:
                    size = self._fill(span, buffer)
                    wait()
                    offset, end = end, end + size
                with writer.span(offset, size) as out:
                    memory.copy(out, buffer[:size])

        workers.for_each(self._spans, write_packed if self._packed else write_raw, self._threads)

    def _write_in_order(self, writer: Writer) -> None:
        turns = workers.Turns()
        promised = list(self._hashes)

        def write_span(span: _Span) -> None:
            with turns.of(span.number) as wait, memory.scratch(span.size) as buffer:
                size = self._fill(span, buffer)
                for number, (array, _, _) in enumerate(span.blocks, span.first):
                    if self._hashes[number] != promised[number]:
                        raise CheckpointError(
                            f"{self._where}: {printable(self._names[array])} changed while it was being saved. "
                            "Keep other threads off the state during a save, or pass background=True."
                        )
                wait()
                writer.stream.write(buffer[:size])

        workers.for_each(self._spans, write_span, self._threads)
