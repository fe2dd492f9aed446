"""When a trainer's own code needs a file that `torch.load` reads."""

import collections

import torch

_PLAIN = (type(None), bool, int, float, str)


def is_ordinary_tensor(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or type(value) is not torch.Tensor:
        return False
    return value.layout is torch.strided and not value.is_quantized and not value.is_meta


def survives_torch_format(value: object) -> bool:
    """Whether `torch.load` gets the same back from statekeep's writer as from `torch.save`."""
    if isinstance(value, dict) and type(value) in (dict, collections.OrderedDict, collections.Counter):
        return all(type(key) in (str, int) and survives_torch_format(item) for key, item in value.items())
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return all(map(survives_torch_format, value))
    return type(value) in _PLAIN or is_ordinary_tensor(value)
