"""A small training program with every source of drift, which can kill itself at a chosen moment."""

import dataclasses
import multiprocessing
import os
import random
import signal

import numpy as np
import torch

import statekeep as sk
from support import forking, raw_bytes

EPOCHS, BATCHES = 3, 5


@dataclasses.dataclass
class Setup:
    style: str = "epochs"
    workers: int = 0
    persistent: bool = False
    data: str = "shuffled"
    accumulate: int = 1
    clear: str = "after"
    scaler: bool = False
    gan: bool = False
    every: int = 1
    background: bool = True


def augment(index):
    return torch.full((4,), index / 10) + torch.rand(4) + random.random() + np.random.rand()


class Samples(torch.utils.data.Dataset):
    def __init__(self, offset=0):
        self.offset = offset

    def __len__(self):
        return 4 * BATCHES

    def __getitem__(self, index):
        return augment(self.offset + index)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, offset=0):
        self.offset = offset

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        batches = range(BATCHES)[info.id :: info.num_workers] if info else range(BATCHES)
        return (augment(self.offset + 4 * batch + index) for batch in batches for index in range(4))


def make_loader(setup):
    options = {"batch_size": 4, "num_workers": setup.workers, "persistent_workers": setup.persistent}
    if setup.data == "stream":
        return torch.utils.data.DataLoader(Stream(), **options)
    if setup.data == "weighted":
        sampler = torch.utils.data.WeightedRandomSampler(range(1, 21), 20, generator=torch.Generator().manual_seed(1))
        return torch.utils.data.DataLoader(Samples(), sampler=sampler, **options)
    return torch.utils.data.DataLoader(Samples(), shuffle=True, **options)


def train(folder, setup, stop_at, stop_signal):
    """Sends `stop_signal` to its whole process group on reaching the moment `stop_at`."""
    os.setpgid(0, 0)
    multiprocessing.set_start_method("fork", force=True)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
    )
    critic = torch.nn.Linear(1, 1)
    optimizer, second = torch.optim.AdamW(model.parameters(), lr=0.05), torch.optim.Adam(critic.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=setup.scaler)
    loader = make_loader(setup)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "sum": 0.0, "log": []}
    state |= {"critic": critic, "second": second, "noise": np.random.default_rng(0)}

    def moment(name):
        with open(f"{folder}.moments", "a") as file:
            print(name, file=file)
        if name == stop_at:
            os.killpg(0, stop_signal)

    def learn(batch, step):
        if setup.clear == "before" and step % setup.accumulate == 0:
            optimizer.zero_grad()
        output = model(batch.float() + state["noise"].random())
        if setup.gan:  # The generator's loss leaves gradients in the critic after every step.
            second.zero_grad()
            critic(output.detach()).mean().backward()
            second.step()
            output = critic(output)
        loss = output.square().mean()
        scaler.scale(loss * (float("inf") if setup.scaler and step % 4 == 1 else 1)).backward()
        moment(f"step {step}")
        state["sum"] += loss.item()
        if (step + 1) % setup.accumulate == 0:
            scaler.step(optimizer)
            scaler.update()
            if setup.clear != "before":
                optimizer.zero_grad(set_to_none=setup.clear == "after")

    def validate(epoch):
        scheduler.step()
        for number, batch in enumerate(torch.utils.data.DataLoader(Samples(), 10, num_workers=setup.workers // 2)):
            moment(f"validation {epoch}.{number}")
            state["log"].append(model(batch.float()).sum().item())
        return state["log"][-1]

    if setup.style == "own":
        loader = state["loader"] = sk.resumable(loader)
    signals = (signal.SIGTERM, signal.SIGUSR1)
    with sk.Run(
        folder, state, every=setup.every, keep=sk.Keep(last=2), background=setup.background, signals=signals
    ) as run:
        if setup.style in ("epochs", "range"):
            for epoch in run.epochs(EPOCHS) if setup.style == "epochs" else range(EPOCHS):
                state["log"].append(state["sum"] + random.random())
                state["sum"] = 0.0
                for batch in run.batches(loader):
                    learn(batch, run.step)
                run.report(loss=validate(epoch))
        elif setup.style == "until":
            for batch in run.batches(loader, until=EPOCHS * BATCHES):
                learn(batch, run.step)
        elif setup.style == "steps":
            for step in run.steps(EPOCHS * BATCHES):
                learn(torch.randn(4, 4), step)
        else:
            for epoch in range(loader.epoch, EPOCHS):
                for batch in loader:
                    learn(batch, run.step)
                    run.save(run.step + 1)
                validate(epoch)
            run.save()
    raw_bytes.write({**state, "next": [random.random(), np.random.rand(), torch.rand(1)]}, folder)


def launch(folder, setup, stop_at=None, stop_signal=signal.SIGKILL):
    """Run `train` in a new process. Returns its exit code and the moments that it reached."""
    log = folder.with_suffix(".moments")
    log.write_text("")
    process = forking.start(train, folder, setup, stop_at, stop_signal)
    process.join()
    return process.exitcode, log.read_text().splitlines()
