"""What only stands for values that DeepSpeed keeps in parts of its own: stage 3's parameters, and its optimizers."""

import gc
import sys
import weakref
from typing import Any

import torch

from statekeep.adapters.base import Refused
from statekeep.errors import warn

_whole_shapes: weakref.WeakKeyDictionary[Any, tuple[int, ...] | None] = weakref.WeakKeyDictionary()
"""For the storage of each empty tensor that has been looked at, the shape that it stands for, if any."""


def _is_placeholder(tensor: Any) -> bool:
    return hasattr(tensor, "ds_shape") and not tensor.numel() and 0 not in tensor.ds_shape


def _shape_stood_for(tensor: Any) -> tuple[int, ...] | None:
    """What a `state_dict` has detached from a placeholder shows that only by sharing its storage."""
    if _is_placeholder(tensor):
        return tuple(tensor.ds_shape)
    if "deepspeed" not in sys.modules or type(tensor) is not torch.Tensor or tensor.shape != (0,):
        return None
    if (storage := tensor.untyped_storage()) not in _whole_shapes:
        parameters = (each for each in gc.get_objects() if issubclass(type(each), torch.nn.Parameter))
        _whole_shapes.update(
            {each.untyped_storage(): tuple(each.ds_shape) for each in filter(_is_placeholder, parameters)}
        )
    return _whole_shapes.setdefault(storage, None)


def refuse(tensor: Any) -> None:
    """Any other tensor passes."""
    if (shape := _shape_stood_for(tensor)) is not None:
        raise Refused(
            f"is an empty placeholder for a parameter of shape {shape}, which DeepSpeed's ZeRO stage "
            "3 has partitioned. Save the weights inside `with deepspeed.zero.GatheredParameters(list(model."
            "parameters())):`, restore them before `deepspeed.initialize`, use the engine's own checkpoints"
        )


def check_target(tensor: Any) -> None:
    if hasattr(tensor, "ds_shape"):
        refuse(tensor)
        warn(
            "A restore fills a copy that DeepSpeed's ZeRO stage 3 has gathered of a parameter. DeepSpeed will "
            "overwrite it from its partitions or its optimizer's master weights. Restore before deepspeed.initialize."
        )


def refuse_optimizer(value: Any) -> None:
    """DeepSpeed's own cannot load what their `state_dict` gives, and stage 3 empties the one that it was handed."""
    if (cls := getattr(sys.modules.get("deepspeed.runtime.base_optimizer"), "DeepSpeedOptimizer", None)) is None:
        return
    groups = vars(value).get("param_groups") if isinstance(value, torch.optim.Optimizer) else None
    is_empty = groups and not any(group["params"] for group in groups)
    holders = (each for each in (gc.get_objects() if is_empty else ()) if issubclass(type(each), cls))
    if isinstance(value, cls) or any(vars(each).get("optimizer") is value for each in holders):
        raise Refused(
            f"is a {type(value).__name__} whose state DeepSpeed keeps in its own layout. "
            "Use the engine's save_checkpoint and load_checkpoint for it"
        )


def put_back(state: dict[str, Any], module: torch.nn.Module) -> dict[str, Any]:
    """For a state dict of detached tensors, which no longer show what they stand for."""
    named = module.named_parameters(remove_duplicate=False)
    state.update({key: each for key, each in named if _is_placeholder(each) and _is_empty(state.get(key))})
    return state


def _is_empty(entry: Any) -> bool:
    return torch.is_tensor(entry) and not entry.numel()
