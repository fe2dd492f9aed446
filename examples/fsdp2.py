"""A sharded model whose run resumes on any number of ranks.

torchrun --nproc-per-node 2 examples/fsdp2.py FOLDER [EPOCHS]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import statekeep as sk

folder, epochs = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 2
dist.init_process_group("gloo")
torch.manual_seed(0)
points = torch.randn(256, 16)
loader = DataLoader(points, batch_size=16, sampler=DistributedSampler(points))
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16))
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters())

# Every rank enters the run, which uses the default process group. Each writes only its own shards.
with sk.Run(folder, {"model": model, "optimizer": optimizer}, every=5, keep=sk.Keep(last=2)) as run:
    for _ in run.epochs(epochs):
        for batch in run.batches(loader):
            nn.functional.mse_loss(model(batch), batch).backward()
            optimizer.step()
            optimizer.zero_grad()

if dist.get_rank() == 0:
    sk.convert(folder, f"{folder}/model.safetensors", root="model", overwrite=True)
    print(f"Exported the whole model of step {run.step}")
dist.barrier()
dist.destroy_process_group()
