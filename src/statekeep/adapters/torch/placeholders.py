"""Parameters that only stand for their values, which DeepSpeed's ZeRO stage 3 keeps in parts of its own."""

from typing import Any

import torch

from statekeep.adapters.base import Refused
from statekeep.errors import warn


def _is_placeholder(tensor: Any) -> bool:
    return hasattr(tensor, "ds_shape") and not tensor.numel() and 0 not in tensor.ds_shape


def refuse(tensor: Any) -> None:
    """Any other tensor passes."""
    if _is_placeholder(tensor):
        raise Refused(
            f"is an empty placeholder for a parameter of shape {tuple(tensor.ds_shape)}, which DeepSpeed's ZeRO stage "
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


def put_back(state: dict[str, Any], module: torch.nn.Module) -> dict[str, Any]:
    """For a state dict of detached tensors, which no longer show what they stand for."""
    named = module.named_parameters(remove_duplicate=False)
    state.update({key: each for key, each in named if _is_placeholder(each) and _is_empty(state.get(key))})
    return state


def _is_empty(entry: Any) -> bool:
    return torch.is_tensor(entry) and not entry.numel()
