"""The objects that the code in the docs takes for granted."""

import numpy as np
import torch

import statekeep as sk

__all__ = ["loader", "make_model", "model", "np", "optimizer", "scheduler", "sk", "torch", "train", "validate"]


def make_model():
    return torch.nn.ModuleDict({"body": torch.nn.Linear(4, 4), "head": torch.nn.Linear(4, 2)})


model = make_model()
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
loader = torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4, shuffle=True)


def train(batch):
    model["head"](model["body"](batch)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def validate():
    return model["head"].weight.norm().item()


train(torch.ones(1, 4))
