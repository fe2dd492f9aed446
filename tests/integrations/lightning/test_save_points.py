"""Wherever in an epoch a checkpoint is saved, as by a signal handler, a resume warns if and only if it is not exact."""

import warnings

import pytest

import statekeep as sk
from support import module

torch, lightning = module("torch"), module("lightning")
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402
from lightning.pytorch.plugins.environments import SLURMEnvironment  # noqa: E402

from statekeep.integrations.lightning import CheckpointIO, Generators  # noqa: E402
from support.lightning_modules import QUIET  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Net(lightning.LightningModule):
    """A point's name has a place in the second epoch, and how many of that epoch's four batches came before."""

    def __init__(self, plateau, points, folder):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
        self.plateau, self.points, self.folder = plateau, points, folder

    def at(self, place):
        if (point := f"{place} {self.global_step - 4}") in self.points and self.current_epoch == 1:
            self.trainer.save_checkpoint(self.folder / point)

    def on_train_epoch_start(self):
        self.at("epoch start")

    def on_before_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training:
            self.at("fetched")
        return batch

    def training_step(self, batch):
        loss = self.layers(batch).square().mean()
        self.at("step")
        self.log("train", loss, on_step=True, on_epoch=True)
        return loss

    def on_train_batch_end(self, *_):
        self.at("batch end")

    def validation_step(self, batch, index):
        if index:
            self.at("validating")
        self.log("valid", self.layers(batch).square().mean())

    def on_validation_end(self):
        self.at("validated")

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step(metric)
        scheduler.seen = [*getattr(scheduler, "seen", []), float(metric)]

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        optimizer.register_step_post_hook(lambda *_: self.at("optimizer"))
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.9)
        return [optimizer], [{"scheduler": scheduler, "strict": False, **self.plateau}] if self.plateau else []


def fit(folder, plateau, notes_loader, points=(), path=None):
    lightning.seed_everything(0, verbose=False)
    model, samples, saver = Net(plateau, points, folder), torch.randn(8, 4), ModelCheckpoint(folder, save_top_k=0)
    saver.save_on_exception = notes_loader == "on exception"
    trainer = lightning.Trainer(
        max_epochs=3,
        val_check_interval=2,
        num_sanity_val_steps=0,
        plugins=[CheckpointIO(), *([SLURMEnvironment()] if notes_loader == "slurm" else [])],
        callbacks=[Generators(), saver],
        **QUIET | {"limit_val_batches": 2},
    )
    loader = sk.resumable(torch.utils.data.DataLoader(samples, 2, shuffle=True))
    trainer.fit(model, loader, torch.utils.data.DataLoader(samples, 4), ckpt_path=path)
    schedulers = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
    return [weight.tolist() for weight in model.parameters()], trainer.global_step, schedulers


LOADER, MODEL, PLATEAU = "save_on_exception=True", "already changed the model", "ReduceLROnPlateau"
CASES = {
    "loader not noted": (
        None,
        None,
        {"epoch start 0": None, "fetched 1": LOADER, "step 2": LOADER, "batch end 3": None, "validating 4": None},
    ),
    "loader noted": (None, "on exception", {"fetched 0": None, "fetched 3": None, "optimizer 2": MODEL}),
    "slurm": (None, "slurm", {"step 1": None}),
    "steps, by a training metric": (
        {"monitor": "train", "interval": "step"},
        "on exception",
        dict.fromkeys(["step 0", "batch end 1", "batch end 2", "validated 2", "step 2", "batch end 4"]),
    ),
    "steps, by a validation metric": (
        {"monitor": "valid", "interval": "step", "frequency": 2},
        "on exception",
        {"batch end 1": None, "batch end 2": PLATEAU, "validating 2": PLATEAU, "validated 2": None, "step 2": None},
    ),
    "epochs, by a validation metric": (
        {"monitor": "valid"},
        "on exception",
        {"validating 2": None, "validating 4": PLATEAU},
    ),
    "epochs, by a training average": ({"monitor": "train"}, "on exception", {"step 0": None, "step 1": PLATEAU}),
}


@pytest.mark.parametrize(("plateau", "notes_loader", "reasons"), CASES.values(), ids=CASES)
def test_a_resume_warns_just_when_it_differs_from_the_unbroken_run(plateau, notes_loader, reasons, tmp_path):
    unbroken = fit(tmp_path, plateau, notes_loader, reasons)
    for point, reason in reasons.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", sk.CheckpointWarning)
            resumed = fit(tmp_path, plateau, notes_loader, path=tmp_path / point)
        told = [str(warning.message) for warning in caught if warning.category is sk.CheckpointWarning]
        assert (resumed == unbroken) == (reason is None), point
        assert [reason in text for text in told] == ([True] if reason else []), point
