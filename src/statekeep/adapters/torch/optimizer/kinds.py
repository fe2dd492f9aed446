"""Tell one kind of optimizer from another, by what a file records of it or else by its settings and slots."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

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
    first = optimizer.param_groups[0] if optimizer.param_groups else {}
    return [key for key in first if key in defaults and type(key) is str]


def required_slots(optimizer: torch.optim.Optimizer) -> set[str] | None:
    """None unless it steps and loads as one of PyTorch's own does."""
    inner = live.layers_of(optimizer)[-1]
    step = inspect.unwrap(type(inner).step)
    kind = _PYTORCHS_OWN.get(getattr(step, "__qualname__", "").partition(".")[0])
    if kind is None or not step.__module__.startswith("torch.optim.") or live.has_own_loader(inner):
        return None
    return set(kind.slots.split())


def pytorchs_settings_among(keys: Collection[str]) -> set[str]:
    """The settings of each of PyTorch's own optimizers that a group with these keys could be from."""
    kinds = (set(kind.settings.split()) for kind in _PYTORCHS_OWN.values())
    return {key for settings in kinds if settings.issubset(keys) for key in settings}


def record_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The attrs that `Record` is read from."""
    forms = [
        None if (shape := live.shape_of(parameter)) is None else [str(parameter.dtype).removeprefix("torch."), *shape]
        for parameter in live.parameters_of(optimizer)
    ]
    return {"optimizer": class_of(optimizer), "settings": settings_of(optimizer), "forms": forms}


class Form(NamedTuple):
    """Of a parameter, when it was saved."""

    dtype: str
    shape: tuple[int, ...]


class Record:
    """What a file says of the optimizer that it was saved from. `torch.save` and early releases say nothing."""

    def __init__(self, attrs: Mapping[str, Any]) -> None:
        self._attrs = attrs
        self.class_name = name if type(name := attrs.get("optimizer")) is str else None
        self.settings = {key for key in self._list("settings") if type(key) is str}

    def names(self, count: int) -> list[str | None]:
        """What the parameters are called in the file."""
        return [name if type(name) is str else None for name in self._for_each_parameter("parameters", count)]

    def forms(self, count: int) -> list[Form | None]:
        forms = self._for_each_parameter("forms", count)
        return [Form(form[0], tuple(form[1:])) if form and type(form) is list else None for form in forms]

    def _for_each_parameter(self, key: str, count: int) -> list[Any]:
        return found if len(found := self._list(key)) == count else [None] * count

    def _list(self, key: str) -> list[Any]:
        return found if type(found := self._attrs.get(key)) is list else []
