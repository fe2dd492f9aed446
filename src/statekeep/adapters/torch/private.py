"""Everything of PyTorch's that statekeep uses and PyTorch does not document. Any release may take one away.

tests/adapters/torch/test_private.py fails when that happens. This file imports PyTorch only inside its functions,
since the wrappers' names are needed without it too.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from statekeep.adapters.versions import PYTORCH

WRAPPER_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""What `torch.compile`, activation checkpointing and FSDP1 call the module that they wrap."""

CHILDREN_NOT_IN_KEYS = WRAPPER_CHILDREN[1:]
"""Those that their wrappers already leave out of a state dict's keys."""

EXTRA_STATE_SUFFIX = "_extra_state"
"""Ends the key under which a state dict has what `get_extra_state` gave."""

SHARDED_TENSORS = "torch.distributed._shard.sharded_tensor"
"""The module that has `ShardedTensor`."""

INFERS_SHAPES = "_prepare_forward_infra"
"""The method in which a `PipelineStage` tries its module on made-up inputs."""


def module_versions(state_dict: Any) -> dict[str, Any]:
    """For each submodule's name, what it recorded for its own `load_state_dict`, such as its version."""
    return getattr(state_dict, "_metadata", {})


def set_module_versions(state_dict: Any, versions: dict[str, Any]) -> None:
    state_dict._metadata = versions


def load_hooks(module: Any) -> tuple[list[Any], list[Any]]:
    """What PyTorch calls to load this module, its own method included; and what it calls afterwards."""
    before = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    return [module._load_from_state_dict, *before], list(module._load_state_dict_post_hooks.values())


def children(module: Any) -> dict[str, Any]:
    """A child can be put here under any name, where `add_module` refuses that of an attribute."""
    return module._modules  # type: ignore[no-any-return]


def change_count(tensor: Any) -> int:
    """Goes up whenever the tensor is changed in place."""
    return tensor._version  # type: ignore[no-any-return]


def sparse_values(tensor: Any) -> Any:
    """A sparse tensor's values, without coalescing it."""
    return tensor._values()


def sparse_indices(tensor: Any) -> Any:
    return tensor._indices()


def empty_quantized(shape: Any, dtype: Any, scale: Any, zero_point: Any, axis: int | None, device: Any) -> Any:
    """With a scale for each channel along `axis`, or else one for all."""
    import torch

    if axis is None:
        return torch._empty_affine_quantized(shape, scale=scale, zero_point=zero_point, dtype=dtype, device=device)
    return torch._empty_per_channel_affine_quantized(
        shape, scales=scale, zero_points=zero_point, axis=axis, dtype=dtype, device=device
    )


def local_shard(dtensor: Any) -> Any:
    """The tensor itself, where `to_local` would give a view that autograd tracks."""
    return dtensor._local_tensor


def local_shape_and_offset(shape: Any, mesh: Any, placements: Any) -> tuple[Any, Any]:
    with PYTORCH.needed_for("Saving or restoring a DTensor"):
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(shape, mesh, placements)


def split_factor(placement: Any) -> int:
    """A strided shard first cuts its axis into this many stretches, and takes a part of each. Any other has one."""
    return int(getattr(placement, "split_factor", 1))


def scaler_record(scaler: Any) -> Any:
    """Where a `GradScaler` notes what it does to each optimizer, until `update` starts a new record."""
    if not scaler.is_enabled():
        return {}
    with PYTORCH.needed_for("A Run with a GradScaler"):
        return scaler._per_optimizer_states


def scaler_stepped(record: Any, optimizer: Any) -> bool:
    """Whether the scaler was asked to step this optimizer, even if it then skipped the step."""
    entry = record.get(id(optimizer))
    return bool(entry) and entry["stage"].name == "STEPPED"


def is_fsdp2(module: Any) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def is_fsdp(module: Any) -> bool:
    return is_fsdp2(module) or WRAPPER_CHILDREN[2] in children(module)


def unreduced_gradients(fsdp2_module: Any) -> Iterator[Any]:
    """The gradients that FSDP2 holds apart from `.grad` while gradient sync is off."""
    state = fsdp2_module._get_fsdp_state()
    for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
        for parameter in group.fsdp_params if group else ():
            unsharded = getattr(parameter, "_unsharded_param", None)
            gradients = (parameter.unsharded_accumulated_grad, getattr(unsharded, "grad", None))
            yield from (gradient for gradient in gradients if gradient is not None)


def holds_an_iterator(loader: Any) -> bool:
    return loader._iterator is not None


def forget_workers(loader: Any) -> None:
    """Make a `DataLoader` with persistent workers start new ones."""
    loader._iterator = None


def set_loader_options(loader: Any, **options: Any) -> None:
    """A `DataLoader` reads these attributes each time that it starts workers."""
    vars(loader).update(options)


def set_worker_dataset(info: Any, dataset: Any) -> None:
    """Change the dataset that `get_worker_info` shows, which is read-only."""
    object.__setattr__(info, "dataset", dataset)


def around_worker_handlers(around: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
    """Have this process, if it becomes a loader's worker, install PyTorch's signal handlers inside `around()`."""
    with PYTORCH.needed_for("Saving on a signal that also reaches a loader's workers"):
        from torch.utils.data._utils import signal_handling

        module: Any = signal_handling
        install = module._set_worker_signal_handlers

    def install_inside() -> None:
        with around():
            install()

    module._set_worker_signal_handlers = install_inside


def store_of(group: Any) -> Any:
    """The key-value store that a process group was set up with."""
    with PYTORCH.needed_for("A checkpoint from several ranks"):
        from torch.distributed.distributed_c10d import _get_process_group_store

    return _get_process_group_store(group)


def gloo_group(store: Any, prefix: str, rank: int, size: int, timeout: Any) -> Any:
    """A group that PyTorch does not list. `new_group` needs a call from every process of the job, in one order."""
    import torch.distributed

    dist: Any = torch.distributed
    if not dist.is_gloo_available():
        raise RuntimeError("this PyTorch was built without gloo")
    with PYTORCH.needed_for("A Run on several ranks"):
        return dist.ProcessGroupGloo(dist.PrefixStore(prefix, store), rank, size, timeout)


def start_maximum(gloo: Any, tensor: Any, timeout: Any) -> Any:
    """An all-reduce on a group from `gloo_group`. Returns its `Work`."""
    with PYTORCH.needed_for("A Run on several ranks"):
        from torch.distributed.distributed_c10d import AllreduceOptions, ReduceOp

    options: Any = AllreduceOptions()
    options.reduceOp, options.timeout = ReduceOp.MAX, timeout
    return gloo.allreduce([tensor], options)


def empty_wrapper(cls: Any, shape: Any, strides: Any, dtype: Any, device: Any) -> Any:
    """An instance of a tensor subclass that has no memory of its own, and no attributes yet."""
    import torch

    return torch.Tensor._make_wrapper_subclass(cls, shape, strides=strides, dtype=dtype, device=device)
