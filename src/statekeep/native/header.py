"""The header of a file that is being written. Its size is fixed first, and its blocks are noted as they are made."""

from collections.abc import Collection

from statekeep.native import container, manifest
from statekeep.native.checksum import BLANK_CHECKSUM, CHECKSUM_KEY, HEADER_CHECKSUM, MANIFEST_KEY
from statekeep.native.encryption import TAG_SIZE, Cipher
from statekeep.native.layout import Layout
from statekeep.native.manifest import BaseRecord, EncodingRecord, EncryptedFile, FileManifest
from statekeep.runtime import buffers
from statekeep.runtime.buffers import BLOCK, PAGE
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Snapshot


class Header:
    """Making one raises for whatever cannot be stored. `patched` has the names of the arrays that are differences."""

    def __init__(
        self,
        snapshot: Snapshot,
        names: dict[Array, str],
        layout: Layout,
        where: str,
        base: BaseRecord | None,
        patched: Collection[str],
        cipher: Cipher | None,
    ) -> None:
        self._layout, self._where, self._patched, self._cipher = layout, where, patched, cipher
        self._fields, _ = manifest.describe(snapshot, names, layout.records(names, where))
        features = [manifest.PATCH] * bool(base or patched) + [manifest.ENCRYPTED] * bool(cipher)
        self._fields |= {**manifest.version_for(features), "base": base}
        self._text_metadata = {
            key: text
            for key, text in snapshot.metadata.items()
            if type(text) is str and text.isprintable() and key != "format" and not key.startswith("statekeep.")
        }
        # Each length starts at its maximum, so no number in the final header is longer than in the first.
        self.lengths = list(layout.most_lengths)
        self.hashes = [bytes(16)] * len(self.lengths)
        self.unencoded_hashes, self.base_hashes = list(self.hashes), list(self.hashes)
        self.tags = [bytes(TAG_SIZE)] * len(self.lengths) if cipher else []
        self.spans = [(batch.capacity, bytes(16)) for batch in layout.batches]
        """If it is encrypted: each batch's length and hash, as it is stored."""
        self.size = buffers.round_up(8 + len(self._encode(is_final=False)) - layout.lead, PAGE) + layout.lead

    def finish(self) -> tuple[memoryview, str]:
        """Call this once, when every block has been noted. Also returns the file's identity."""
        data = container.framed(self._encode(is_final=True), self.size)
        checksum = HEADER_CHECKSUM.insert(data)
        return memoryview(data), self._cipher.salt.hex() if self._cipher else checksum

    def _encode(self, *, is_final: bool) -> bytes:
        hashes, tags = b"".join(self.hashes).hex(), b"".join(self.tags).hex()
        contents = FileManifest(**self._fields, block_size=BLOCK, hashes=hashes, encodings=self._encodings(), tags=tags)
        plain = self._with_table(contents, self._layout.table(self.lengths, self._where), self._text_metadata)
        if self._cipher is None:
            return plain
        encrypted = (self._cipher.encrypt_manifest if is_final else self._cipher.placeholder)(plain, len(self.lengths))
        lengths, hashes = [length for length, _ in self.spans], b"".join(digest for _, digest in self.spans).hex()
        shown = EncryptedFile(manifest.WITH_FEATURES, [manifest.ENCRYPTED], encrypted, lengths, hashes)
        table = {"encrypted": container.TensorInfo("U8", (sum(lengths),), (0, sum(lengths)))}
        return self._with_table(shown, container.encode_table(table, self._where), {})

    def _with_table(self, contents: object, table: bytes, more: dict[str, str]) -> bytes:
        text = container.to_json(contents, self._where).decode()
        metadata = {CHECKSUM_KEY: BLANK_CHECKSUM, MANIFEST_KEY: text, "format": "pt", **more}
        return container.encode(metadata, table, self._where)

    def _encodings(self) -> dict[str, EncodingRecord]:
        layout, encodings, block = self._layout, {}, 0
        for number in layout.order if layout.codecs else ():
            blocks = slice(block, block := block + -(-layout.sizes[number] // BLOCK))
            if (codec := layout.codecs.get(number)) is not None:
                name, plain = layout.name_of(number), b"".join(self.unencoded_hashes[blocks]).hex()
                base = b"".join(self.base_hashes[blocks]).hex() if name in self._patched else ""
                size, lengths = layout.sizes[number], self.lengths[blocks]
                encodings[name] = EncodingRecord(codec.name, size, codec.width, lengths, plain, base)
        return encodings
