"""Compare a restore with `torch.save` and `load_state_dict`, by what training does afterwards."""

import collections
import io
import random

import numpy as np
import pytest
import torch
from torch import nn

import statekeep as sk


def network(seed, width=6):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2))


def train(state, steps, start=0):
    """Each step's data and draws depend on its number alone."""
    model, optimizer = state["model"], state["optimizer"]
    if callable(getattr(optimizer, "train", None)):
        optimizer.train()
    for step in range(start, start + steps):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(step)
        inputs = torch.randn(8, 4).to(next(model.parameters()).dtype)

        def closure(inputs=inputs):
            optimizer.zero_grad()
            with torch.enable_grad():
                loss = (model(inputs) - inputs[:, :2]).square().mean()
                loss.backward(create_graph=getattr(optimizer, "needs_graph", False))
            if isinstance(optimizer, torch.optim.SparseAdam):
                for parameter in model.parameters():
                    parameter.grad = parameter.grad.to_sparse()
            return loss

        closure()
        optimizer.step(closure)
        if (scheduler := state.get("scheduler")) is not None:
            scheduler.step(*[step] * isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau))


def as_data(value):
    """Equal for two values only if they have the same types and bits."""
    if isinstance(value, torch.Tensor):
        raw = value.detach().contiguous().reshape(-1).view(torch.uint8) if value.numel() else torch.ones(0)
        return value.dtype, tuple(value.shape), raw.numpy().tobytes()
    if hasattr(value, "state_dict"):
        return as_data(value.state_dict())
    if isinstance(value, dict):
        return {key: as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", None), [as_data(item) for item in value]
    if type(value).__repr__ is object.__repr__:
        names = vars(value) if hasattr(value, "__dict__") else value.__slots__
        return type(value), {name: as_data(getattr(value, name)) for name in names}
    return repr(value)


def torch_file(state):
    torch.save({key: item.state_dict() for key, item in state.items()}, file := io.BytesIO())
    file.seek(0)
    return file


def our_file(state):
    sk.save(state, file := io.BytesIO())
    file.seek(0)
    return file


def load_with_torch(state, file):
    for key, loaded in torch.load(io.BytesIO(file.getvalue()), weights_only=False).items():
        state[key].load_state_dict(loaded)


def assert_refused(target, file, message, **options):
    before = as_data(target)
    with pytest.raises(sk.MismatchError, match=message):
        sk.restore(target, file, **options)
    assert as_data(target) == before


def assert_restores_as_torch_does(make, *, saved_after=3, target_after=0):
    """`make` gives a new state from a seed. Our file and PyTorch's must each do what PyTorch does with its own."""

    def target():
        train(state := make(1), target_after, start=50)
        return state

    def after_training(state):
        train(state, 4, start=saved_after)
        return as_data(state)

    train(saved := make(0), saved_after)
    theirs, ours = torch_file(saved), our_file(saved)
    load_with_torch(reference := target(), theirs)
    expected = [after_training(reference)]
    if (unbroken := after_training(saved)) != expected[0]:
        expected.append(unbroken)  # `load_state_dict` casts some slots, which a restore keeps as they were.
    for file in (ours, theirs):
        sk.restore(restored := target(), file)
        assert after_training(restored) in expected
