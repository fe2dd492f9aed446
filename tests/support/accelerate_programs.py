"""Training programs under Accelerate, on any number of processes. As a script, this runs the checks on each rank."""

import sys
import warnings
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

import statekeep as sk
from statekeep.errors import CheckpointWarning
from support import accelerate_loaders
from support.accelerate_loaders import Samples, StatefulStream
from support.relaunching import assert_resumes_exactly, crash

STATES = {
    "everything": ("accelerator", "model", "optimizer", "scheduler", "loader"),
    "only the accelerator": ("accelerator",),
    "no accelerator": ("model", "optimizer", "scheduler", "average"),
}


class Average:
    def __init__(self):
        self.value = torch.zeros(())

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def training(keys, dataset=Samples, *, reports=True, **config):
    """An epoch's length is no multiple of the accumulation. A report forces a save in the middle of one."""

    def program(folder, tick):
        accelerator = Accelerator(
            cpu=True, gradient_accumulation_steps=3, dataloader_config=DataLoaderConfiguration(**config)
        )
        accelerator.sync_gradients = True  # All of a process's accelerators share it.
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loader = DataLoader(dataset(noise=0.1), batch_size=2, shuffle=dataset is Samples)
        held_out = DataLoader(Samples(), batch_size=4, shuffle=True)
        model, optimizer, scheduler, loader, held_out = accelerator.prepare(
            model, optimizer, scheduler, loader, held_out
        )
        accelerator.register_for_checkpointing(average := Average())
        objects = dict(locals())
        state = {"log": [], **{key: objects[key] for key in keys}}

        with sk.Run(folder, state, every=1, background=False) as run:
            for _ in run.epochs(2):
                for batch in run.batches(loader):
                    tick()
                    with accelerator.accumulate(model):
                        loss = model(batch["x"]).square().mean()
                        accelerator.backward(loss * (float("inf") if run.step == 2 else 1))
                        optimizer.step()
                        scheduler.step()
                        optimizer.zero_grad()
                    average.value = 0.9 * average.value + accelerator.gather(loss.detach()).mean()
                    state["log"] += [
                        accelerator.sync_gradients,
                        *accelerator.gather_for_metrics(batch["index"]).tolist(),
                    ]
                    if reports and run.step == 3:
                        run.report(loss=1.0)
                for batch in held_out:
                    state["log"] += accelerator.gather_for_metrics(batch["index"]).tolist()
        return model.state_dict(), scheduler.get_last_lr(), accelerator.scaler.get_scale(), average.value, state["log"]

    return program


def one_epoch(folder, tick):
    accelerator, loader = accelerate_loaders.prepare(Samples(), {"batch_size": 2, "shuffle": True}, {})
    state = {"seen": []}
    with sk.Run(folder, state, every=1) as run:
        for batch in run.batches(loader):
            tick()
            state["seen"] += accelerator.gather_for_metrics(batch["index"]).tolist()
    return state["seen"]


def check_training(folder):
    programs = [
        training(STATES["no accelerator"], use_stateful_dataloader=True),
        training(STATES["only the accelerator"], StatefulStream),
        training(STATES["everything"], reports=False, dispatch_batches=True, use_seedable_sampler=True),
    ]
    for number, program in enumerate(programs):
        assert_resumes_exactly(program, folder / str(number), 4, 3)


if __name__ == "__main__":
    warnings.simplefilter("error", CheckpointWarning)
    warnings.filterwarnings("ignore", "The run has spent")  # It saves far more often than it trains.
    accelerate_loaders.check_loaders()
    check_training(Path(sys.argv[1]))
    crash(one_epoch, Path(sys.argv[1], "resized"), 2)
    print("checked on", torch.distributed.get_world_size())
