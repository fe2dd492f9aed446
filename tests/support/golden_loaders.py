"""Programs with Accelerate's and Grain's loaders, whose steps the first release stored. They may not change.

The steps are in `ecosystem/golden`, and `unbroken.json` there has what that release's unbroken runs returned.
"""

import functools

import grain
import torch
from accelerate import Accelerator, DataLoaderConfiguration

import statekeep as sk


class _Stream(torch.utils.data.IterableDataset):
    """Each pass has other items."""

    def __init__(self):
        self.passes = self.at = 0

    def __iter__(self):
        while self.at < 7:
            self.at += 1
            yield 100 * self.passes + self.at
        self.passes, self.at = self.passes + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class _Counting(torch.utils.data.Dataset):
    """Each item depends on how many were loaded before it."""

    def __init__(self):
        self.loaded = 0

    def __len__(self):
        return 7

    def __getitem__(self, index):
        self.loaded += 1
        return 100 * self.loaded + index

    state_dict, load_state_dict = _Stream.state_dict, _Stream.load_state_dict


def _prepared(dataset, dispatch=False, shuffle=None):
    config = DataLoaderConfiguration(use_stateful_dataloader=True, dispatch_batches=dispatch)
    loader = torch.utils.data.DataLoader(dataset(), 2, shuffle)
    return Accelerator(cpu=True, dataloader_config=config).prepare(loader)


def _grain():
    return grain.MapDataset.source(range(7)).seed(1).shuffle().batch(2)


def _grain_stream():
    return _grain().to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def _reading(make_loader, folder, tick):
    """Four batches make an epoch."""
    state, loader = {"seen": []}, make_loader()
    with sk.Run(folder, state, every=1, keep=sk.Keep(last=1), background=False) as run:
        for epoch in run.epochs(3):
            for batch in run.batches(loader):
                tick()
                state["seen"].append([epoch, *batch.tolist()])
    return state["seen"]


_LOADERS = {
    "accelerate-stream": lambda: _prepared(_Stream),
    "accelerate-dispatched": lambda: _prepared(_Stream, dispatch=True),
    "accelerate-counting": lambda: _prepared(_Counting),
    "accelerate-plain": lambda: _prepared(lambda: range(7)),
    "accelerate-shuffled": lambda: _prepared(lambda: range(7), shuffle=True),
    "grain-dataset": _grain,
    "grain-stream": _grain_stream,
}
PROGRAMS = {name: functools.partial(_reading, make_loader) for name, make_loader in _LOADERS.items()}
