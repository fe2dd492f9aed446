"""The checksum that covers a header or a manifest. It lies at a fixed offset in every version."""

from typing import NamedTuple

import xxhash

from statekeep.errors import damaged

CHECKSUM_KEY = "statekeep.checksum"
MANIFEST_KEY = "statekeep.manifest"
BLANK_CHECKSUM = "0" * 32

_SUFFIX = f'","{MANIFEST_KEY}":'.encode()


class EmbeddedChecksum(NamedTuple):
    """A checksum that lies inside the bytes that it covers, between two fixed strings."""

    start: int
    prefix: bytes

    @property
    def _digits(self) -> slice:
        offset = self.start + len(self.prefix)
        return slice(offset, offset + len(BLANK_CHECKSUM))

    def is_in(self, head: bytes) -> bool:
        """Whether these first bytes are ours. Either string suffices, so that one flipped bit cannot hide that."""
        first = head.startswith(self.prefix, self.start)
        return first or head.startswith(_SUFFIX, self._digits.stop)

    def insert(self, data: bytearray) -> str:
        """Compute the checksum, write it into `data`, and return it."""
        data[self._digits] = BLANK_CHECKSUM.encode()
        checksum = xxhash.xxh3_128_hexdigest(data)
        data[self._digits] = checksum.encode()
        return checksum

    def check(self, data: bytearray, where: str) -> str:
        stored = bytes(data[self._digits])
        if len(stored) != len(BLANK_CHECKSUM) or self.insert(data).encode() != stored:
            raise damaged(where, "its header does not match its checksum")
        return stored.decode()


HEADER_CHECKSUM = EmbeddedChecksum(8, f'{{"__metadata__":{{"{CHECKSUM_KEY}":"'.encode())
MANIFEST_CHECKSUM = EmbeddedChecksum(0, f'{{"{CHECKSUM_KEY}":"'.encode())
