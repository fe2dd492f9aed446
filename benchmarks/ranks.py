"""GPT-2 with AdamW, on two ranks: save it replicated and sharded, and restore into another sharding, beside DCP."""

import os
import sys

import common
import raw_disk
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import statekeep as sk
from support.servers import torchrun


def main():
    options = common.arguments(rounds=5)
    dist.init_process_group("gloo")
    mesh, world, path = init_device_mesh("cpu", (2,)), dist.group.WORLD, options.folder / "checkpoint"
    tensors = common.flat_tensors(common.gpt2_with_adamw(steps=1))
    rows, columns = (
        {name: distribute_tensor(t, mesh, [Shard(axis % t.ndim)]) if t.ndim else t for name, t in tensors.items()}
        for axis in (0, -1)
    )
    probe = columns["model.transformer.wte.weight"].to_local()
    expected = probe.clone()

    def timed(work, prepare=lambda _: None):
        if dist.get_rank() == 0:
            prepare(path)
        dist.barrier()
        return common.seconds(lambda: (dist.barrier(), work(), dist.barrier()))

    def case(save, restore):
        row = {"save, replicated": timed(lambda: save(tensors), common.remove)}
        row["save, sharded"] = timed(lambda: save(rows), common.remove)
        probe.zero_()
        row["restore, same sharding"] = timed(lambda: restore(rows), common.evict)
        row["restore, rows to columns"] = timed(lambda: restore(columns), common.evict)
        assert torch.equal(probe, expected)
        return row

    cases = {
        "statekeep": lambda: case(
            lambda state: sk.save(state, path, group=world), lambda to: sk.restore(to, path, group=world)
        ),
        "DCP": lambda: case(
            lambda state: dcp.save(state, storage_writer=dcp.FileSystemWriter(path, thread_count=2)),
            lambda to: dcp.load(to, checkpoint_id=path),
        ),
    }
    size = sum(tensor.nbytes for tensor in tensors.values())
    limits = raw_disk.cases(options.folder / "raw", size)
    if dist.get_rank():  # It waits at the next barrier.
        limits = dict.fromkeys(limits, dict)
    results = common.interleaved(cases | limits, options.rounds)
    if dist.get_rank() == 0:
        save, cold, *_ = raw_disk.take_best(results, limits).values()
        results[raw_disk.LIMIT] = dict(zip(results["DCP"], (save, save, cold, cold), strict=True))
        common.ratio_table(results, "statekeep")
        common.remove(path)
    dist.destroy_process_group()


if __name__ == "__main__":
    main() if "RANK" in os.environ else torchrun(2, __file__, *sys.argv[1:], check=True)
