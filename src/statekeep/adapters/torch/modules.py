"""PyTorch's modules, under the names that they would have with no wrapper around them."""

import collections
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from statekeep.adapters import containers
from statekeep.adapters.base import Attrs, Items, LiveBranch, MatchContext, Role
from statekeep.adapters.registered import PerRank
from statekeep.adapters.torch import bnb, load_hooks, marked, master_weights, placeholders, private, tensors
from statekeep.adapters.torch.adalora import values as adalora
from statekeep.adapters.torch.backup import ModuleBackup
from statekeep.adapters.torch.fsdp1 import model as fsdp1
from statekeep.adapters.torch.metrics import values as metrics
from statekeep.adapters.torch.module_names import Names, dotted
from statekeep.adapters.torch.wrappers import without_wrappers
from statekeep.snapshot import running
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import prefix_of


def as_branch(module: torch.nn.Module) -> LiveBranch:
    sharded = fsdp1.of(module)
    live = ModelState(module, sharded).branch()
    if sharded is not None and not sharded.is_whole:
        live.alone = lambda: ModelState(module).branch()
    return live


class ModelState:
    """A module's state at one moment, and the way to give it another. Without `sharded`, FSDP1 gathers it."""

    def __init__(self, module: torch.nn.Module, sharded: fsdp1.ShardedModel | None = None) -> None:
        self._module, self._sharded = module, sharded
        with self._unwrapped() as unwrapped:
            self._state = _state_dict(unwrapped)
        if sharded is not None:
            sharded.mark(self._state)
        self.names = names = Names(module)
        self._keys = {names.name(key): key for key in self._state}
        self.items = {name: self._state[key] for name, key in self._keys.items()}
        """The entries of its state dict."""
        found = metrics.outermost(names.modules.items()) if metrics.are_in_use() else {}
        self._metrics = _by_running_name(found)
        self._tuners = _by_running_name(adalora.tuners(names.modules))

    def _unwrapped(self) -> contextlib.AbstractContextManager[torch.nn.Module]:
        return contextlib.nullcontext(self._module) if self._sharded is None else self._sharded.unwrapped()

    def branch(self, only: Callable[[str], bool] | None = None) -> LiveBranch:
        """With `only`, the other entries are neither saved nor restored."""
        items = self.items if only is None else {name: item for name, item in self.items.items() if only(name)}
        versions = containers.metadata_attrs(self._state).get("_metadata", {})
        live = LiveBranch(
            "ordered",
            items,
            Role.MODEL,
            attrs={"_metadata": {self.names.name(key): row for key, row in versions.items()}},
            load=functools.partial(self._load, load_hooks.Plan(), ()),
            has_fixed_keys=True,
            owner=self._module,
            names_on_meta=lambda: _names_on_meta(self._module),
        )
        values = {name: PerRank(metrics.read(metric)) for name, metric in self._metrics.items()}
        scores = {name: adalora.read(tuner) for name, tuner in self._tuners.items()}
        for_restore = functools.partial(self._for_restore, live)
        return dataclasses.replace(live, items=items | values | scores, for_restore=for_restore)

    @functools.cached_property
    def _any_shape(self) -> frozenset[str]:
        # Quantization observers resize their buffers as they load.
        modules = self.names.modules.items()
        observers = {path for path, child in modules if type(child).__module__.startswith("torch.ao.quantization")}
        return frozenset(
            name
            for name, item in self.items.items()
            if name.endswith(private.EXTRA_STATE_SUFFIX)
            or name.rpartition(".")[0] in observers
            or torch.nn.parameter.is_lazy(item)
            or bnb.is_settings(name)
        )

    @functools.cached_property
    def _quantized(self) -> list[bnb.Layer]:
        return bnb.quantized_layers(self.names.modules.items(), self.items)

    def _for_restore(self, live: LiveBranch, context: MatchContext, name: str | None) -> LiveBranch:
        prefix, plan = prefix_of(name), load_hooks.Plan()
        if (stored := context.stored.branches.get(name)) is not None:
            left_out = {*(scale for layer in self._quantized for scale in layer.scales), *running.keys_in(stored)}
            left_out.update(self.items.keys() - live.items.keys() - stored.items.keys())
            planner = load_hooks.Planner(self.names, self.items, live.attrs["_metadata"], stored, prefix, context)
            plan = planner.plan(self._any_shape, left_out)
        for layer in self._quantized:
            if layer.weight in live.items and not layer.check(self.items, prefix, context):
                plan.settled.update((layer.weight, *layer.scales))
        for key in self._any_shape.intersection(live.items).difference(plan.settled):
            if type(node := context.stored.leaves.get(prefix + key)) is Array and torch.is_tensor(self.items[key]):
                plan.handed[key] = context.plan_build(prefix + key, tensors.as_torch(node), None)
                plan.settled.add(key)
        set_values = [metrics.plan(metric, prefix + key, context) for key, metric in self._metrics.items()]
        is_of_a_model = stored is not None and "_metadata" in stored.attrs  # An adapter's folder is not.
        for key, tuner in self._tuners.items():
            set_values.append(adalora.plan(tuner, prefix + key, context, is_expected=is_of_a_model))
        return dataclasses.replace(
            live,
            items={key: item for key, item in live.items.items() if key not in plan.settled},
            load=functools.partial(self._load, plan, set_values),
            any_shape=self._any_shape,
            read_into_copies=frozenset(plan.copied),
            backup=ModuleBackup(self._module, is_quantized=bool(self._quantized)) if plan.may_raise else None,
        )

    def _load(
        self, plan: load_hooks.Plan, set_values: Sequence[Callable[[], None]], items: Items, stored_attrs: Attrs
    ) -> None:
        """An entry that is not among the items keeps its value."""
        for name, item in items.items():
            if item is not (own := self.items[name]) and torch.is_tensor(item) and name not in self._any_shape:
                _resize(own, item)
        for name in plan.to_allocate:
            tensors.swap_in(self.items[name], torch.empty_like(self.items[name], device="cpu"))
        entries = self.items | items | {name: make() for name, make in plan.handed.items()}
        left_out = plan.withheld.union(*(layer.scales for layer in self._quantized))
        state = collections.OrderedDict(
            (self._keys.get(name) or self.names.key(name), load_hooks.detached(entry) if name in plan.hooked else entry)
            for name, entry in entries.items()
            if name not in left_out
        )
        private.set_module_versions(state, self._versions(stored_attrs.get("_metadata", {}), plan))
        with self._unwrapped() as module, marked.taking_shards(module, state):
            module.load_state_dict(state, **{} if plan.is_strict else {"strict": False})
        if self._sharded is not None:
            self._sharded.note_loaded()
        for name in plan.hooked:
            master_weights.update(self.items.get(name))
        master_weights.update_engine(self._module)
        for layer in self._quantized:
            if layer.weight in items:
                layer.take_scales(entries)
        for set_value in set_values:
            set_value()

    def _versions(self, stored: Mapping[str, Any], plan: load_hooks.Plan) -> dict[str, Any]:
        """Many formats have no place for versions. Entries that fit a module as they are count as of its own."""
        versions = {}
        for key, own in private.module_versions(self._state).items():
            name = self.names.name(key)
            versions[key] = stored.get(name, {} if name in plan.of_stored_version else own)
        return versions


def _by_running_name(modules: Mapping[str, torch.nn.Module]) -> dict[str, torch.nn.Module]:
    return {dotted(path) + running.KEY: module for path, module in modules.items()}


def _resize(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """The tensor keeps its identity, since an optimizer may hold it."""
    if (tensor.shape, tensor.dtype) != (like.shape, like.dtype):
        tensor.grad, tensor.data = None, torch.empty_like(like, device=tensor.device)


def _state_dict(module: torch.nn.Module) -> dict[str, Any]:
    """With the parameters themselves and not detached views, since those on `meta` are filled by swapping them."""
    takes_keep_vars = {"keep_vars", "kwargs"} & set(inspect.signature(module.state_dict).parameters)
    with torch.no_grad():
        return (
            module.state_dict(keep_vars=True) if takes_keep_vars else placeholders.put_back(module.state_dict(), module)
        )


def _names_on_meta(module: torch.nn.Module) -> list[str]:
    named = (*module.named_parameters(), *module.named_buffers())
    return [without_wrappers(name) for name, tensor in named if tensor.is_meta]
