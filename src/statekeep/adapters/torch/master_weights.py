"""DeepSpeed steps copies of the weights and writes them over the model's, so a restore must reach those too."""

import sys
from typing import Any


def has_one(tensor: object) -> bool:
    """Under ZeRO's stages 1 and 2, and the optimizer for bfloat16."""
    return hasattr(tensor, "set_full_hp_param") and not hasattr(tensor, "ds_shape")


def update(tensor: Any) -> Any:
    if has_one(tensor):
        sys.modules["deepspeed.utils"].safe_set_full_fp32_param(tensor, tensor.detach())
    return tensor


def update_engine(module: Any) -> None:
    """Its other optimizers leave no trace on the parameters."""
    is_engine = isinstance(module, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))
    is_untraced = is_engine and not any(has_one(each) or hasattr(each, "ds_shape") for each in module.parameters())
    if is_untraced and hasattr(module.optimizer, "refresh_fp32_params"):
        module.optimizer.refresh_fp32_params()
