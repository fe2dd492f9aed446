"""The programs whose steps the first release stored, as `golden/v1/step-*`. Neither they nor the steps may change.

`steps-unbroken.json` there has what each program returned when that release ran it with no stop.
"""

import random

import numpy as np

import statekeep as sk


def _run(folder, state):
    return sk.Run(folder, state, every=1, keep=sk.Keep(last=1), background=False)


def two_loops(folder, tick):
    state = {"seen": []}
    with _run(folder, state) as run:
        for epoch in run.epochs(3):
            order, drawn = np.random.permutation(4).tolist(), random.random()
            for item in run.batches(order):
                tick()
                state["seen"].append([epoch, item, drawn, random.random()])
            for item in run.batches("abc"):
                tick()
                state["seen"].append([epoch, item, drawn, np.random.rand()])
    return state["seen"]


def shuffled_loader(folder, tick):
    import torch

    state, loader = {"seen": []}, torch.utils.data.DataLoader(range(14), 2, shuffle=True)
    with _run(folder, state) as run:
        for epoch in run.epochs(3):
            for batch in run.batches(loader):
                tick()
                state["seen"].append([epoch, *batch.tolist(), torch.randint(1000, ()).item()])
    return state["seen"]


class _Stream:
    """Each pass has other items."""

    def __init__(self):
        self.passes = self.at = 0

    def __iter__(self):
        while self.at < 7:
            self.at += 1
            yield [self.passes, self.at, random.random()]
        self.passes, self.at = self.passes + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def stateful_stream(folder, tick):
    state, stream = {"seen": []}, _Stream()
    with _run(folder, state) as run:
        for epoch in run.epochs(3):
            for item in run.batches(stream):
                tick()
                state["seen"].append([epoch, *item])
    return state["seen"]


def stream_between_epochs(folder, tick):
    """It returns what `stateful_stream` does, and saves at the end of each epoch."""
    state, stream = {"seen": []}, _Stream()
    with _run(folder, state) as run:
        for epoch in run.epochs(3):
            for item in run.batches(stream):
                tick()
                state["seen"].append([epoch, *item])
            run.report(loss=0.0)
    return state["seen"]
