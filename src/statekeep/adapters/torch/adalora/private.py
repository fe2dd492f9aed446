"""Everything of AdaLoRA's that statekeep uses and PEFT does not document.

tests/ecosystem/test_trainable_models.py fails when a release takes one away.
"""

from typing import Any

import torch

SCORES = ("exp_avg_ipt", "exp_avg_unc")
"""The allocator's moving averages, each a dict by the names of `parameters`."""


def has_allocator(module: torch.nn.Module) -> bool:
    """Only an `AdaLoraModel` that is being trained has one."""
    return "rankallocator" in vars(module) and "trainable_adapter_name" in vars(module)


def parameters(tuner: Any) -> dict[str, torch.Tensor]:
    return dict(tuner.model.named_parameters())


def config(tuner: Any) -> Any:
    return tuner.peft_config[tuner.trainable_adapter_name]


def scores(tuner: Any) -> dict[str, dict[str, torch.Tensor]]:
    return {kind: getattr(tuner.rankallocator, kind) for kind in SCORES}


def set_scores(tuner: Any, new: dict[str, dict[str, torch.Tensor]]) -> None:
    """Each update makes `ipt` anew, and starts the averages again for a name that it lacks."""
    ipt = {name: torch.zeros_like(score) for name, score in new[SCORES[0]].items()}
    vars(tuner.rankallocator).update(new, ipt=ipt)
