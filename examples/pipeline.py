"""A pipeline whose run resumes with any number of stages, from 1 to 4.

torchrun --nproc-per-node 2 examples/pipeline.py FOLDER [EPOCHS]
"""

import sys
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.utils.data import DataLoader

import statekeep as sk

folder, epochs = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 2
dist.init_process_group("gloo")
rank, stages = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
loader = DataLoader(torch.randn(128, 16), batch_size=16)

# A stage's layers keep the names that they have in the whole model.
layers = [(f"layer{number}", nn.Sequential(nn.Linear(16, 16), nn.Tanh())) for number in range(4)]
model = nn.Sequential(OrderedDict(layers[4 * rank // stages : 4 * (rank + 1) // stages]))
stage = PipelineStage(model, rank, stages, torch.device("cpu"))
schedule = ScheduleGPipe(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

with sk.Run(folder, {"model": model, "optimizer": optimizer, "scheduler": scheduler}, every=5) as run:
    for _ in run.epochs(epochs):
        for batch in run.batches(loader):
            schedule.step(*[batch] if rank == 0 else [], target=batch)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

if rank == 0:
    print(f"Step {run.step} has {len(sk.load(folder, root='model'))} tensors, from {stages} stages")
dist.barrier()
dist.destroy_process_group()
