"""PyTorch's modules, optimizers and plain values."""

import collections
import inspect
import re
from typing import Any

import torch

from statekeep.frameworks import containers
from statekeep.frameworks.base import Opened
from statekeep.state.values import Tagged

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
_WRAPPED = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(?:\.|$)")


def tag(value: object) -> Tagged | None:
    if isinstance(value, torch.Size):
        return Tagged("torch.Size", tuple(value))
    if isinstance(value, torch.dtype | torch.device):
        return Tagged(f"torch.{type(value).__name__}", str(value))
    return None


def untag(value: Tagged) -> Any:
    try:
        if value.tag == "torch.dtype":
            found = vars(torch).get(value.value.removeprefix("torch."))
            return found if isinstance(found, torch.dtype) else value.value
        return torch.Size(value.value) if value.tag == "torch.Size" else torch.device(value.value)
    except (RuntimeError, TypeError, AttributeError):  # A device that this build does not know, say.
        return value.value


def open_object(value: object) -> Opened | None:
    if isinstance(value, torch.nn.Module):
        return _open_module(value)
    if isinstance(value, torch.optim.Optimizer):
        state = value.state_dict()
        parameters = [parameter for group in value.param_groups for parameter in group["params"]]
        usual = state.keys() == {"state", "param_groups"}
        return Opened(
            "dict",
            state,
            "stateful",
            value.load_state_dict,
            parameters=parameters if usual else None,
            source=value,
        )
    return None


def _open_module(module: torch.nn.Module) -> Opened:
    accepted = inspect.signature(module.state_dict).parameters
    with torch.no_grad():  # The parameters themselves are needed, to fill those that are on `meta`.
        state = module.state_dict(keep_vars=True) if {"keep_vars", "kwargs"} & set(accepted) else module.state_dict()
    children = list(module.named_modules(remove_duplicate=False))
    parallel = [f"{name}.".lstrip(".") for name, child in children if isinstance(child, _PARALLEL)]

    def clean(key: str) -> str:
        for prefix in reversed(parallel):
            if f"{key}.".startswith(prefix + "module."):
                key = prefix + key[len(prefix + "module.") :]
        return _WRAPPED.sub("", key).rstrip(".")

    real = {clean(key): key for key in state}
    versions = containers.module_metadata(state).get("_metadata", {})
    # Quantization observers resize their buffers as they load.
    observers = {name for name, child in children if type(child).__module__.startswith("torch.ao.quantization")}
    loose = frozenset(
        name
        for name, key in real.items()
        if key.endswith("_extra_state") or key.rpartition(".")[0] in observers or torch.nn.parameter.is_lazy(state[key])
    )

    def load(items: dict[Any, Any]) -> None:
        new: Any = collections.OrderedDict((real[name], item) for name, item in items.items())
        stored = opened.stored_attrs.get("_metadata", {})
        new._metadata = {key: stored.get(clean(key), row) for key, row in getattr(state, "_metadata", {}).items()}
        module.load_state_dict(new)

    attrs = {"_metadata": {clean(key): row for key, row in versions.items()}}
    items = {name: state[key] for name, key in real.items()}
    opened = Opened("ordered", items, "model", load, attrs=attrs, loose=loose, source=module)
    return opened


def left_on_meta(module: object) -> list[str]:
    if not isinstance(module, torch.nn.Module):
        return []
    tensors = (*module.named_parameters(), *module.named_buffers())
    return [_WRAPPED.sub("", name) for name, tensor in tensors if tensor.is_meta]
