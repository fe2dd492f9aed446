"""Make the stored bytes of a file's blocks: copy and hash, then the codec, then the cipher."""

from collections.abc import Mapping

from xxhash import xxh3_128_digest

from statekeep.errors import CheckpointError, printable
from statekeep.native.codecs.delta import Delta
from statekeep.native.destination import Destination
from statekeep.native.encryption import Cipher
from statekeep.native.hashing import copy_and_hash
from statekeep.native.header import Header
from statekeep.native.layout import Batch, Layout
from statekeep.runtime import buffers
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.tree import Snapshot


def compresses(dest: Destination) -> bool:
    return dest.compression or bool(dest.base and dest.base.record)


class Encoder:
    """For one file. Threads may encode different batches at once.

    `boxes` is given for a file of a folder checkpoint, and `layout` if the arrays have been laid out already.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        names: dict[Array, str],
        dest: Destination,
        boxes: Mapping[str, Box] | None,
        layout: Layout | None,
    ) -> None:
        self._where, self._arrays = str(dest.place), list(names)
        base = dest.base if dest.base and dest.base.record else None
        in_base = ((name, base.array(name, array, (boxes or {}).get(name))) for array, name in names.items() if base)
        self._bases = {name: array for name, array in in_base if array is not None}
        self._cipher = Cipher(dest.key, "file") if dest.key is not None else None
        self.layout = layout or Layout(names, compress=compresses(dest), patched=self._bases)
        record = base.record if base and boxes is None else None
        self.header = Header(snapshot, names, self.layout, self._where, record, self._bases.keys(), self._cipher)

    def fill(self, batch: Batch, out: memoryview) -> int:
        """Put a batch's stored bytes in `out`, note them in the header, and return their length."""
        if self._cipher is None:
            return self._encode(batch, out)
        header, position = self.header, 0
        with buffers.scratch(batch.capacity) as plain:
            self._encode(batch, plain)
            for block in range(batch.first_block, batch.first_block + len(batch.blocks)):
                span = slice(position, position := position + header.lengths[block])
                header.tags[block] = self._cipher.encrypt(block, plain[span], out[span])
        header.spans[batch.number] = position, xxh3_128_digest(out[:position])
        return position

    def _encode(self, batch: Batch, out: memoryview) -> int:
        header, position = self.header, 0
        for block, (number, at, size) in enumerate(batch.blocks, batch.first_block):
            array = self._arrays[number]
            if (codec := self.layout.codecs.get(number)) is None:
                header.hashes[block] = copy_and_hash(array, at, out[position : position + size])
                position += size
                continue
            if isinstance(codec, Delta):
                encoded = self._bases[self.layout.name_of(number)].encode(codec, array, at, size, out[position:])
                size, header.unencoded_hashes[block], header.base_hashes[block] = encoded
            else:
                with array.read_temporary(at, size) as unencoded:
                    header.unencoded_hashes[block] = xxh3_128_digest(unencoded)
                    size = codec.encode(unencoded, out[position:])
            header.lengths[block], header.hashes[block] = size, xxh3_128_digest(out[position : position + size])
            position += size
        return position

    def hash_in_place(self, batch: Batch, data: memoryview) -> None:
        position = batch.offset
        for block, (_, _, size) in enumerate(batch.blocks, batch.first_block):
            self.header.hashes[block] = xxh3_128_digest(data[position : (position := position + size)])

    def fill_again(self, batch: Batch, out: memoryview) -> int:
        """A block that has changed is never sent, so no nonce is seen with two blocks."""
        in_header = self.header.hashes[batch.first_block : batch.first_block + len(batch.blocks)]
        size = self.fill(batch, out)
        for block, ((number, _, _), earlier) in enumerate(zip(batch.blocks, in_header, strict=True), batch.first_block):
            if self.header.hashes[block] != earlier:
                raise CheckpointError(
                    f"{self._where}: {printable(self.layout.name_of(number))} changed while it was being saved. "
                    "Keep other threads off the state during a save, or pass background=True."
                )
        return size
