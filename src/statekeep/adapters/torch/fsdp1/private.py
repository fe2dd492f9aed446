"""What PyTorch does not document of FSDP1. tests/distributed/test_sharding.py fails when any of it goes away."""

import sys
from typing import Any, NamedTuple

import torch

from statekeep.adapters.torch import private

_GATHERED_COPIES = ("_full_param_padded", "_full_prec_full_param_padded")


class Range(NamedTuple):
    """What this rank holds of one of the parameters that were joined."""

    places: list[tuple[torch.nn.Module, str]]
    """The modules that had it, each with its name there."""
    shape: tuple[int, ...]
    flat_start: int
    in_shard: slice
    original: torch.nn.Parameter | None
    """With `use_orig_params`, the parameter itself, which then has just this range."""


def is_in_use() -> bool:
    return "torch.distributed.fsdp" in sys.modules


def is_wrapper(value: object) -> bool:
    """It is safe on any object, also on one whose constructor has failed."""
    cls: Any = sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel
    return issubclass(type(value), cls) and private.WRAPPER_CHILDREN[2] in vars(value).get("_modules", ())


def wrapped_by(module: torch.nn.Module) -> torch.nn.Module | None:
    """None unless the module is such a wrapper."""
    return private.children(module).get(private.WRAPPER_CHILDREN[2])


def flat_parameter_of(wrapper: Any) -> torch.Tensor | None:
    """None if it has only other wrappers' parameters."""
    return wrapper._flat_param  # type: ignore[no-any-return]


def is_flat(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_shard_param_infos")


def was_joined(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


def with_unreduced_gradients(module: Any) -> list[torch.Tensor]:
    """This wrapper's own parameters, if `no_sync` has left it the gradient of all ranks' ranges."""
    flat = module._flat_param if wrapped_by(module) is not None else None
    if flat is None or flat.grad is None or flat.grad.shape == local_shard(flat).shape:
        return []
    return [each for each in flat._params or [flat] if each.grad is not None]


def is_in_c_order(flat: Any) -> bool:
    """Whether its ranges are those of ordinary tensors, each flattened in C order."""
    return all(getattr(flat, "_contiguities", ())) and all(each is None for each in flat._param_extensions)


def is_whole(flat: Any) -> bool:
    """Whether every rank has all of it, as with `NO_SHARD`."""
    return bool(flat._sharded_size == flat._unpadded_unsharded_size)


def local_shard(flat: Any) -> torch.Tensor:
    return getattr(flat, "_local_shard", flat.data)  # type: ignore[no-any-return]


def ranges_of(flat: Any) -> list[Range]:
    found = {}
    originals = flat._params or [None] * len(flat._shapes)
    rows = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, originals, strict=True)
    for info, shape, held, original in rows:
        offset, place = held.offset_in_shard or 0, (info.module, info.param_name)
        in_shard = slice(offset, offset + (held.numel_in_shard or 0))
        found[place] = Range([place], tuple(shape), held.intra_param_start_idx or 0, in_shard, original)
    for tied in flat._shared_param_infos:
        found[tied.prim_module, tied.prim_param_name].places.append((tied.module, tied.param_name))
    return list(found.values())


def is_idle(wrapper: Any) -> bool:
    """It is not inside a pass or `summon_full_params`."""
    return bool(wrapper._handle._training_state.name == "IDLE")


def point_at_shards(wrapper: Any) -> None:
    """After a forward pass, a strategy that keeps the gathered copy leaves the original parameters pointing at it."""
    if wrapper._handle._skipped_use_sharded_views:
        wrapper._handle._use_sharded_views()


def drop_gathered_copies(flat: Any) -> None:
    """A forward pass with no backward one leaves such a copy, which the next would use in place of the shards."""
    for name in _GATHERED_COPIES:
        if (gathered := getattr(flat, name, None)) is not None:
            gathered.untyped_storage().resize_(0)


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """What is put here is in the module's state dict, whatever attribute of that name it has."""
    return module._parameters


def state_code(module: Any) -> list[Any]:
    """The hooks and methods that PyTorch calls to give or take this module's state."""
    saving = [module.state_dict, module._save_to_state_dict, *module._state_dict_pre_hooks.values()]
    before, _ = private.load_hooks(module)
    return [*saving, *module._state_dict_hooks.values(), module.load_state_dict, *before]
