"""A script for the drill under torchrun. It has no optimizer and no DDP, which take seconds to import."""

import torch
import torch.distributed as dist

import statekeep as sk

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
weights, own = torch.zeros(4), torch.zeros(4)

with sk.Run("real", {"weights": weights, "own": sk.PerRank(own)}) as run:
    for _ in run.epochs(10):
        for batch in run.batches(range(5)):
            own += torch.randn(4) * batch
            update = own.clone()
            dist.all_reduce(update)
            weights += update
