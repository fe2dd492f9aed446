"""From a parameter to the model that it is in. An optimizer has only the parameters, and may be saved by itself."""

import gc
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from statekeep.adapters.shard import Shard
from statekeep.adapters.torch.fsdp1 import private, ranges

_models: Any = WeakIdKeyDictionary()
"""For each parameter, a weak reference to the outermost wrapper around it, or None."""


def models_of(parameters: Sequence[torch.Tensor]) -> list[torch.nn.Module]:
    """The outermost wrappers around those that are flat, or were joined into a flat one."""
    if not private.is_in_use():
        return []
    managed = [each for each in parameters if private.is_flat(each) or private.was_joined(each)]
    if not all(each in _models for each in managed):
        _models.update(dict.fromkeys(managed))
        wrappers = [each for each in gc.get_objects() if private.is_wrapper(each)]
        for wrapper in sorted(wrappers, key=lambda each: len(list(each.modules()))):
            _models.update(dict.fromkeys(wrapper.parameters(), weakref.ref(wrapper)))
    found = (reference() for each in managed if (reference := _models[each]) is not None)
    return [model for model in dict.fromkeys(found) if model is not None]


def marks_of(parameters: Sequence[torch.Tensor]) -> list[Shard[Any] | None]:
    """For each, the range of itself that it holds, if it is one that `use_orig_params` has kept."""
    flats = (flat for model in models_of(parameters) for flat in ranges.flats_in(model).values())
    marks = {id(shard.value): shard for flat in flats for _, shard in ranges.shards_of(flat)}
    return [marks.get(id(each)) for each in parameters]
