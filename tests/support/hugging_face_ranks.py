"""The Trainer and Accelerate under DDP, judged by unbroken runs: `hugging_face_ranks.py FOLDER`."""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

import statekeep as sk
from support import raw_bytes, trainers


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first, self.norm = nn.Linear(53, 37), nn.Linear(6, 53), nn.BatchNorm1d(53)

    def forward(self, input_ids, labels):
        hidden = self.norm(self.first(input_ids / 32)).tanh() + self.norm.running_mean.clone()
        return {"loss": self.last(nn.functional.dropout(hidden, 0.1, self.training)).square().mean()}


class WithAnExpert(Net):
    _ddp_params_and_buffers_to_ignore = ("first.weight",)


def train(folder, stop, **options):
    callbacks, data = [trainers.StopsAt(stop)], trainers.Samples(36)
    trainer = trainers.train(folder, *callbacks, data=data, ddp_backend="gloo", max_steps=5, **options)
    return raw_bytes.of([trainer.model, trainer.optimizer.state_dict()["state"]])


def trainer(folder):
    cases = [
        {"ddp_find_unused_parameters": False},
        {"model": Net, "ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False},
        {"model": WithAnExpert, "gradient_accumulation_steps": 1},
    ]
    for number, options in enumerate(cases):
        expected = train(folder / f"unbroken {number}", None, save_strategy="no", **options)
        for stop in 1, 2, None:
            found = train(folder / f"broken {number}", stop, **options)
        assert found == expected, options


def accelerated(folder, steps, keys):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    net, loader = Net(), DataLoader(trainers.Samples(36), 2, shuffle=True)
    model, optimizer, loader = accelerator.prepare(net, torch.optim.AdamW(net.parameters(), 0.01), loader)
    torch.manual_seed(1 + accelerator.process_index)
    objects = {"accelerator": accelerator, "model": model, "optimizer": optimizer}
    with sk.Run(folder, {key: objects[key] for key in keys}) as run:
        for batch in run.batches(loader, until=steps):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
    return raw_bytes.of([net, optimizer.state_dict()["state"]])


def accelerate(folder):
    for keys in ("accelerator",), ("model", "optimizer"):
        expected = accelerated(folder / f"unbroken {keys[0]}", 8, keys)
        for stop in 1, 2, 5, 8:
            found = accelerated(folder / f"broken {keys[0]}", stop, keys)
        assert found == expected, keys


if __name__ == "__main__":
    warnings.simplefilter("error", sk.CheckpointWarning)
    warnings.filterwarnings("ignore", "The run has spent")  # It saves far more often than it trains.
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for job in accelerate, trainer:
        job(Path(sys.argv[1], job.__name__))
    dist.barrier()
