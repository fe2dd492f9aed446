"""The least that trains with PyTorch."""

import torch


def network(width=3):
    return torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.Dropout(0.3), torch.nn.Linear(width, 1))


def backward(model):
    model(torch.randn(4, 2)).square().mean().backward()


def learn(model, *optimizers):
    backward(model)
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()


def values(state):
    """As PyTorch itself gives them."""
    return {key: value.state_dict() if hasattr(value, "state_dict") else value for key, value in state.items()}
