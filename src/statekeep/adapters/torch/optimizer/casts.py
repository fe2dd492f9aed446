"""Take back what PyTorch's `load_state_dict` does to an optimizer's slots."""

import collections
from typing import Any

import torch

from statekeep.adapters.torch import tensors
from statekeep.adapters.torch.composite_parts import is_composite


def undone(loaded: Any, given: Any, parameter: torch.Tensor, *, floats_too: bool) -> Any:
    """The slots as they were given, where `load_state_dict` has only mangled them.

    It casts each tensor to its parameter's dtype, master weights and counters too. It also rebuilds whatever it can
    iterate over, which garbles text and makes a deque unbounded.
    """

    def again(new: Any, old: Any) -> Any:
        return undone(new, old, parameter, floats_too=floats_too)

    if isinstance(given, torch.Tensor) and isinstance(loaded, torch.Tensor):
        may_differ = floats_too or not given.is_floating_point() or not given.shape
        was_cast = may_differ and given.dtype != loaded.dtype == parameter.dtype and _is_cast_of(loaded, given)
        return given.to(loaded.device) if was_cast else loaded
    if isinstance(given, dict) and isinstance(loaded, dict):
        loaded.update({key: again(loaded[key], given[key]) for key in given if key in loaded and key != "step"})
    elif type(given) is type(loaded) and type(given) in (list, tuple, collections.deque) and len(given) == len(loaded):
        items = map(again, loaded, given)
        return collections.deque(items, given.maxlen) if type(given) is collections.deque else type(given)(items)
    elif type(given) is str and type(loaded) is str and loaded.startswith("<generator object "):
        return given
    return loaded


def _is_cast_of(loaded: torch.Tensor, given: torch.Tensor) -> bool:
    """If not, a hook has put something else there."""
    if is_composite(tensors.local(given)):
        return type(loaded) is type(given)
    if loaded.shape != given.shape:
        return False
    loaded, given = tensors.local(loaded), tensors.local(given)
    return bool(torch.allclose(loaded, given.to(loaded), rtol=0, atol=0, equal_nan=True))
