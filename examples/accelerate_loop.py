"""An Accelerate loop with gradient accumulation that survives being killed. Run it again, and it goes on exactly.

python examples/accelerate_loop.py FOLDER [STEP_TO_DIE_AT]
accelerate launch --num_processes 2 examples/accelerate_loop.py FOLDER
"""

import os
import signal
import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import statekeep as sk


def main(folder, die_at=None):
    accelerator = Accelerator(gradient_accumulation_steps=4)
    set_seed(0)
    points = torch.randn(1000, 2)
    heights = points.prod(1, keepdim=True).sin()
    loader = DataLoader(TensorDataset(points[:900], heights[:900]), batch_size=16, shuffle=True)
    held_out = DataLoader(TensorDataset(points[900:], heights[900:]), batch_size=16)

    model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    model, optimizer, scheduler, loader, held_out = accelerator.prepare(model, optimizer, scheduler, loader, held_out)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "accelerator": accelerator}

    with sk.Run(folder, state, every=20, keep=sk.Keep(last=2, best=1, metric="val_loss")) as run:
        for epoch in run.epochs(3):
            model.train()
            for inputs, targets in run.batches(loader):
                if str(run.step) == die_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                with accelerator.accumulate(model):
                    accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            model.eval()
            with torch.no_grad():
                errors = [accelerator.gather_for_metrics(model(inputs) - targets) for inputs, targets in held_out]
            loss = torch.cat(errors).square().mean()
            run.report(val_loss=loss)
            accelerator.print(f"epoch {epoch}: validation loss {loss:.8f}", flush=True)
    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
