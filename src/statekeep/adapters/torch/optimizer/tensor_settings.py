"""Keep a group's tensors, such as a learning rate, on their device and at the address that a CUDA graph reads."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from statekeep.adapters.torch.tensors import ORDINARY


def put_back(
    earlier: Sequence[dict[Any, Any]], groups: Sequence[dict[Any, Any]], is_entry: Callable[[Any], bool]
) -> None:
    """`load_state_dict` replaces them by copies. `is_entry` says whether the state has a tensor in its own right."""
    kept: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    """By the `id` of each new tensor: that, and the earlier one which has taken its values."""

    def in_place(old: Any, new: Any) -> Any:
        if type(old) is type(new) is tuple and len(old) == len(new):
            return tuple(map(in_place, old, new))
        if id(new) in kept:
            return kept[id(new)][1]
        are_tensors = type(old) in ORDINARY and type(new) in ORDINARY and not old.is_meta
        if not are_tensors or (old.shape, old.dtype, old.layout) != (new.shape, new.dtype, new.layout):
            return new
        is_taken = any(old is other for _, other in kept.values())
        if is_taken or (is_entry(old) and not torch.equal(old, new.to(old.device))):
            return new.to(old.device)
        kept[id(new)] = new, old
        old.detach().copy_(new.detach())
        return old

    for before, group in zip(earlier, groups, strict=False):
        for key in [key for key in group if key in before and key != "params"]:
            if isinstance(group[key], torch.Tensor | tuple):
                group[key] = in_place(before[key], group[key])
