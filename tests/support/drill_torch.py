"""A PyTorch script for the drill, with loader workers and gradient accumulation."""

import sys

import torch

import statekeep as sk

clears_gradients = "never clears" not in sys.argv
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(24, 4), torch.randn(24, 1))
loader = torch.utils.data.DataLoader(data, batch_size=4, shuffle=True, num_workers=2 * clears_gradients)
model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

with sk.Run("real", {"model": model, "optimizer": optimizer, "scheduler": scheduler}) as run:
    for _ in run.epochs(10):
        for inputs, targets in run.batches(loader):
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            if run.step % 2:
                optimizer.step()
                if clears_gradients:
                    optimizer.zero_grad()
        scheduler.step()
