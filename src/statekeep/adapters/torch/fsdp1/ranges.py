"""The parameters that were joined into a flat one, each as a `Shard` of what it was."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from statekeep.adapters.shard import Shard, note_view
from statekeep.adapters.torch.fsdp1 import private
from statekeep.adapters.torch.fsdp1.private import Range

_stand_ins: Any = WeakIdKeyDictionary()
"""For each flat parameter. A model and its optimizer must give the same objects, since an empty one has no address."""


def flats_in(model: torch.nn.Module) -> dict[torch.nn.Module, torch.Tensor]:
    """By wrapper. There are none unless all can be told apart into ranges now."""
    wrappers = (each for each in model.modules() if private.wrapped_by(each) is not None)
    flats = {each: flat for each in wrappers if (flat := private.flat_parameter_of(each)) is not None}
    return flats if all(private.is_idle(each) and private.is_in_c_order(flat) for each, flat in flats.items()) else {}


def shards_of(flat: torch.Tensor) -> list[tuple[Range, Shard[Any]]]:
    """Their values share the flat parameter's memory."""
    ranges, local = private.ranges_of(flat), private.local_shard(flat)
    parameters = [each.original for each in ranges if each.original is not None]
    if not parameters:
        if flat not in _stand_ins:
            _stand_ins[flat] = [torch.nn.Parameter(local[:0], flat.requires_grad) for _ in ranges]
        parameters = _stand_ins[flat]
        for parameter, each in zip(parameters, ranges, strict=True):
            parameter.data = local[each.in_shard]
    return [(each, _marked(parameter, each, flat)) for parameter, each in zip(parameters, ranges, strict=True)]


def _marked(parameter: torch.Tensor, held: Range, flat: torch.Tensor) -> Shard[Any]:
    if parameter.shape == held.shape:
        shard = Shard(parameter, shape=held.shape, start=(0,) * len(held.shape))
    else:
        shard = Shard(parameter, shape=held.shape, flat_start=held.flat_start)
    if held.original is None:
        note_view(shard, flat, held.in_shard)
    return shard
