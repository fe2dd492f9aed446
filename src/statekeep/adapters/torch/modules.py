"""PyTorch's modules, under the names that they would have with no wrapper around them."""

import collections
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from statekeep.adapters import containers
from statekeep.adapters.base import Attrs, Items, LiveBranch, Role
from statekeep.adapters.torch import private
from statekeep.adapters.torch.wrappers import without_wrappers
from statekeep.adapters.training import TrainingObject

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def as_branch(module: torch.nn.Module) -> LiveBranch:
    state = _state_dict(module)
    children = list(module.named_modules(remove_duplicate=False))
    parallel = [f"{name}.".lstrip(".") for name, child in children if isinstance(child, _PARALLEL)]

    def saved_name(key: str) -> str:
        for prefix in reversed(parallel):
            if f"{key}.".startswith(prefix + "module."):
                key = prefix + key[len(prefix + "module.") :]
        return without_wrappers(key).rstrip(".")

    keys = {saved_name(key): key for key in state}
    # Quantization observers resize their buffers as they load.
    observers = {name for name, child in children if type(child).__module__.startswith("torch.ao.quantization")}

    def takes_any_shape(key: str) -> bool:
        is_extra = key.endswith(private.EXTRA_STATE_SUFFIX)
        return is_extra or key.rpartition(".")[0] in observers or torch.nn.parameter.is_lazy(state[key])

    def load(items: Items, stored_attrs: Attrs) -> None:
        new = collections.OrderedDict((keys[name], item) for name, item in items.items())
        for key, item in new.items():
            if item is not state[key] and torch.is_tensor(item) and not takes_any_shape(key):
                _resize(state[key], item)
        stored = stored_attrs.get("_metadata", {})
        versions = {key: stored.get(saved_name(key), own) for key, own in private.module_versions(state).items()}
        private.set_module_versions(new, versions)
        module.load_state_dict(new)

    versions = containers.metadata_attrs(state).get("_metadata", {})
    return LiveBranch(
        "ordered",
        {name: state[key] for name, key in keys.items()},
        Role.MODEL,
        attrs={"_metadata": {saved_name(key): row for key, row in versions.items()}},
        load=load,
        any_shape=frozenset(name for name, key in keys.items() if takes_any_shape(key)),
        has_fixed_keys=True,
        owner=module,
        names_on_meta=lambda: _names_on_meta(module),
    )


def _resize(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """The tensor keeps its identity, since an optimizer may hold it."""
    if (tensor.shape, tensor.dtype) != (like.shape, like.dtype):
        tensor.grad, tensor.data = None, torch.empty_like(like, device=tensor.device)


class Model(TrainingObject):
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def layout(self, weights: Sequence[Any]) -> list[list[int]]:
        return [[len(self.weights()), len(list(self._module.buffers()))]]

    def weights(self) -> list[Any]:
        return list(self._module.parameters())

    def switches(self) -> dict[str, bool]:
        return {name: getattr(owner, attribute) for name, owner, attribute in self._switches()}

    def set_switches(self, switches: Mapping[str, bool]) -> None:
        for name, owner, attribute in self._switches():
            if name in switches and getattr(owner, attribute) != switches[name]:
                setattr(owner, attribute, switches[name])

    def _switches(self) -> Iterator[tuple[str, Any, str]]:
        module = self._module
        for attribute, owners in ("training", module.named_modules()), ("requires_grad", module.named_parameters()):
            yield from (
                (without_wrappers(f"{name}.{attribute}").lstrip("."), owner, attribute) for name, owner in owners
            )


def _state_dict(module: torch.nn.Module) -> dict[str, Any]:
    """With the parameters themselves and not detached views, since those on `meta` are filled by swapping them."""
    takes_keep_vars = {"keep_vars", "kwargs"} & set(inspect.signature(module.state_dict).parameters)
    with torch.no_grad():
        return module.state_dict(keep_vars=True) if takes_keep_vars else module.state_dict()


def _names_on_meta(module: torch.nn.Module) -> list[str]:
    tensors = (*module.named_parameters(), *module.named_buffers())
    return [without_wrappers(name) for name, tensor in tensors if tensor.is_meta]
