"""Lightning's DDP on a slow disk, for torchrun. It uses `pytorch_lightning`, as if `lightning` were not installed."""

import os
import pathlib
import sys
import time

sys.modules["lightning"] = None

import pytorch_lightning as pl  # noqa: E402
import torch  # noqa: E402

import statekeep as sk  # noqa: E402
from statekeep.integrations.lightning import CheckpointIO, Generators, load_from_checkpoint  # noqa: E402

FOLDER, RANK = pathlib.Path(sys.argv[1]), int(os.environ["RANK"])
fsync = os.fsync
os.fsync = lambda descriptor: (time.sleep(0.1), fsync(descriptor))[1]


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))

    def training_step(self, batch):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.1)


def fit(name, steps, **options):
    torch.manual_seed(0)
    samples, model = torch.randn(32, 4), Net()
    torch.manual_seed(RANK)
    sampler = torch.utils.data.DistributedSampler(samples, 2, RANK)
    saver = pl.callbacks.ModelCheckpoint(FOLDER / name, every_n_train_steps=2)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        max_steps=steps,
        plugins=[CheckpointIO()],
        callbacks=[Generators(), saver],
        **quiet,
    )
    trainer.fit(model, sk.resumable(torch.utils.data.DataLoader(samples, 2, sampler=sampler)), **options)
    load_from_checkpoint(Net, saver.best_model_path)  # The last save was in the background, a step before the end.
    return model.layers[1].weight, saver.best_model_path


whole, _ = fit("whole", 11)
resumed, _ = fit("broken", 11, ckpt_path=fit("broken", 3)[1])
assert torch.equal(resumed, whole)
(FOLDER / f"rank{RANK}").touch()
