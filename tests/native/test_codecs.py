import io

import numpy as np
import pytest

import statekeep as sk
from statekeep.native.codecs import planes, shuffle, table
from statekeep.native.codecs.base import Codec
from statekeep.native.codecs.planes import Planes
from statekeep.runtime.buffers import BLOCK
from support import assert_same, module


class Padded(Codec):
    """Makes every block longer, as a cipher's tag does."""

    def max_encoded_size(self, size):
        return size + 16

    def encode(self, block, out):
        out[: len(block) + 16] = bytes(16) + bytes(block)[::-1]
        return len(block) + 16

    def decode(self, encoded, out):
        out[: len(encoded) - 16] = bytes(encoded[16:])[::-1]
        return len(encoded) - 16


class Chain(Codec):
    name = "chain"

    def __init__(self, width):
        super().__init__(width)
        self.first, self.second = Planes(width), Padded(width)

    def max_encoded_size(self, size):
        return self.second.max_encoded_size(self.first.max_encoded_size(size))

    def encode(self, block, out):
        between = memoryview(bytearray(self.first.max_encoded_size(len(block))))
        return self.second.encode(between[: self.first.encode(block, between)], out)

    def decode(self, encoded, out):
        between = memoryview(bytearray(self.first.max_encoded_size(len(out))))
        return self.first.decode(between[: self.second.decode(encoded, between)], out)


def test_the_reader_and_the_writer_take_a_chain_of_codecs_that_may_grow_a_block(path, monkeypatch):
    chance = np.random.default_rng(0)
    state = {"noise": chance.integers(256, size=2 * BLOCK + 1, dtype="u1"), "floats": chance.random(BLOCK // 4)}
    state |= {f"small{index}": np.arange(index) for index in range(300)}
    with monkeypatch.context() as patch:
        patch.setitem(table.CODECS, Chain.name, Chain)
        patch.setattr(table, "for_writing", lambda array, compress: Chain(array.dtype.itemsize))
        sk.save(state, path)
        sk.save(state, stream := io.BytesIO())
        assert path.read_bytes() == stream.getvalue()
        assert_same(sk.load(path), state)
    with pytest.raises(sk.FormatError, match="codec 'chain', which is new"):
        sk.load(path)


@pytest.mark.parametrize("has_extra", [False, True])
@pytest.mark.parametrize("width", planes.WIDTHS)
@pytest.mark.parametrize("size", [8, 128 << 10, 300_000, BLOCK])
def test_planes_join_as_a_transposition_with_the_fast_extra_and_without(has_extra, width, size, monkeypatch):
    if has_extra:
        module("numcodecs")
        assert shuffle._blosc() is not None
    else:
        monkeypatch.setattr(shuffle, "_blosc", lambda: None)
    split = np.random.default_rng(0).integers(256, size=(width, size // width), dtype="u1")
    shuffle.join(list(split), out := memoryview(bytearray(size)))
    assert out == split.T.tobytes()
