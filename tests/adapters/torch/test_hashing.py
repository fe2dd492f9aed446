"""The hash that a device computes. These tests run it on the CPU."""

import itertools

import pytest

from support import module

torch = module("torch")
from statekeep.adapters.torch import hashing, tensors  # noqa: E402
from statekeep.adapters.torch.pieces import RelayedPiece  # noqa: E402


def hash_of(tensor):
    return hashing.start(tensor)()


@pytest.mark.parametrize("dtype", ["uint8", "float8_e4m3fn", "bfloat16", "float32", "float64", "complex128"])
def test_every_bit_counts(dtype):
    raw = torch.arange(32, dtype=torch.uint8)
    flipped = [raw ^ (torch.arange(32) == at).byte() << bit for at in range(32) for bit in range(8)]
    assert len({hash_of(each.view(getattr(torch, dtype))) for each in [raw, *flipped]}) == 257


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_signs_and_places_count(dtype, monkeypatch):
    monkeypatch.setattr(hashing, "CHUNK", 2)
    signs = itertools.product([1, -1], repeat=4)
    rows = [
        [a * b for a, b in zip(s, order, strict=True)] for s in signs for order in itertools.permutations([1, 2, 3, 4])
    ]
    assert len({hash_of(torch.tensor(row, dtype=dtype)) for row in rows}) == 16 * 24


def test_strides_and_chunks_do_not_count(monkeypatch):
    values = torch.randn(3, 5, 7, dtype=torch.complex64)
    expected, sizes, scramble = hash_of(values), [], hashing._scrambled
    monkeypatch.setattr(hashing, "CHUNK", 11)
    monkeypatch.setattr(hashing, "_scrambled", lambda words, at: sizes.append(len(words)) or scramble(words, at))
    permuted, spaced = values.permute(2, 0, 1).contiguous().permute(1, 2, 0), values.repeat_interleave(2, 2)[..., ::2]
    assert {hash_of(each) for each in (values, permuted, spaced, values.conj().resolve_conj().conj())} == {expected}
    assert max(sizes) <= 2 * 11
    assert len({hash_of(each) for each in (torch.tensor(True), torch.tensor(False), torch.zeros(0, 2))}) == 3


def test_no_value_is_asked_for_until_the_result_is():
    """A tensor on `meta` raises an error where one on a GPU would wait."""
    piece = RelayedPiece(torch.empty(5, 3, device="meta"), tensors.numpy_dtype(torch.float32), None)
    result = piece.start_fingerprint()
    assert piece.is_on_device
    with pytest.raises(RuntimeError, match="meta"):
        result()
