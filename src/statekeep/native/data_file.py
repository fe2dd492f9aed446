"""Where the blocks of one statekeep file lie, and how each is checked, decrypted and decoded."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from statekeep.errors import CorruptCheckpointError, FormatError, damaged, parsing, printable
from statekeep.native import container, manifest
from statekeep.native.checksum import HEADER_CHECKSUM, MANIFEST_KEY
from statekeep.native.codecs import table as codecs
from statekeep.native.codecs.base import Codec
from statekeep.native.codecs.delta import Delta
from statekeep.native.encryption import TAG_SIZE, Cipher
from statekeep.native.hashing import nth_hash
from statekeep.runtime import buffers
from statekeep.storage.files import Reader


class StoredHeader:
    """What can be read of it without a key. `identity` is what a folder's manifest says that the file has."""

    def __init__(self, reader: Reader, identity: str | None) -> None:
        data = container.read_header(reader)
        self.identity, self.size, self._where = HEADER_CHECKSUM.check(data, reader.name), len(data), reader.name
        self.shown: manifest.EncryptedFile | None = None
        with parsing(reader.name):
            metadata, self._table = container.split(data)
            self._text = metadata[MANIFEST_KEY]
            if manifest.ENCRYPTED in manifest.features_of(self._text, reader.name):
                self.shown = msgspec.json.decode(self._text, type=manifest.EncryptedFile)
                self.identity = self.shown.encrypted.salt
                container.tensors(self._table, reader.size - self.size)
                if sum(self.shown.lengths) != reader.size - self.size:
                    raise ValueError("its spans do not add up")
            if identity not in (None, self.identity):
                raise ValueError("it is not the file that the manifest names")

    def opened(self, key: bytes | None) -> tuple[manifest.FileManifest, dict[str, msgspec.Raw], Cipher | None]:
        """The manifest, and the table of tensors."""
        if self.shown is None:
            return msgspec.json.decode(self._text, type=manifest.FileManifest), self._table, None
        cipher = Cipher.to_read(self.shown.encrypted, key, "file", self._where)
        metadata, table = container.split(bytearray(8) + cipher.decrypt_manifest(self.shown.encrypted))
        return manifest.decode(metadata[MANIFEST_KEY], manifest.FileManifest, self._where), table, cipher


def mismatch(where: str, name: str) -> CorruptCheckpointError:
    return damaged(where, f"{name} does not match its checksum")


class Encoding(NamedTuple):
    codec: Codec
    edges: list[int]
    """Where each stored block starts in the tensor, and where the last one ends."""
    hashes: bytes
    """Of its blocks once they are decoded."""
    base_hashes: bytes


class DataFile:
    """`identity` is its header's checksum, or its salt if it is encrypted."""

    def __init__(
        self, name: str, identity: str, contents: manifest.FileManifest, cipher: Cipher | None, verify: bool
    ) -> None:
        self.name, self.identity, self.cipher, self.verify = name, identity, cipher, verify
        self.block_size = contents.block_size
        self._hashes, self._tags = bytes.fromhex(contents.hashes), bytes.fromhex(contents.tags)
        self.tensors: dict[str, tuple[int, int, int]] = {}
        """Each tensor's offset in the file, its size once decoded, and the number of its first block."""
        self.encodings: dict[str, Encoding] = {}
        """For the tensors that went through a codec."""

    @classmethod
    def parse(
        cls, reader: Reader, verify: bool, key: bytes | None, identity: str | None = None
    ) -> "tuple[DataFile, manifest.FileManifest]":
        return cls.with_header(reader, StoredHeader(reader, identity), verify, key)

    @classmethod
    def with_header(
        cls, reader: Reader, header: StoredHeader, verify: bool, key: bytes | None
    ) -> "tuple[DataFile, manifest.FileManifest]":
        with parsing(reader.name):
            contents, table, cipher = header.opened(key)
            file, block = cls(reader.name, header.identity, contents, cipher, verify), 0
            for name, info in container.tensors(table, reader.size - header.size).items():
                start, end = info.data_offsets
                size = end - start
                if (record := contents.encodings.get(name)) is not None:
                    file.encodings[name], size = file._encoding(name, record, size), record.size
                file.tensors[name] = (header.size + start, size, block)
                block += -(-size // file.block_size)
            if len(file._hashes) != 16 * block or len(file._tags) != (TAG_SIZE * block if cipher else 0):
                raise ValueError("its hashes do not match its blocks in number")
        return file, contents

    def _encoding(self, name: str, record: manifest.EncodingRecord, stored_size: int) -> Encoding:
        if (codec := codecs.for_reading(record.codec, record.width)) is None:
            raise FormatError(
                f"{self.name}: {printable(name)} uses the codec {record.codec!r}, which is new to this "
                "statekeep. Upgrade it."
            )
        edges = [0, *itertools.accumulate(record.lengths)]
        if edges[-1] != stored_size or len(record.lengths) != -(-record.size // self.block_size):
            raise ValueError(f"the blocks of {name} do not add up")
        return Encoding(codec, edges, bytes.fromhex(record.unencoded_hashes), bytes.fromhex(record.base_hashes))

    def locate(self, name: str, size: int) -> tuple[int, int, int]:
        """The tensor's row in `tensors`. It is damage if the file lacks the tensor, or holds another size."""
        row = self.tensors.get(name)
        if row is None or row[1] != size:
            raise damaged(self.name, f"it does not hold the {size:,} bytes of {name}")
        return row

    def content_hashes(self, name: str) -> bytes:
        """The hashes of a tensor's blocks as they were in memory."""
        if name in self.encodings:
            return self.encodings[name].hashes
        _, size, first = self.tensors[name]
        return self._hashes[16 * first : 16 * (first + -(-size // self.block_size))]

    def stored_blocks(self, name: str) -> Iterator[tuple[int, int, int]]:
        """Each block of a tensor: its number in the file, its offset and its stored length."""
        start, size, first = self.tensors[name]
        edges = self.encodings[name].edges if name in self.encodings else [*range(0, size, self.block_size), size]
        for block, (low, high) in enumerate(itertools.pairwise(edges), first):
            yield block, start + low, high - low

    def stored_hash(self, block: int) -> bytes:
        return nth_hash(self._hashes, block)

    def check(self, name: str, block: int, digest: bytes) -> None:
        if digest != self.stored_hash(block):
            raise mismatch(self.name, name)

    def decrypt(self, name: str, block: int, stored: memoryview, out: memoryview) -> None:
        """This checks it, whatever `verify` says."""
        assert self.cipher is not None
        if not self.cipher.decrypt(block, stored, self._tags[TAG_SIZE * block : TAG_SIZE * (block + 1)], out):
            raise mismatch(self.name, name)

    def read_block(
        self, reader: Reader, name: str, number: int, out: memoryview, read_base: Callable[[int, memoryview], None]
    ) -> None:
        """Fill `out`, which is as long as the decoded block. `read_base` is given an offset in the base's array."""
        start, _, first = self.tensors[name]
        if (encoding := self.encodings.get(name)) is None:
            self._read_checked(reader, start + number * self.block_size, out, name, first + number)
            return
        low, high = encoding.edges[number : number + 2]
        is_delta = isinstance(encoding.codec, Delta)
        # A difference is held while the rest of its chain is read, so pooled buffers for them would pile up.
        size = high - low
        with contextlib.nullcontext(np.empty(size, np.uint8).data) if is_delta else buffers.scratch(size) as encoded:
            self._read_checked(reader, start + low, encoded, name, first + number)
            if is_delta and Delta.needs_base(encoded):
                read_base(number * self.block_size, out)
            with parsing(f"{self.name}: {printable(name)}"):
                if encoding.codec.decode(encoded, out) != len(out):
                    raise ValueError("a block decodes to less than its declared size")
        if is_delta and self.verify and xxh3_128_digest(out) != nth_hash(encoding.hashes, number):
            raise damaged(self.name, f"{name} does not match its checksum once it is applied to its base")

    def check_stored(self, reader: Reader, name: str) -> None:
        """Check a tensor without decoding it."""
        for block, offset, length in self.stored_blocks(name):
            with buffers.scratch(length) as stored:
                self._read_checked(reader, offset, stored, name, block)

    def _read_checked(self, reader: Reader, offset: int, out: memoryview, name: str, block: int) -> None:
        if self.cipher is not None:
            with reader.read_temporary(offset, len(out)) as stored:
                self.decrypt(name, block, stored, out)
        elif self.verify:
            hasher = xxh3_128()
            reader.read_and_observe(offset, out, hasher.update)
            self.check(name, block, hasher.digest())
        else:
            reader.read_into(offset, out)
