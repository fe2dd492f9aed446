"""The checksum that covers a header or a manifest. It lies at a fixed offset in every version."""

from typing import NamedTuple

import xxhash

from statekeep.formats.base import damaged

CHECKSUM_KEY = "statekeep.checksum"
MANIFEST_KEY = "statekeep.manifest"
BLANK = "0" * 32

_SECOND_MARK = f'","{MANIFEST_KEY}":'.encode()


class Seal(NamedTuple):
    start: int
    first_mark: bytes

    @property
    def _digits(self) -> slice:
        offset = self.start + len(self.first_mark)
        return slice(offset, offset + len(BLANK))

    def marks(self, head: bytes) -> bool:
        """Whether these first bytes are ours. Either mark suffices, so one flipped bit cannot hide both."""
        first = head.startswith(self.first_mark, self.start)
        return first or head.startswith(_SECOND_MARK, self._digits.stop)

    def apply(self, data: bytearray) -> str:
        data[self._digits] = BLANK.encode()
        checksum = xxhash.xxh3_128_hexdigest(data)
        data[self._digits] = checksum.encode()
        return checksum

    def check(self, data: bytearray, where: str) -> str:
        stored = bytes(data[self._digits])
        if len(stored) != len(BLANK) or self.apply(data).encode() != stored:
            raise damaged(where, "its header does not match its checksum")
        return stored.decode()


FILE = Seal(8, f'{{"__metadata__":{{"{CHECKSUM_KEY}":"'.encode())
FOLDER = Seal(0, f'{{"{CHECKSUM_KEY}":"'.encode())
