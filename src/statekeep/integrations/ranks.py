"""What each rank needs for an exact resume, where a trainer saves only rank 0's state. Every rank makes each call."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec
import torch
import torch.distributed as dist

from statekeep.adapters.gradients import DdpRecord
from statekeep.adapters.torch.ddp import private, records
from statekeep.adapters.torch.optimizer import parameters_of
from statekeep.distributed import fingerprints
from statekeep.distributed.transports.torch import default_group
from statekeep.errors import MismatchError
from statekeep.integrations.torch_files import survives_torch_format
from statekeep.native import tree_json
from statekeep.objects.capture import capture
from statekeep.snapshot import tree as trees
from statekeep.snapshot.selection import NameFilter

Own: TypeAlias = dict[str, Any]
"""One rank's. It has only what `torch.load` takes with `weights_only`, and no key with nothing to say."""


class Replica(NamedTuple):
    """What a trainer takes to be the same on all ranks."""

    models: Mapping[Any, torch.nn.Module]
    optimizers: Mapping[Any, torch.optim.Optimizer]
    wrappers: Sequence[Any]
    """DDP's. Without any, the models may be sharded, and only their buffers are compared."""


def count() -> int:
    return 1 if (group := default_group()) is None else int(group.size())


def own_state(replica: Replica) -> Own:
    """How its DDP wrappers stand, and the entries and slots in which it differs from rank 0."""
    entries, slots = _entries(replica), _slots(replica)
    hashes = _fingerprints(entries | slots)
    dist.broadcast_object_list(of_rank_0 := [hashes], src=0)
    differing = {name for name, found in hashes.items() if found != of_rank_0[0].get(name)}
    models = replica.models.items()
    weights = {f"{key}/{name}" for key, model in models for name, _ in model.named_parameters(remove_duplicate=False)}
    found = [records.record(wrapper) for wrapper in replica.wrappers]
    own = {
        "entries": {name: _on_the_cpu(entry) for name, entry in entries.items() if name in differing},
        "slots": {name: _on_the_cpu(each) for name, each in slots.items() if name in differing},
        "weights": next(filter(None, of_all(min(differing & weights, default=None))), None),
        "ddp": any(map(records.matters, found)) and msgspec.json.encode(found).decode(),
    }
    return {key: value for key, value in own.items() if value}


def put_back(own: Own, replica: Replica) -> None:
    """Call it once all have rank 0's values, and the models their wrappers, which broadcast rank 0's when made."""
    for key, model in replica.models.items():
        entries, buffers = _under(key, own.get("entries", {})), private.persistent_buffers(model)
        if replica.wrappers and entries.keys() - buffers.keys():
            model.load_state_dict(model.state_dict() | entries, strict=False)
            continue
        for name, values in entries.items():
            if name in buffers and buffers[name].shape == values.shape:
                buffers[name].detach().copy_(values)
    for key, optimizer in replica.optimizers.items():
        if slots := _under(key, own.get("slots", {})):
            state = optimizer.state_dict()
            by_place = state["state"] | {int(place): each for place, each in slots.items()}
            optimizer.load_state_dict(state | {"state": {place: each for place, each in by_place.items() if each}})
    stored = msgspec.json.decode(own.get("ddp", "[]"), type=list[DdpRecord])
    if _maximum(bool(stored))[0]:
        records.put_back(replica.wrappers, stored, _maximum)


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


def check_count(stored: Sequence[Own], source: object) -> None:
    """Raise if training would go on with rank 0's weights in the place of other ranks'."""
    if stored and len(stored) != count() and (name := stored[0].get("weights")):
        raise MismatchError(
            f"{source} was saved by {len(stored)} ranks that had different values for {name!r}. Resume on as many. "
            "To start anew from rank 0's weights, load the model alone."
        )


def _on_the_cpu(value: Any) -> Any:
    """A copy."""
    if isinstance(value, dict):
        return {key: _on_the_cpu(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_on_the_cpu, value))
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value


def _under(key: Any, items: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(f"{key}/"): item for name, item in items.items() if name.startswith(f"{key}/")}


def _entries(replica: Replica) -> dict[str, Any]:
    return {
        f"{key}/{name}": entry
        for key, model in replica.models.items()
        for name, entry in (model.state_dict() if replica.wrappers else private.persistent_buffers(model)).items()
        if survives_torch_format(entry)
    }


def _slots(replica: Replica) -> dict[str, Any]:
    """By each parameter's place. ZeRO has none of its own, on any rank."""
    return {
        f"{key}/{place}": slots
        for key, optimizer in (replica.optimizers.items() if replica.wrappers else ())
        for place, parameter in enumerate(parameters_of(optimizer))
        if survives_torch_format(slots := optimizer.state.get(parameter, {}))
    }


def _fingerprints(values: Mapping[str, Any]) -> dict[str, bytes]:
    tree = capture(list(values.values()), NameFilter()).tree
    of_arrays = fingerprints.of_boxes(list(trees.arrays(tree)), ())
    nodes = tree.items.values() if type(tree) is trees.Branch else tree
    encoded = (tree_json.encode(node, lambda array: sum(of_arrays[array]) % 2**63) for node in nodes)
    return dict(zip(values, map(msgspec.json.encode, encoded), strict=True))


def of_all(value: object) -> list[Any]:
    every: list[Any] = [None] * count()
    dist.all_gather_object(every, value)
    return every


def _maximum(*numbers: int) -> list[int]:
    return [int(max(column)) for column in zip(*of_all(numbers), strict=True)]
