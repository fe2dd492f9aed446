"""Programs that each rank of a job runs: `python torch_jobs.py NAME FOLDER ...`."""

import contextlib
import os
import signal
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import statekeep as sk
from statekeep.native import data_file
from statekeep.storage.local import system
from support import assert_same, raw_bytes

if not hasattr(
    torch.cpu.Stream, "record_event"
):  # PyTorch 2.6's FSDP2 calls these, and only its GPU streams have them.
    torch.cpu.Stream.record_event = lambda *_: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda *_: None


def build(layout, seed=0):
    """The last layer has one row, so every rank but one holds an empty shard of it."""
    torch.manual_seed(seed)
    nn, size = torch.nn, dist.get_world_size()
    with torch.device("meta" if layout == "meta" else "cpu"):
        model = nn.Sequential(nn.Linear(7, 12), nn.ReLU(), nn.Linear(12, 5), nn.Dropout(0.2), nn.Linear(5, 1))
    mesh = init_device_mesh("cpu", (size,))
    if layout in ("tensor", "2d"):
        grid = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(model, grid["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh = grid["data"]
    if layout == "hybrid":
        mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("replicas", "shards"))
    if layout in ("fsdp", "2d", "hybrid", "meta"):
        fully_shard(model, mesh=mesh)
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), foreach=False)}


def learn(state, batch):
    state["model"](batch).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def gathered(state):
    def whole(tensor):
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()

    named = state["model"].named_parameters()
    slots = state["optimizer"].state
    return {
        n.removeprefix("module."): [whole(p), *(whole(slots[p][key]) for key in sorted(slots[p]))] for n, p in named
    }


def reshard(folder, source, *layouts):
    """Restore the save called `source` into each layout, check it, and save it again under the layout's name."""
    if source == "new":
        learn(state := build("fsdp"), torch.randn(4, 7))
        sk.save(state, folder / source, group=WORLD, compression=True)
        torch.save(gathered(state), folder / f"expected{RANK}.pt")
        with pytest.raises(sk.UnsupportedValueError, match="model/0.weight is sharded.*group="):
            sk.save(state, folder / "alone")
        with pytest.raises(sk.UnsupportedValueError, match="is sharded.*group="):
            sk.restore(state, folder / source)
        dist.barrier()
    for layout in layouts:
        sk.restore(state := build(layout, seed=1), folder / source, group=WORLD)
        assert_same(gathered(state), torch.load(folder / "expected0.pt"))
        sk.save(state, folder / f"{layout}{dist.get_world_size()}", group=WORLD, background=True).result()


def entries_by_rank(folder):
    files = [folder.glob(f"*-rank{rank}-*") for rank in range(dist.get_world_size())]
    return [sorted(name for file in own for name in sk.open(file).arrays) for own in files]


def rules(folder):
    mesh = init_device_mesh("cpu", (2,))
    values = torch.arange(4096 * 1024, dtype=torch.float32).view(4096, 1024)
    state = {
        "rows": distribute_tensor(values, mesh, [Shard(0)]),
        "copied": distribute_tensor(torch.ones(100), mesh, [Replicate()]),
        "plain": torch.ones(100),
        "own": sk.PerRank({"n": RANK, "t": torch.full((RANK + 1,), RANK)}),
        "generator": torch.Generator().manual_seed(RANK),
    }
    sk.save(state, folder / "spread", group=WORLD)
    assert entries_by_rank(folder / "spread") == [
        ["copied", "generator/0/state", "own/0/t", "rows"],
        ["generator/1/state", "own/1/t", "plain", "rows"],
    ]
    sk.save(state, folder / "one", group=WORLD, writers=[1])
    assert {"copied", "plain"} & set(entries_by_rank(folder / "one")[0]) == set()

    blocks, read_block = [], data_file.DataFile.read_block
    data_file.DataFile.read_block = lambda file, *args: (blocks.append(file.name), read_block(file, *args))
    state["own"].value["n"] = None
    state["generator"].manual_seed(9)
    sk.restore(state, folder / "spread", group=WORLD)
    assert [f"rank{RANK}" in name for name in blocks] == [True, True]
    assert (state["own"].value["n"], state["generator"].initial_seed()) == (RANK, RANK)
    assert sk.load(folder / "spread", group=WORLD)["own"].value["n"] == RANK

    if RANK == 0:
        sk.save({"local": 1}, folder / "local")
    with pytest.raises(sk.MismatchError, match="rank 1 differ.*PerRank"):
        sk.save({"t": torch.ones(RANK + 1)}, folder / "spread", group=WORLD)
    with pytest.raises(sk.UnsupportedValueError, match="bad is a builtins.object"):
        sk.save({"bad": object() if RANK else 0}, folder / "spread", group=WORLD)
    write_at = system.write_at
    system.write_at = (lambda *_: os.write(-1, b"")) if RANK else write_at
    with pytest.raises(OSError if RANK else sk.CheckpointError, match="Bad file" if RANK else "rank 1 failed"):
        sk.save(state, folder / "spread", group=WORLD)
    system.write_at = write_at
    dist.barrier()
    assert sk.verify(folder / "spread").arrays == 7
    assert len({name[-28:] for name in os.listdir(folder / "spread")}) == 2  # One save's files, and the manifest.


def train(folder, layout, stop="", damage=""):
    """`stop` is a signal, a rank and a step."""
    state = {**build(layout), "seen": sk.PerRank([])}
    torch.manual_seed(RANK)
    data = torch.arange(48.0)[:, None].expand(48, 7) / 48
    loader = torch.utils.data.DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data))
    if damage and RANK == 1:  # Only this rank sees it.
        check = data_file.DataFile.check
        data_file.DataFile.check = lambda file, name, block, digest: check(
            file, name, block, digest[damage in file.name :]
        )
    every = timedelta(hours=1 - RANK % 2, microseconds=1)  # So only the odd ranks find a save due.
    with warnings.catch_warnings(record=True) as caught, sk.Run(folder, state, every=every, timeout=60) as run:
        print(f"rank {RANK} starts at {run.step} with {[str(w.message) for w in caught]}\n", end="")
        for epoch in run.epochs(2):
            for batch in run.batches(loader):
                for _ in range(2):
                    if layout == "fsdp":
                        state["model"].set_requires_gradient_sync(run.step % 2 == 1)
                    state["model"](batch).square().mean().backward()
                if run.step % 2:
                    learn(state, batch)
                state["seen"].value.append(epoch * 48 + round(batch[0, 0].item() * 48))
                if stop and stop.split()[1:] == [str(RANK), str(run.step)]:
                    run.wait()
                    os.kill(os.getpid(), getattr(signal, stop.split()[0]))
    sk.save(state, f"{folder}.result", group=WORLD)
    raw_bytes.write(state, f"{folder}.rank{RANK}")


def diverge(folder):
    """Only the last rank's shard gets a NaN, and its own buffer has had one from the start."""
    weight = distribute_tensor(torch.zeros(4, 2), init_device_mesh("cpu", (2,)), [Shard(0)])
    state = {"weight": weight, "unset": sk.PerRank(torch.tensor([torch.nan if RANK else 0.0]))}
    run = sk.Run(folder, state, every=1, keep=sk.Keep(last=1), on_nan="raise")
    with pytest.raises(sk.CheckpointError, match="Step 3 holds NaN in weight, which"), run:
        for step in run.steps(9):
            if RANK and step == 2:
                weight.to_local()[0, 0] = torch.nan


def accumulate_into_zeros(folder):
    """Gradients that are zeroed in place, and that FSDP2 reduces at every backward pass, are pending all the same."""

    def job(name, crash_at=None):
        model = build("fsdp")["model"]
        state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.1, foreach=True)}
        with contextlib.suppress(KeyError), sk.Run(folder / name, state, every=1) as run:
            for step in run.steps(6):
                if step == crash_at:
                    raise KeyError
                model(torch.randn(2, 7)).square().sum().backward()
                if step % 2:
                    state["optimizer"].step()
                    state["optimizer"].zero_grad(set_to_none=False)
        return raw_bytes.of(state)

    job("broken", 3)
    assert job("broken") == job("whole")


def patches(folder):
    """Each step is a patch of the last, which may be cut otherwise."""
    for key in (None, bytes(32)):
        place, served = folder / ("encrypted" if key else "plain"), build("fsdp")["model"].bfloat16()
        for step, layout in enumerate(["fsdp", "fsdp", "tensor", "ddp", "fsdp", "fsdp"]):
            model = build(layout)["model"]
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.mul_(1 + step / 500)
            state = {"model": model, "own": sk.PerRank(torch.full((3,), RANK + step)), "loose": torch.ones(2) * RANK}
            options = {"dtype": "bfloat16", "encryption_key": key, "background": step % 2 == 1, "group": WORLD}
            if pending := sk.save(state, place / str(step), base=str(step - 1) if step else None, **options):
                pending.result()
            parameters = getattr(model, "module", model).named_parameters()
            whole = {
                name: (each.full_tensor() if isinstance(each, DTensor) else each).detach().bfloat16()
                for name, each in parameters
            }
            loose = {
                "loose": torch.zeros(2, dtype=torch.bfloat16),
                "own": sk.PerRank(torch.zeros(3, dtype=torch.int64)),
            }
            sk.restore(loose, place / str(step), exclude="model", decryption_key=key, group=WORLD)
            assert (loose["loose"].tolist(), loose["own"].value.tolist()) == ([RANK] * 2, [RANK + step] * 3)
            if step == 5:
                dist.barrier()
                if RANK == 0:
                    (place / "4").rename(place / "away")
                dist.barrier()
            sk.restore(served, place / str(step), root="model", decryption_key=key, group=WORLD)
            assert_same({name: each.full_tensor() for name, each in served.named_parameters()}, whole)
    with torch.no_grad():
        next(served.parameters()).to_local().add_(RANK)
    before = [each.to_local().clone() for each in served.parameters()]
    with pytest.raises(sk.CheckpointError, match="nothing was changed"):
        sk.restore(served, place / "5", root="model", decryption_key=key, group=WORLD)
    assert_same([each.to_local().detach() for each in served.parameters()], [each.detach() for each in before])
    with pytest.raises(sk.CheckpointError, match="Rank 1 has another encryption_key"):
        sk.save(state, folder / "mixed", encryption_key=bytes([RANK] * 32), group=WORLD)
    with pytest.raises(ValueError, match="encryption_key is not rank 0's"):
        sk.Run(folder / "run", {"w": torch.ones(1)}, encryption_key=bytes([RANK] * 32)).__enter__()
    with pytest.raises(sk.CheckpointError, match="Rank 1 has another base"):
        sk.save(state, folder / "plain" / "mixed", base=str(RANK), group=WORLD)


def main(name, folder, *args):
    global RANK, WORLD
    dist.init_process_group("gloo")
    RANK, WORLD = dist.get_rank(), dist.group.WORLD
    globals()[name](Path(folder), *args)


def spawned(rank, size, port, *args):
    """As a rank that no launcher watches, so that it outlives its peers."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    main(*args)


if __name__ == "__main__":
    main(*sys.argv[1:])
    dist.barrier()
    dist.destroy_process_group()
