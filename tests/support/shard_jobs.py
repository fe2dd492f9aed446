"""Programs that each rank of a job runs, for what is cut in other ways than a plain `DTensor`."""

import contextlib
import copy
import functools
import itertools
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import statekeep as sk
from support import assert_same


@contextlib.contextmanager
def nothing_gathered():
    names = [name for name in ("all_gather_into_tensor", "all_gather_single", "all_gather") if hasattr(dist, name)]
    with contextlib.ExitStack() as stack:
        refuse = {"side_effect": AssertionError("gathered")}
        for name in names:
            stack.enter_context(mock.patch.object(dist, name, **refuse))
        stack.enter_context(mock.patch.object(ZeroRedundancyOptimizer, "consolidate_state_dict", **refuse))
        yield


def save(state, path):
    with nothing_gathered():
        sk.save(state, path, group=WORLD)


def restore(state, path):
    with nothing_gathered():
        sk.restore(state, path, group=WORLD)


def strided(folder):
    cut = functools.partial(distribute_tensor, src_data_rank=None)
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    by2, by3, columns = (_StridedShard(dim, split_factor=factor) for dim, factor in ((0, 2), (0, 3), (1, 2)))
    layouts = [(line, [each]) for each in (by2, by3, columns)]
    pairs = [by2, Shard(0)], [Shard(0), by2], [by3, columns], [Replicate(), by3], [Shard(1), by2]
    layouts += [(grid, pair) for pair in pairs]
    cases = dict(enumerate(itertools.product([(24, 8), (13, 5), (3, 2)], layouts)))
    wholes = {n: torch.arange(1.0, 1 + rows * width).view(rows, width) for n, ((rows, width), _) in cases.items()}
    state = {n: cut(wholes[n].clone(), *layout) for n, (_, layout) in cases.items()}
    save(state, folder / "strided")
    assert_same(sk.load(folder / "strided"), wholes)
    save(wholes, folder / "whole")
    for source in ("strided", "whole"):
        targets = {n: cut(torch.zeros(shape), *layout) for n, (shape, layout) in cases.items()}
        restore(targets, folder / source)
        for n, target in targets.items():
            assert torch.equal(target.to_local(), state[n].to_local()), cases[n]
            assert torch.equal(target.full_tensor(), wholes[n]), cases[n]

    for placements in ([by2, by2], [by3, Shard(0)]):
        with pytest.raises(sk.UnsupportedValueError, match="The entry 0 is a DTensor placed as"):
            restore({0: cut(torch.zeros(24, 8), grid, placements)}, folder / "whole")


def sharded_tensors(folder):
    def cut(whole, axis):
        spec = ChunkShardingSpec(axis, [f"rank:{rank}/cpu" for rank in (0, 2, 0, 1)])
        tensor = sharded_tensor.empty(spec, whole.shape)
        for each in tensor.local_shards():
            each.tensor.copy_(part_of(whole, each.metadata))
        return tensor

    def part_of(whole, place):
        return whole[tuple(slice(a, a + n) for a, n in zip(place.shard_offsets, place.shard_sizes, strict=True))]

    whole = torch.arange(56.0).view(7, 8)
    save({"w": cut(whole, 0)}, folder / "boxes")
    assert_same(sk.load(folder / "boxes"), {"w": whole})
    restore({"w": (target := cut(torch.zeros(7, 8), 1))}, folder / "boxes")
    assert len(target.local_shards()) == [2, 1, 1, 0][RANK]
    assert all(torch.equal(each.tensor, part_of(whole, each.metadata)) for each in target.local_shards())


class CutLinear(nn.Module):
    """Its weight is some rows, or some columns, of a larger one."""

    def __init__(self, whole, axis):
        super().__init__()
        parts = torch.tensor_split(whole, SIZE, axis)
        start = [sum(part.shape[axis] for part in parts[:RANK]) * (each == axis) for each in range(2)]
        self.weight, self.place = nn.Parameter(parts[RANK].clone()), {"shape": whole.shape, "start": start}
        self.register_state_dict_post_hook(mark_weight)


def mark_weight(module, state, prefix, _):
    state[prefix + "weight"] = sk.Shard(state[prefix + "weight"], **module.place)


def by_hand(folder):
    def trained(model, steps):
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for _ in range(steps):
            model.weight.sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return {"optimizer": optimizer, "model": model}

    def assert_is_a_part(cut, plain, axis):
        def part(whole):
            return torch.tensor_split(whole, SIZE, axis)[RANK]

        torch.testing.assert_close(cut["model"].weight, part(plain["model"].weight))
        (own,), (whole,) = cut["optimizer"].state.values(), plain["optimizer"].state.values()
        torch.testing.assert_close(own, {key: part(slot) if slot.ndim else slot for key, slot in whole.items()})

    torch.manual_seed(0)
    layer = nn.Linear(5, 7, bias=False)
    rows, plain = trained(CutLinear(layer.weight.detach(), 0), 2), trained(layer, 2)
    save(rows, folder / "rows")
    columns = trained(CutLinear(torch.zeros(7, 5), 1), 0)
    restore(columns, folder / "rows")
    assert_is_a_part(columns, plain, 1)

    without_a_group = trained(CutLinear(torch.zeros(7, 5), 1), 0)
    sk.restore(without_a_group, folder / "rows")
    assert_is_a_part(without_a_group, plain, 1)

    mark = sk.Shard(columns["model"].weight, **columns["model"].place)
    save({"optimizer": columns["optimizer"], "model": {"weight": mark}}, folder / "columns")
    alone = trained(nn.Linear(5, 7, bias=False), 0)
    sk.restore(alone, folder / "columns")
    torch.testing.assert_close(alone["optimizer"].state_dict()["state"], plain["optimizer"].state_dict()["state"])
    used = trained(CutLinear(torch.zeros(7, 5), 0), 1)
    restore(used, folder / "columns")
    assert_is_a_part(used, plain, 0)

    whole, edges = np.arange(60).reshape(3, 4, 5), [0, 7, *[7] * (SIZE - 3), 53, 60]
    low, high = edges[RANK : RANK + 2]
    for launch in range(2):
        state = {"flat": sk.Shard(whole.ravel()[low:high] * (launch == 0), shape=whole.shape, flat_start=low)}
        with sk.Run(folder / "run", state, every=1, group=WORLD) as run:
            for _ in run.steps(2 + launch):
                state["flat"].value += 1
    assert_same(sk.load(sk.Run(folder / "run").latest)["flat"], whole + 3)
    with pytest.raises(sk.CheckpointError, match="gap"):
        save({"gap": sk.Shard(np.zeros(1), shape=(SIZE + 1,), start=(RANK,))}, folder / "gap")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied = nn.Linear(5, 5), nn.Linear(5, 5)
        self.tied.weight = self.first.weight
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7)), nn.Sequential(nn.Linear(7, 1))])
        self.register_buffer("scale", torch.rand(5))

    def forward(self, x):
        return self.blocks[1](self.blocks[0](self.tied(self.first(x * self.scale))))


def build(layout, seed=0):
    torch.manual_seed(seed)
    model, words, make = Net(), layout.split("-"), torch.optim.AdamW
    if "fsdp1" in words:
        options = {"use_orig_params": "orig" in words, "device_id": torch.device("cpu")}
        if "hybrid" in words:
            options["device_mesh"] = init_device_mesh("cpu", (2, SIZE // 2), mesh_dim_names=("replicas", "shards"))
        if "mixed" in words:
            options["mixed_precision"] = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
        strategies = {"hybrid": "HYBRID_SHARD", "kept": "SHARD_GRAD_OP", "whole": "NO_SHARD"}
        strategy = ShardingStrategy[next((strategies[word] for word in words if word in strategies), "FULL_SHARD")]
        model = FSDP(model, sharding_strategy=strategy, auto_wrap_policy=ModuleWrapPolicy([nn.Sequential]), **options)
    if layout == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (SIZE,)))
    if layout == "zero":
        make = functools.partial(ZeroRedundancyOptimizer, optimizer_class=make)
    return {"model": model, "optimizer": make(model.parameters(), lr=0.1 if seed == 0 else 0.5)}


def batch(step):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(step))


def learn(state, *steps):
    """Every rank has the same batch, so that any layout follows the plain model."""
    for step in steps:
        state["model"](batch(step)).float().square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return state


def weights(state):
    found = state["model"].state_dict()
    return {name: (each.full_tensor() if isinstance(each, DTensor) else each).clone() for name, each in found.items()}


def relay(folder, source, *layouts):
    """Each layout takes up the last one's save, and must step as the plain model does. It then saves, and so on."""
    if source == "new":
        save(learn(build("plain"), 0), folder / source)
    done = int(sk.load(folder / source)["optimizer"]["state"][0]["step"])
    plain = learn(build("plain"), *range(done))
    for number, layout in enumerate(layouts):
        state = build(layout, seed=1)
        if number % 3:
            learn(state, 99)
        if number % 3 == 2:
            state["model"](batch(0))  # This leaves a gathered copy of the weights behind.
            if layout == "fsdp2":
                state["model"].reshard()
        restore(state, folder / source)
        learn(state, done), learn(plain, done)
        done, source = done + 1, f"{layout}{SIZE}"
        torch.testing.assert_close(weights(state), weights(plain), atol=1e-4, rtol=1e-4, msg=layout)
        save(state, folder / source)
        alone = build("plain", seed=1)
        sk.restore(alone, folder / source)
        assert_same(weights(alone), {name: weights(state)[name] for name in weights(alone)})
        got, expected = (each["optimizer"].state_dict() for each in (alone, plain))
        torch.testing.assert_close(got["state"], expected["state"], atol=1e-4, rtol=1e-4, msg=layout)
        assert got["param_groups"] == expected["param_groups"]
        assert len({id(slots["step"]) for slots in got["state"].values()}) == len(got["state"])


def resumes(folder, *layouts):
    def launch(layout, name, steps, seed):
        state = build(layout, seed)
        state["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(state["optimizer"], 0.9)
        if layout == "zero":
            state["model"] = nn.parallel.DistributedDataParallel(state["model"])
        with sk.Run(folder / layout / name, state, every=2, group=WORLD) as run:
            for step in run.steps(steps):
                learn(state, step * SIZE + RANK)
                state["scheduler"].step()
        return weights(state)

    for layout in layouts:
        launch(layout, "broken", 2, seed=0)
        assert_same(launch(layout, "broken", 4, seed=1), launch(layout, "whole", 4, seed=0))


def as_each_rank_has_it(folder):
    """With no group, a model is gathered. Then, or under `PerRank`, an optimizer is saved as this rank's own."""
    for layout in ("fsdp1", "fsdp1-orig"):
        old, in_file, marked = learn(build(layout), RANK), build(layout, seed=1), build(layout, seed=1)
        sk.save(old, path := folder / f"{layout}{RANK}.safetensors")
        assert_same(dict(sk.load(path)["model"]), weights(old))
        sk.restore(in_file, path)
        save({**old, "optimizer": sk.PerRank(old["optimizer"])}, folder / f"{layout}-marked")
        restore({**marked, "optimizer": sk.PerRank(marked["optimizer"])}, folder / f"{layout}-marked")
        expected = weights(learn(old, 5))
        assert_same([weights(learn(each, 5)) for each in (in_file, marked)], [expected] * 2)

    hooked = build("fsdp1")["model"]
    hooked.module.first.register_state_dict_post_hook(transpose_weight)
    sk.save({"model": hooked}, folder / "hooked", group=WORLD)
    assert_same(sk.load(folder / "hooked")["model"]["first.transposed"], weights(build("plain"))["first.weight"].T)

    zero = learn(build("zero"), 0)["optimizer"]
    with pytest.raises(sk.UnsupportedValueError, match="optimizer is a ZeroRedundancyOptimizer.*consolidate"):
        sk.save({"optimizer": zero}, path)
    zero.consolidate_state_dict(to=0)
    if RANK == 0:
        sk.save({"optimizer": zero}, path)
        assert_same(sk.load(path)["optimizer"]["state"], copy.deepcopy(zero.state_dict()["state"]))


def transpose_weight(module, state, prefix, _):
    state[prefix + "transposed"] = state[prefix + "weight"].T.clone()


def steps_that_differ(folder):
    plain = learn(build("plain"), 0)
    for parameter in plain["model"].parameters():
        plain["optimizer"].state[parameter]["step"] += parameter.ndim
    save(plain, folder / "uneven")
    with pytest.warns(sk.CheckpointWarning, match="one step for parameters that differ"):
        restore(build("fsdp1-whole"), folder / "uneven")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    RANK, SIZE, WORLD = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", sk.CheckpointWarning)
    for job in sys.argv[2:]:
        name, *arguments = job.split()
        globals()[name](Path(sys.argv[1]), *arguments)
    dist.barrier()
    dist.destroy_process_group()
