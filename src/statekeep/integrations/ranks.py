"""What each rank needs for an exact resume, where a trainer saves only rank 0's model. Every rank makes each call."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import msgspec
import torch
import torch.distributed as dist

from statekeep.adapters.gradients import DdpRecord
from statekeep.adapters.torch import hashing
from statekeep.adapters.torch.ddp import private, records
from statekeep.distributed.transports.torch import default_group
from statekeep.integrations.torch_files import is_ordinary_tensor

Own: TypeAlias = dict[str, Any]
"""One rank's. It has only what `torch.load` takes with `weights_only`, and no key with nothing to say."""


def count() -> int:
    return 1 if (group := default_group()) is None else int(group.size())


def own_state(models: Mapping[Any, torch.nn.Module], wrappers: Sequence[Any]) -> Own:
    """How its DDP wrappers stand, and those of its buffers that differ from rank 0's."""
    buffers = _buffers(models)
    started = {name: hashing.start(buffer) for name, buffer in buffers.items()}
    hashes = {name: finish() for name, finish in started.items()}
    dist.broadcast_object_list(of_rank_0 := [hashes], src=0)
    differing = (name for name in buffers if hashes[name] != of_rank_0[0].get(name))
    found = [records.record(wrapper) for wrapper in wrappers]
    own = {
        "buffers": {name: buffers[name].detach().to("cpu", copy=True) for name in differing},
        "ddp": any(map(records.matters, found)) and msgspec.json.encode(found).decode(),
    }
    return {key: value for key, value in own.items() if value}


def put_back(own: Own, models: Mapping[Any, torch.nn.Module], wrappers: Sequence[Any]) -> None:
    """Call it once the models have rank 0's values and their wrappers, which broadcast rank 0's buffers when made."""
    buffers = _buffers(models)
    for name, values in own.get("buffers", {}).items():
        if name in buffers and buffers[name].shape == values.shape:
            buffers[name].detach().copy_(values)
    stored = msgspec.json.decode(own.get("ddp", "[]"), type=list[DdpRecord])
    if _maximum(bool(stored))[0]:
        records.put_back(wrappers, stored, _maximum)


def gathered(own: Own) -> list[Own]:
    """Every rank's on rank 0, unless none has anything. DDP's records are long and alike, so rank 0's stand for all."""
    found: list[Any] | None = [None] * count() if dist.get_rank() == 0 else None
    dist.gather_object(own, found, dst=0)
    if found is None or not any(found):
        return []
    for each in found[1:]:
        if each.setdefault("ddp", "[]") == found[0].get("ddp", "[]"):
            del each["ddp"]
    return found


def of_this_rank(stored: Sequence[Own]) -> Own | None:
    """From what `gathered` gave. None on another number of ranks."""
    if len(stored) != count() or count() == 1:
        return None
    return {"ddp": stored[0].get("ddp", "[]"), **stored[dist.get_rank()]}


def _buffers(models: Mapping[Any, torch.nn.Module]) -> dict[str, torch.Tensor]:
    return {
        f"{key}/{name}": buffer
        for key, model in models.items()
        for name, buffer in private.persistent_buffers(model).items()
        if is_ordinary_tensor(buffer)
    }


def _maximum(*numbers: int) -> list[int]:
    every: list[Any] = [None] * count()
    dist.all_gather_object(every, numbers)
    return [int(max(column)) for column in zip(*every, strict=True)]
