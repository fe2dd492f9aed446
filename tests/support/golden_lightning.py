"""The programs whose checkpoints the first release stored, as `golden/v1/lightning-*.ckpt`. Neither may change.

That release wrote them with Lightning 2.6: each of `MODULES` with no training, and `fit` at its third step.
"""

import argparse
import collections
import dataclasses
import enum
import pathlib

import lightning
import torch

import statekeep as sk
from statekeep.integrations.lightning import CheckpointIO, Generators

Pair = collections.namedtuple("Pair", "low high")


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Options:
    depth: int


class Keywords(lightning.LightningModule):
    def __init__(self, **keywords):
        super().__init__()
        self.save_hyperparameters()
        self.given, self.weight = keywords, torch.nn.Parameter(torch.zeros(2))


class Whole(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.given, self.weight = config, torch.nn.Parameter(torch.zeros(2))


def config():
    from omegaconf import OmegaConf

    return OmegaConf.create({"lr": 0.5, "net": {"width": 3, "rate": "${lr}"}})


PLAIN = {
    "layer": torch.nn.Tanh,
    "options": argparse.Namespace(betas=(0.5, 0.75), sizes=[1, 2]),
    "where": pathlib.Path("a/b"),
    "dtype": torch.float16,
}
MODULES = {
    "keywords": lambda: Keywords(**PLAIN, pair=Pair(1, 2), mode=Mode.FAST, fields=Options(2), other=dict),
    "namespace": lambda: Whole(argparse.Namespace(width=3)),
    "config": lambda: Whole(config()),
    "config-keyword": lambda: Keywords(config=config()),
}


class Trained(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(2)), []

    def training_step(self, batch):
        """Whole numbers and halves, so that any machine computes the same."""
        drawn = torch.randint(8, (2,))
        self.seen.append([*batch.tolist(), *drawn.tolist()])
        return (self.weight * (batch + drawn)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1, momentum=0.5)


def fit(saver, **options):
    lightning.seed_everything(0, verbose=False)
    model, quiet = Trained(), {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=2, plugins=[CheckpointIO()], callbacks=[Generators(), saver], **quiet)
    trainer.fit(model, sk.resumable(torch.utils.data.DataLoader(range(10), 2, shuffle=True)), **options)
    return model
