"""Tell one kind of optimizer from another, by its class, its settings and its slots."""

import inspect
from collections.abc import Collection
from typing import NamedTuple

import torch

from statekeep.adapters.torch.optimizer import live

SWITCHES = frozenset({"foreach", "fused", "capturable", "differentiable", "maximize", "decoupled_weight_decay"})
"""Settings that PyTorch has added to its optimizers over time, and that tell none from another."""

SCHEDULERS_SETTINGS = frozenset({"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"})

PARAMETER_SHAPED = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_avg", "acc_delta"}
    | {"sum", "exp_inf", "ax", "prev", "step_size"}
)
"""The slots that have their parameter's shape in PyTorch's own optimizers. Adafactor's, say, do not."""


class _Kind(NamedTuple):
    settings: str
    slots: str
    """Those that a parameter has from its first step on, whatever the settings."""


_ADAM = "lr betas eps weight_decay"
_PYTORCHS_OWN = {
    "Adadelta": _Kind("lr rho eps weight_decay", "step square_avg acc_delta"),
    "Adafactor": _Kind("lr beta2_decay eps d weight_decay", "step"),
    "Adagrad": _Kind("lr lr_decay weight_decay initial_accumulator_value", "step sum"),
    "Adam": _Kind(f"{_ADAM} amsgrad", "step exp_avg exp_avg_sq"),
    "AdamW": _Kind(f"{_ADAM} amsgrad", "step exp_avg exp_avg_sq"),
    "Adamax": _Kind(_ADAM, "step exp_avg exp_inf"),
    "ASGD": _Kind("lr lambd alpha t0 weight_decay", "step eta mu ax"),
    "LBFGS": _Kind("lr max_iter max_eval history_size", "func_evals n_iter"),
    "Muon": _Kind("lr momentum ns_coefficients ns_steps", "momentum_buffer"),
    "NAdam": _Kind(f"{_ADAM} momentum_decay", "step mu_product exp_avg exp_avg_sq"),
    "RAdam": _Kind(_ADAM, "step exp_avg exp_avg_sq"),
    "RMSprop": _Kind("lr momentum alpha eps centered weight_decay", "step square_avg"),
    "Rprop": _Kind("lr etas step_sizes", "step prev step_size"),
    "SGD": _Kind("lr momentum dampening weight_decay", ""),
    "SparseAdam": _Kind("lr betas eps", "step exp_avg exp_avg_sq"),
}


def class_of(optimizer: torch.optim.Optimizer) -> str:
    """Of the one that does the steps, so that a wrapper which only passes them on makes no difference."""
    return type(live.layers_of(optimizer)[-1]).__name__


def settings_of(optimizer: torch.optim.Optimizer) -> list[str]:
    """Its hyperparameters, without the keys that a scheduler, a step or the program has added to its groups."""
    defaults = {key for layer in live.layers_of(optimizer) for key in getattr(layer, "defaults", ())}
    first = groups[0] if (groups := live.groups_of(optimizer)) else {}
    return [key for key in first if key in defaults and type(key) is str]


def required_slots(optimizer: torch.optim.Optimizer) -> set[str] | None:
    """None unless it steps and loads as one of PyTorch's own does."""
    inner = live.layers_of(optimizer)[-1]
    step = inspect.unwrap(type(inner).step)
    kind = _PYTORCHS_OWN.get(getattr(step, "__qualname__", "").partition(".")[0])
    if kind is None or not step.__module__.startswith("torch.optim.") or live.has_own_loader(inner):
        return None
    return set(kind.slots.split())


def is_pytorchs(optimizer: torch.optim.Optimizer) -> bool:
    return required_slots(optimizer) is not None


def pytorchs_settings_among(keys: Collection[str]) -> set[str]:
    """The settings of each of PyTorch's own optimizers that a group with these keys could be from."""
    kinds = (set(kind.settings.split()) for kind in _PYTORCHS_OWN.values())
    return {key for settings in kinds if settings.issubset(keys) for key in settings}
