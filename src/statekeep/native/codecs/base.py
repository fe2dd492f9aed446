"""What the native reader and writer ask of a codec."""

import abc


class Codec(abc.ABC):
    """Turns one block into another, and back. Any thread may call it.

    Both directions read one buffer and write another, and a block may grow as well as shrink. So one codec's output
    can be the next one's input, and a chain of codecs is itself a codec.
    """

    name: str
    """What the manifest calls it."""

    def __init__(self, width: int) -> None:
        self.width = width
        """The size in bytes of the numbers in a block. The manifest records it."""

    @abc.abstractmethod
    def max_encoded_size(self, size: int) -> int:
        """The most bytes that `encode` can make of a block of this size."""

    @abc.abstractmethod
    def encode(self, block: memoryview, out: memoryview) -> int:
        """Write the encoded block at the start of `out`, and return its length."""

    @abc.abstractmethod
    def decode(self, encoded: memoryview, out: memoryview) -> int:
        """Write the block at the start of `out`, and return its length. ValueError if it is broken or does not fit."""
