"""Hash a tensor's bits on the device that holds it, so that only eight bytes come to the host.

Each element, offset by its position, goes through a one-to-one scramble of 64 bits, and the results are summed. So a
change to one element always shows, and the sum is the same in any order of adding.
"""

from collections.abc import Callable

import torch

from statekeep.snapshot.boxes import Box

CHUNK = 1 << 21
"""Elements at a time. The work takes about 32 bytes for each."""

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_STRIDE, *_MULTIPLIERS = (odd - (1 << 64) for odd in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def start(tensor: torch.Tensor) -> Callable[[], bytes]:
    """Queue the work. Only calling the result waits for the device."""
    whole, position = Box.whole(tuple(tensor.shape)), 0
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for low in range(0, whole.size, CHUNK):
        for box, _ in whole.split_range(low, min(low + CHUNK, whole.size)):
            words = _words(tensor.detach()[box.index_in(whole)])
            total += _scrambled(words, position).sum()
            position += len(words)
    return lambda: int(total).to_bytes(8, "little", signed=True)


def _words(part: torch.Tensor) -> torch.Tensor:
    """Its bits as integers, in C order."""
    part = part.resolve_conj().resolve_neg()
    part = torch.view_as_real(part) if part.is_complex() else part
    return part.view(_INTEGERS[part.element_size()]).reshape(-1)


def _scrambled(words: torch.Tensor, position: int) -> torch.Tensor:
    mixed = torch.arange(position + 1, position + 1 + len(words), dtype=torch.int64, device=words.device)
    mixed.mul_(_STRIDE).add_(words)
    for multiplier in _MULTIPLIERS:
        _fold(mixed).mul_(multiplier)
    return _fold(mixed)


def _fold(mixed: torch.Tensor) -> torch.Tensor:
    """A product carries a change only upwards, so the high half is brought down. The mask undoes the sign's spread."""
    return mixed.bitwise_xor_((mixed >> 32).bitwise_and_(0xFFFFFFFF))
