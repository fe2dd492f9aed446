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
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import statekeep as sk
from support import assert_same

BEST = sk.Keep(best=1, metric="loss")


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

    partial = DTensor.from_local(torch.ones(24, 8), line, [Partial()])
    for call in (save, restore):
        with pytest.raises(sk.UnsupportedValueError, match="The entry 0 is a DTensor with a pending reduction"):
            call({0: partial}, folder / "whole")
    save({0: partial.redistribute(line, [by2])}, folder / "summed")
    assert_same(sk.load(folder / "summed"), {0: torch.full((24, 8), 4.0)})


def over_tensor_parallel(folder, *widths):
    """FSDP2 cuts again what tensor parallelism has cut. On six ranks, `distribute_tensor` would cut otherwise."""
    grid = init_device_mesh("cpu", (SIZE // 2, 2), mesh_dim_names=("data", "tensor"))

    def make(seed, is_cut):
        torch.manual_seed(seed)
        model = nn.ModuleList(nn.Sequential(nn.Linear(3, int(n)), nn.Linear(int(n), 3)) for n in widths)
        if is_cut:
            parallelize_module(model, grid["tensor"], {"*.0": ColwiseParallel(), "*.1": RowwiseParallel()})
            for pair in model:
                fully_shard(pair, mesh=grid["data"])
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1)}

    def step(state):
        for parameter in state["model"].parameters():
            parameter.grad = parameter.detach().clone()
        state["optimizer"].step()
        return state

    def tensors(state):
        slots = (each["exp_avg"] for each in state["optimizer"].state.values())
        return [each.detach() for each in (*state["model"].parameters(), *slots)]

    cut, plain = step(make(0, True)), step(make(0, False))
    save(cut, folder / "grid")
    sk.restore(alone := make(1, False), folder / "grid")
    torch.testing.assert_close(tensors(alone), tensors(plain))
    restore(again := make(1, True), folder / "grid")
    assert_same(*([each.to_local() for each in tensors(state)] for state in (again, cut)))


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
        save({"gap": sk.Shard(np.zeros(1), shape=(SIZE + 1,), start=(RANK,))}, folder / "bad")
    with pytest.raises(sk.MismatchError, match="overlap"):
        save({"overlap": sk.Shard(np.zeros(2), shape=(SIZE + 1,), start=(RANK,))}, folder / "bad")
    with pytest.raises(sk.MismatchError, match="both"):  # The sizes add up.
        save({"both": sk.Shard(np.zeros(2), shape=(2 * SIZE,), flat_start=RANK)}, folder / "bad")
    with pytest.raises(sk.MismatchError, match="gap"):
        sk.Run(folder / "bad", {"gap": sk.Shard(np.zeros(1), shape=(9,), start=(RANK,))}, group=WORLD).__enter__()

    state = trained(CutLinear(whole := torch.rand(7, 5, generator=torch.manual_seed(0)), 0), 0)
    with sk.Run(folder / "reported", state, keep=BEST, group=WORLD) as run:
        for _ in run.steps(1):
            run.report(loss=1.0)
            state["model"].weight.data += 1
    assert_same(sk.load(sk.Run(folder / "reported", keep=BEST).best)["model"]["weight"], whole)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied = nn.Linear(5, 5), nn.Linear(5, 5)
        self.tied.weight = self.first.weight
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7)), nn.Sequential(nn.Linear(7, 5))])
        self.last = nn.Linear(5, 5)
        self.register_buffer("scale", torch.rand(5))

    def forward(self, x):
        return self.last(self.blocks[1](self.blocks[0](self.tied(self.first(x * self.scale)))))


def build(layout, seed=0):
    torch.manual_seed(seed)
    model, words, make = Net(), layout.split("-"), torch.optim.AdamW
    if "frozen" in words:
        model.blocks[0].requires_grad_(False)
    if "fsdp1" in words:
        options = {"use_orig_params": "orig" in words, "device_id": torch.device("cpu")}
        if "recomputed" in words:
            model.blocks[0] = checkpoint_wrapper(model.blocks[0])
        if "ignoring" in words:
            options["ignored_states"] = [model.blocks[0][1]]
        if "mesh" in words:
            options["device_mesh"] = init_device_mesh("cpu", (SIZE,))
        if "hybrid" in words:
            options["device_mesh"] = init_device_mesh("cpu", (2, SIZE // 2), mesh_dim_names=("replicas", "shards"))
        if "mixed" in words:
            options["mixed_precision"] = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
        strategies = {"hybrid": "HYBRID_SHARD", "kept": "SHARD_GRAD_OP", "whole": "NO_SHARD"}
        strategy = ShardingStrategy[next((strategies[word] for word in words if word in strategies), "FULL_SHARD")]
        model = FSDP(model, sharding_strategy=strategy, auto_wrap_policy=ModuleWrapPolicy([nn.Sequential]), **options)
    if layout == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (SIZE,)))
    if "zero" in words:
        make = functools.partial(
            ZeroRedundancyOptimizer, optimizer_class=make, parameters_as_bucket_view="views" in words
        )
    groups = [{"params": list(model.parameters())}]
    if "groups" in words:
        biases = [each for name, each in model.named_parameters() if name.endswith("bias")]
        rest = [each for name, each in model.named_parameters() if not name.endswith("bias")]
        groups = [{"params": rest}, {"params": biases, "weight_decay": 0.3 * (seed == 0), "lr": 0.05}]
    if "few" in words:  # Some ranks of ZeRO get none.
        groups = [{"params": [next(model.parameters())]}]
    return {"model": model, "optimizer": make(groups, lr=0.1 if seed == 0 else 0.5)}


def batch(step):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(step))


def learn(state, *steps):
    """Every rank has the same batch, so that any layout follows the plain model."""
    for step in steps:
        state["model"](batch(step)).float().square().mean().backward()
        state["optimizer"].step()
        state["model"].zero_grad()
    return state


def weights(state):
    found = state["model"].state_dict()
    return {name: (each.full_tensor() if isinstance(each, DTensor) else each).clone() for name, each in found.items()}


def relay(folder, source, *layouts):
    """Each layout takes up the last one's save, and must step as the plain model does. It then saves, and so on."""
    same = "-".join(word for word in layouts[0].split("-") if word in ("frozen", "groups", "few"))
    if source == "new":
        save(learn(build(same), 0), folder / source)
    done = int(sk.load(folder / source)["optimizer"]["state"][0]["step"])
    plain = learn(build(same), *range(done))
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
        alone = build(same, seed=1)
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
        if "zero" in layout:
            state["model"] = nn.parallel.DistributedDataParallel(state["model"])
        with sk.Run(folder / layout / name, state, every=2, group=WORLD) as run:
            for step in run.steps(steps):
                learn(state, step * SIZE + RANK)
                state["scheduler"].step()
        return weights(state)

    for layout in layouts:
        launch(layout, "broken", 2, seed=0)
        assert_same(launch(layout, "broken", 4, seed=1), launch(layout, "whole", 4, seed=0))


def gains_groups(folder, *layouts):
    """One group is added inside a loop, and one between two loops."""

    def launch(layout, name, steps):
        state = build(layout)
        parameters, add = list(state["model"].parameters()), state["optimizer"].add_param_group
        with sk.Run(folder / "groups" / layout / name, state, every=2, group=WORLD) as run:
            for step in run.steps(2):
                if step == 1:
                    add({"params": parameters[1:5], "lr": 0.01})
                learn(state, step)
            add({"params": parameters[5:], "lr": 0.02})
            for step in run.steps(steps):
                learn(state, step)
        return weights(state)

    for layout in layouts:
        launch(layout, "broken", 4)
        assert_same(launch(layout, "broken", 6), launch(layout, "whole", 6))


def pending(folder, *layouts):
    """A run that ends in the middle of an accumulation."""

    def launch(layout, name, steps, is_synced=True):
        state = build(layout)
        with sk.Run(folder / "pending" / layout / name, state, every=100, group=WORLD) as run:
            for step in run.steps(steps):
                with contextlib.nullcontext() if is_synced or step % 2 else state["model"].no_sync():
                    state["model"](batch(step * SIZE + RANK)).square().mean().backward()
                if step % 2:
                    state["optimizer"].step()
                    state["optimizer"].zero_grad()
        return state

    for layout in layouts:
        launch(layout, "broken", 3)
        assert_same(weights(launch(layout, "broken", 6)), weights(launch(layout, "whole", 6)))
        with pytest.warns(sk.CheckpointWarning, match="gradients"):
            launch(layout, "unreduced", 3, is_synced=False)
        launch(layout, "unreduced", 4, is_synced=False)


def reported(folder, *layouts):
    """The step of a metric shows the weights that it was measured on, although the item trains on."""
    for layout in layouts:
        state, path = build(layout), folder / "reported" / layout
        with sk.Run(path, state, keep=BEST, group=WORLD) as run:
            for step in run.steps(2):
                expected = weights(state)
                run.report(loss=-step)
                learn(state, step)
        stored = sk.load(sk.Run(path, keep=BEST).best)["model"]
        assert_same(sorted(stored.items()), sorted(expected.items()))


def without_the_model(folder, *layouts):
    """The optimizer's file is one that PyTorch's plain optimizer takes as it is."""
    plain = learn(build("plain"), 0)["optimizer"].state_dict()
    for layout in layouts:
        old, new, path = learn(build(layout), 0), build(layout, seed=1), folder / "apart" / layout
        for key, value in old.items():
            save(value, path / key)
            restore(new[key], path / key)
        stored = sk.load(path / "optimizer")
        torch.testing.assert_close(stored["state"], plain["state"], atol=1e-4, rtol=1e-4, msg=layout)
        assert stored["param_groups"] == plain["param_groups"]
        assert_same(weights(learn(new, 1)), weights(learn(old, 1)))


def own_state_dicts(folder, *layouts):
    """What FSDP1's own functions give: `ShardedTensor`s, or `DTensor`s if it has a mesh."""

    def state_dicts(state):
        FSDP.set_state_dict_type(state["model"], StateDictType.SHARDED_STATE_DICT)
        return {"model": state["model"].state_dict(), "optimizer": FSDP.optim_state_dict(*state.values())}

    plain = learn(build("plain"), 0)
    for layout in layouts:
        old, new = learn(build(layout), 0), learn(build(layout, seed=1), 9)
        save(state_dicts(old), path := folder / "own" / layout)
        stored = sk.load(path)
        torch.testing.assert_close(dict(stored["model"]), weights(plain), atol=1e-4, rtol=1e-4)
        slots = {name: plain["optimizer"].state[each] for name, each in plain["model"].named_parameters()}
        torch.testing.assert_close(stored["optimizer"]["state"], slots, atol=1e-4, rtol=1e-4)
        restore(target := state_dicts(new), path)
        new["model"].load_state_dict(target["model"])
        new["optimizer"].load_state_dict(FSDP.optim_state_dict_to_load(*new.values(), target["optimizer"]))
        assert_same(*([each.detach() for each in learn(state, 1)["model"].parameters()] for state in (new, old)))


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
    dist.barrier()
    again = build("zero", seed=1)["optimizer"]
    sk.restore({"optimizer": again}, folder / "fsdp1-orig0.safetensors")
    assert_same(*([each.optim.state[key] for key in each.optim.param_groups[0]["params"]] for each in (again, zero)))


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
    warnings.filterwarnings("ignore", "The run has spent")  # It saves far more often than it trains.
    for job in sys.argv[2:]:
        name, *arguments = job.split()
        globals()[name](Path(sys.argv[1]), *arguments)
    dist.barrier()
    dist.destroy_process_group()
