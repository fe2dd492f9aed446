"""MindSpore's AES-GCM and AES-CBC framing, as a file of plain bytes."""

import bisect
import functools
import struct
import threading
from typing import Any, NamedTuple

from statekeep.errors import FormatError, damaged, require
from statekeep.runtime import copying
from statekeep.storage.files import Reader

MODES = {b"\xd8\x5e\x3a\x7f": "AES-GCM", b"\xd9\x5e\x3a\x7f": "AES-CBC", b"\xda\x5e\x3a\x7f": "SM4-CBC"}

_FRAME = struct.Struct("<II16sI")


class _Block(NamedTuple):
    tag: bytes
    iv: bytes
    offset: int
    size: int


def wrong_key(where: str) -> FormatError:
    return FormatError(f"{where} does not decrypt: the decryption key is wrong, or the file's start is damaged.")


class Decrypted(Reader):
    def __init__(self, reader: Reader, key: bytes | None) -> None:
        self._reader, self.name = reader, reader.name
        magic = bytes(reader.read(0, 4))
        mode = MODES[magic]
        if mode == "SM4-CBC":
            raise FormatError(f"{self.name} is encrypted with SM4-CBC, which statekeep does not read.")
        if key is None:
            raise FormatError(f"{self.name} is encrypted with {mode}. Pass its key as decryption_key.")
        if len(key) not in (16, 24, 32):
            raise FormatError(f"{self.name}: the decryption key has {len(key)} bytes, and must have 16, 24 or 32.")
        purpose = f"{self.name} is encrypted, and reading it"
        self._ciphers: Any = require("cryptography.hazmat.primitives.ciphers", extra="encryption", purpose=purpose)
        self._key = key
        self.authenticated = mode == "AES-GCM"
        self._blocks: list[_Block] = []
        self._edges = [0]
        offset, tag_size = 0, 16 * self.authenticated
        # With crc_check, MindSpore appends a trailer in the clear whose CRC is 0.
        while offset < reader.size and not (reader.size - offset == 17 and reader.read(offset, 7) == b"crc_num"):
            header = bytes(reader.read(offset, 4 + tag_size + _FRAME.size))
            total, _, iv, size = _FRAME.unpack(header[4 + tag_size :])
            if header[:4] != magic or total != size + 24 or (not tag_size and (size % 16 or not size)):
                raise ValueError(f"byte {offset:,} does not start an encrypted block")
            block = _Block(header[4 : 4 + tag_size], iv, offset + len(header), size)
            reader.check_range(block.offset, size)
            self._blocks.append(block)
            self._edges.append(self._edges[-1] + size - (0 if tag_size else self._padding(block)))
            offset = block.offset + size
        self.size = self._edges[-1]
        self._lock = threading.Lock()
        self._plain = functools.lru_cache(maxsize=2)(self._decrypt)

    def _failure(self, block: _Block) -> Exception:
        if block is self._blocks[0]:
            return wrong_key(self.name)
        return damaged(self.name, f"the encrypted block at byte {block.offset:,} does not decrypt")

    def _decryptor(self, mode: Any) -> Any:
        return self._ciphers.Cipher(self._ciphers.algorithms.AES(self._key), mode).decryptor()

    def _padding(self, block: _Block) -> int:
        count = min(block.size, 32)
        tail = block.iv + self._reader.read(block.offset + block.size - count, count)
        last = self._decryptor(self._ciphers.modes.CBC(tail[-32:-16])).update(tail[-16:])
        if not 1 <= last[-1] <= 16 or not last.endswith(last[-1:] * last[-1]):
            raise self._failure(block)
        return int(last[-1])

    def _decrypt(self, number: int) -> memoryview:
        from cryptography.exceptions import InvalidTag

        block, modes = self._blocks[number], self._ciphers.modes
        # GCM's nonce is only the first 12 of the 16 bytes.
        decryptor = self._decryptor(modes.GCM(block.iv[:12], block.tag) if block.tag else modes.CBC(block.iv))
        plain = decryptor.update(self._reader.read(block.offset, block.size))
        try:
            decryptor.finalize()
        except InvalidTag:
            raise self._failure(block) from None
        return memoryview(plain)[: self._edges[number + 1] - self._edges[number]]

    def _read_into(self, offset: int, out: memoryview) -> int:
        number = bisect.bisect_right(self._edges, offset) - 1
        with self._lock:
            data = self._plain(number)[offset - self._edges[number] :][: len(out)]
        copying.copy(out[: len(data)], data)
        return len(data)
