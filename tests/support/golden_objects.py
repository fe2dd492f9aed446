"""The states that the first release stored as `golden/v1/objects-*`. Neither they nor those files may change.

That release ran `write`. Each `objects-NAME` is a step, and `objects-NAME.pt` is the same state from `torch.save`.
"""

import shutil
import tempfile
from pathlib import Path

import torch
from torch import nn

import statekeep as sk
from support.optimizers import network, train

STEP = 3


def pytorch(seed):
    optimizer = torch.optim.AdamW((model := network(seed)).parameters(), 0.01 * (seed + 1), amsgrad=True)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20),
    }


def _of_pytorch_optimizer(name):
    def make(seed):
        import pytorch_optimizer

        model = network(seed)
        return {"model": model, "optimizer": getattr(pytorch_optimizer, name)(model.parameters())}

    return make


def bitsandbytes(seed):
    import bitsandbytes as bnb

    torch.manual_seed(seed)
    layers = bnb.nn.Linear4bit(64, 64, quant_type="nf4"), bnb.nn.Linear8bitLt(64, 8, has_fp16_weights=False)
    return {"model": nn.Sequential(*layers).to("cpu")}


def metrics(seed):
    import torchmetrics

    torch.manual_seed(seed)
    model = nn.Linear(2, 2)
    model.kept, model.lost = torchmetrics.MeanSquaredError(), torchmetrics.MeanAbsoluteError()
    model.kept.persistent(True)
    for metric in model.kept, model.lost:
        metric.update(torch.rand(4), torch.rand(4))
    return {"model": model}


OPTIMIZERS = {
    "pytorch": pytorch,
    "adafactor": _of_pytorch_optimizer("AdaFactor"),
    "scion": _of_pytorch_optimizer("SCION"),
}
STATES = {**OPTIMIZERS, "bitsandbytes": bitsandbytes, "metrics": metrics}


def write(name, golden):
    state = STATES[name](0)
    with tempfile.TemporaryDirectory() as folder:
        with sk.Run(folder, state, every=STEP, background=False) as run:
            for step in run.steps(STEP):
                if name in OPTIMIZERS:
                    train(state, 1, start=step)
        shutil.copytree(Path(folder) / f"step_{STEP:08d}", golden / f"objects-{name}")
    torch.save({key: item.state_dict() for key, item in state.items()}, golden / f"objects-{name}.pt")
