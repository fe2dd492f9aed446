"""Checks of prepared loaders, which hold on any number of processes."""

import copy
import itertools
import random

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, Dataset, IterableDataset

import statekeep as sk
from support import assert_same

SAMPLES = 19


class Samples(Dataset):
    def __init__(self, noise=0.0):
        self.noise, self.epoch, self.loaded = noise, 0, []

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.loaded.append(index)
        noise = self.noise and self.noise * (random.random() + torch.rand(()).item() + self.epoch)
        return {"index": index, "x": torch.tensor([index + noise, 1.0])}


class Stream(IterableDataset):
    def __init__(self, noise=0.0):
        self.samples = Samples(noise)

    def __iter__(self):
        order = random.sample(range(SAMPLES), SAMPLES) if self.samples.noise else range(SAMPLES)
        return (self.samples[index] for index in order)


class StatefulStream(Stream):
    """Each pass starts at another sample."""

    def __init__(self, noise=0.0):
        super().__init__(noise)
        self.position = self.passes = 0

    def __iter__(self):
        while self.position < SAMPLES:
            self.position += 1
            yield self.samples[(self.position - 1 + 5 * self.passes) % SAMPLES]
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        self.position, self.passes = state["position"], state["passes"]


class Counting(Samples):
    """Each sample depends on how many were loaded before it."""

    def __getitem__(self, index):
        return {**super().__getitem__(index), "count": len(self.loaded)}

    def state_dict(self):
        return {"loaded": list(self.loaded)}

    def load_state_dict(self, state):
        self.loaded = list(state["loaded"])


def configurations():
    """A dataset's class, the options of the `DataLoader`, and those of Accelerate."""
    for dataset, dispatch, split, drop_last in itertools.product(
        (Samples, Stream, StatefulStream), *[(False, True)] * 3
    ):
        stateful = dispatch ^ split ^ drop_last  # It meets each pair of the others both ways.
        config = {"dispatch_batches": dispatch, "split_batches": split, "use_stateful_dataloader": stateful}
        yield dataset, {"batch_size": 4 if split else 2, "drop_last": drop_last}, config
    for dispatch in (False, True):
        yield Counting, {"batch_size": 2}, {"dispatch_batches": dispatch, "use_stateful_dataloader": True}
        yield Samples, {"batch_size": 3, "shuffle": True}, {"dispatch_batches": dispatch, "use_seedable_sampler": True}


def prepare(dataset, options, config):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))
    return accelerator, accelerator.prepare(DataLoader(dataset, **options))


def seen(accelerator, batch):
    return batch, accelerator.gradient_state.end_of_dataloader, accelerator.gather_for_metrics(batch["index"])


def check_against_the_bare_loader(dataset, options, config):
    passes = []
    for wrap in (lambda loader: loader, sk.resumable):
        torch.default_generator.manual_seed(0)
        accelerator, loader = prepare(dataset(), options, config)
        batches, active = wrap(loader), accelerator.gradient_state.active_dataloader  # Another test may have left one.
        passes.append([seen(accelerator, batch) for _ in range(2) for batch in batches])
        assert accelerator.gradient_state.active_dataloader is active
    assert_same(passes[1], passes[0], str((dataset, options, config)))


def check_resumes(dataset, options, config, every=1):
    """From places in both epochs and from the end of the first, in a program that was seeded otherwise."""
    options = {**options, "shuffle": True} if issubclass(dataset, Samples) else options

    def go_on(seed, state=None):
        torch.default_generator.manual_seed(seed)
        accelerator, loader = prepare(dataset(noise=0.1), options, config)
        batches = sk.resumable(loader)
        if state is not None:
            batches.load_state_dict(state)
        generators = torch.get_rng_state(), random.getstate()
        for epoch in range(batches.epoch, 2):
            batches.set_epoch(epoch)
            for batch in batches:
                yield seen(accelerator, batch), copy.deepcopy(batches.state_dict())
        assert_same((torch.get_rng_state(), random.getstate()), generators)

    where = str((dataset, options, config))
    whole, states = zip(*go_on(0), strict=True)
    first_epoch = torch.cat([gathered for _, _, gathered in whole[: len(whole) // 2]]).tolist()
    assert len(set(first_epoch)) == (len(first_epoch) if options.get("drop_last") else SAMPLES), where
    for done in sorted({*range(1, len(whole) // 2 + 3, every), len(whole) // 2}):
        assert_same(tuple(item for item, _ in go_on(1, states[done - 1])), whole[done:], f"{where} after {done}")


def check_loaders():
    for configuration in configurations():
        check_against_the_bare_loader(*configuration)
        check_resumes(*configuration, every=3)
    check_resumes(Samples, {"batch_size": 2, "num_workers": 1, "persistent_workers": True}, {}, every=6)
