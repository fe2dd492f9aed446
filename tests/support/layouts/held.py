"""One rank's part of the state, as PyTorch's own wrappers cut it.

The model goes into them with each element's index as its value. So a rank's tensors say which elements it holds.
"""

import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support import assert_same
from support.layouts import whole as wholes

_GRIDS = {"hybrid": ("replicas", "shards"), "fsdp and tensor": ("data", "tensor")}


@functools.cache
def _mesh(ranks, names):
    """Every process must ask for the same ones in the same order, even if it is not in them."""
    grid = torch.tensor(ranks)
    return DeviceMesh("cpu", grid.reshape(2, -1) if names else grid, mesh_dim_names=names)


@functools.cache
def _group(size):
    return dist.new_group(list(range(size)))


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def held(program, layout, whole, *, is_filled, is_unique=lambda name: False):
    """Every process must call this. It gives None to those that the layout leaves idle."""
    meshes = {stage: _mesh(stage.ranks, _GRIDS.get(stage.kind)) for stage in layout.stages}
    group, stage = _group(layout.size), layout.stage_of(dist.get_rank())
    return stage and Held(program, layout, whole, meshes[stage], group, is_filled, is_unique)


class Held:
    """With `is_filled` it has the values of `whole`, plus the rank's number in the entries that are `is_unique`."""

    def __init__(self, program, layout, whole, mesh, group, is_filled, is_unique):
        self._program, self._whole, self._is_unique, self.group = program, whole, is_unique, group
        self.stage = stage = layout.stage_of(dist.get_rank())
        self.model = model = _numbered_part(whole.model, stage)
        wrapped = _wrap(model, stage, mesh)
        self._indices = {name: local(each).long().clone() for name, each in model.state_dict().items()}
        for name, tensor in model.state_dict().items():
            local(tensor).copy_(self._cut(name, whole.tensors[name]) if is_filled else torch.tensor(-1))

        self._parameters = wholes.trained_parameters(program, model)
        self._used_groups = {wholes.group_of(program, name) for name in self._parameters}
        self._groups = [name for name in whole.groups if name in self._used_groups or layout.keeps_empty_groups]
        self._groups = self._groups[:: -1 if layout.reverses_groups else 1]
        self.optimizer = self.scheduler = None
        if self._parameters:
            scale = 1 if is_filled else 0.5
            make = functools.partial(_zero, mesh) if stage.kind == "zero" else None
            self.optimizer = wholes.new_optimizer(program, self._parameters, self._groups, scale, make)
            self._inner = self.optimizer.optim if make else self.optimizer
            in_groups = {each for group in self._inner.param_groups for each in group["params"]}
            self._parameters = {name: each for name, each in self._parameters.items() if each in in_groups}
            self.scheduler = wholes.new_scheduler(program, self.optimizer, self._groups, scale)
            if is_filled:
                wholes.advance(self.scheduler, program.steps)
                self._fill_slots()

        def kept(items):
            return {key: item for key, item in items.items() if item is not None or layout.has_placeholders}

        layers = kept({name: getattr(model, name, None) for name in program.layers})
        self.state = {"model": layers if program.by_layer else wrapped, **kept({"optimizer": self.optimizer})}
        self.state |= kept({"scheduler": self.scheduler}) if program.scheduler else {}
        self._objects = self._objects_now()

    def _objects_now(self):
        return {**self.state, **(self.state["model"] if self._program.by_layer else {})}

    def _cut(self, name, tensor, rank=None):
        part = tensor.flatten()[self._indices[name]] if tensor.dim() else tensor.clone()
        return part + (dist.get_rank() if rank is None else rank) if self._is_unique(name) and part.dim() else part

    def _fill_slots(self):
        for name, parameter in self._parameters.items():
            for key, slot in self._whole.slots[name].items():
                own = self._inner.state[parameter][key] = torch.zeros_like(parameter if slot.dim() else slot)
                local(own).copy_(self._cut(name, slot))

    def contents(self):
        """A copy of all that a restore may change."""
        return copy.deepcopy(
            {
                "tensors": {name: local(each) for name, each in self.model.state_dict().items()},
                "slots": self._slots(),
                "settings": self.optimizer and wholes.settings_of(self.optimizer, self._groups),
                "scheduler": self.scheduler and self.scheduler.state_dict(),
            }
        )

    def _slots(self):
        found = {name: self._inner.state.get(each, {}) for name, each in self._parameters.items()}
        return {name: {key: local(slots[key]) for key in sorted(slots)} for name, slots in found.items()}

    def check(self, saver_of=lambda name: None):
        """Against the unsharded state. `saver_of` names the rank whose unique values are due, if not this one."""
        whole, found = self._whole, self.contents()
        assert self._objects_now() == self._objects, f"the state holds other objects: {self.state}"
        for name, tensor in found["tensors"].items():
            assert_same(tensor, self._cut(name, whole.tensors[name], saver_of(name)), name)
        for name, slots in found["slots"].items():
            assert_same(slots, {key: self._cut(name, slot) for key, slot in sorted(whole.slots[name].items())}, name)
        for step, settings in enumerate(whole.settings if self.optimizer else ()):
            own = wholes.settings_of(self.optimizer, self._groups)
            for group in self._used_groups:
                assert own[group] == settings[group], f"{group}, {step} steps on: {own[group]}, {settings[group]}"
            wholes.advance(self.scheduler, 1)


def _zero(mesh, groups, cls, **options):
    return ZeroRedundancyOptimizer(groups, cls, mesh.get_group(), **options)


def _numbered_part(whole_model, stage):
    model = copy.deepcopy(whole_model)
    for tensor in model.state_dict().values():
        tensor.copy_(torch.arange(tensor.numel()).reshape(tensor.shape))
    for name, layer in list(model.named_children()):
        if name not in stage.layers:
            delattr(model, name)
        elif "experts" in stage.kind:
            for number in list(getattr(layer, "experts", ())):
                if stage.ranks[int(number) % len(stage.ranks)] != dist.get_rank():
                    del layer.experts[number]
    return model


def _wrap(model, stage, mesh):
    if stage.kind == "ddp" and any(each.requires_grad for each in model.parameters()):
        return nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group())
    if "tensor" in stage.kind:
        for block in (layer for layer in model if isinstance(layer, wholes.Block)):
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["tensor"] if mesh.ndim > 1 else mesh, plan)
    if "fsdp" in stage.kind or stage.kind == "hybrid":
        experts = {each for name, each in model.named_parameters() if "experts" in name and "experts" in stage.kind}
        fully_shard(model, mesh=mesh["data"] if "tensor" in stage.kind else mesh, ignored_params=experts)
    return model
