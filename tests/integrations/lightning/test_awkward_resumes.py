"""A resume from where Lightning alone would go wrong is exact, or warns."""

import inspect

import pytest

import statekeep as sk
from support import assert_same, module

torch, lightning = module("torch"), module("lightning")
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402

from statekeep.integrations.lightning import CheckpointIO, Generators  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class SavesOnException(ModelCheckpoint):
    """For a Lightning that lacks the option."""

    def __init__(self, *args, save_on_exception=False, **kwargs):
        super().__init__(*args, **kwargs)
        self.save_on_exception = save_on_exception

    def on_exception(self, trainer, *_):
        if self.save_on_exception:
            trainer.save_checkpoint(f"{self.dirpath}/last.ckpt")


Saver = ModelCheckpoint if "save_on_exception" in inspect.signature(ModelCheckpoint).parameters else SavesOnException


class Net(lightning.LightningModule):
    def __init__(self, crash_at, monitor, norm):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), norm(4), torch.nn.Dropout())
        self.crash_at, self.monitor = crash_at, monitor

    def training_step(self, batch, index):
        loss = self.layers(batch).square().mean()
        if self.current_epoch * 4 + index == self.crash_at:
            raise RuntimeError("crash")
        self.log("average", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("loss", self.layers(batch).square().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return [optimizer], [{"scheduler": scheduler, "monitor": self.monitor}] if self.monitor else []


def fit(folder, saver, crash_at=None, *, monitor=None, norm=torch.nn.Identity, first=(), **options):
    lightning.seed_everything(0, verbose=False)
    model, samples, last = Net(crash_at, monitor, norm), torch.randn(8, 4), folder / "last.ckpt"
    trainer = lightning.Trainer(
        max_epochs=4,
        plugins=[CheckpointIO()],
        callbacks=[*first, Generators(), Saver(folder, save_last=True, **saver)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    loader = sk.resumable(torch.utils.data.DataLoader(samples, 2, shuffle=True))
    trainer.fit(model, loader, torch.utils.data.DataLoader(samples, 8), ckpt_path=last if last.exists() else None)
    schedulers = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
    return model.state_dict(), trainer.global_step, schedulers


def resumed(folder, saver, crashes, **options):
    for crash_at in crashes:
        with pytest.raises(RuntimeError, match="crash"):
            fit(folder, saver, crash_at, **options)
    return fit(folder, saver, **options)


class SavesEachBatch(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(f"{trainer.checkpoint_callback.dirpath}/last.ckpt")


class SavesEachEpoch(lightning.Callback):
    on_train_epoch_end = SavesEachBatch.on_train_batch_end


ON_EXCEPTION = {"save_on_exception": True, "every_n_epochs": 0}


@pytest.mark.parametrize(
    ("saver", "crashes", "options"),
    [
        (ON_EXCEPTION, [2], {}),
        ({"every_n_epochs": 0}, [6], {"first": [SavesEachBatch()]}),
        ({"every_n_epochs": 0}, [9], {"first": [SavesEachEpoch()], "monitor": "average"}),
        (ON_EXCEPTION, [3, 4, 9], {}),
        (ON_EXCEPTION, [6, 8], {"monitor": "loss"}),
        ({"monitor": "loss"}, [5, 9], {"monitor": "loss"}),
        ({}, [9], {"monitor": "average"}),
        ({"every_n_train_steps": 3}, [7], {"monitor": "loss"}),
        ({}, [7, 9], {"monitor": "loss", "val_check_interval": 2, "accumulate_grad_batches": 2}),
        ({}, [9], {"monitor": "loss", "max_steps": 14}),
        ({}, [5, 9], {"max_steps": 14, "limit_val_batches": 0}),
    ],
)
def test_the_resume_is_exact(saver, crashes, options, tmp_path):
    assert_same(resumed(tmp_path / "broken", saver, crashes, **options), fit(tmp_path / "whole", saver, **options))


@pytest.mark.parametrize(
    ("saver", "options", "reason"),
    [
        ({}, {"val_check_interval": 3, "accumulate_grad_batches": 2}, "pending gradients"),
        (ON_EXCEPTION, {"norm": torch.nn.BatchNorm1d}, "already changed the model"),
        ({"every_n_train_steps": 4}, {"monitor": "loss"}, "ReduceLROnPlateau"),
        ({"every_n_train_steps": 3}, {"monitor": "average"}, "ReduceLROnPlateau"),
    ],
)
def test_a_resume_that_cannot_be_exact_warns(saver, options, reason, tmp_path):
    with pytest.warns(sk.CheckpointWarning, match=rf"last\.ckpt is not exact.*{reason}"):
        resumed(tmp_path, saver, [6], **options)
