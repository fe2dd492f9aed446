import argparse
import inspect
import pathlib

import pytest

import statekeep as sk
from support import ROOT, assert_same, module
from support.servers import torchrun

torch, lightning = module("torch"), module("lightning")
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402

from statekeep.integrations.lightning import CheckpointIO, Generators, load_from_checkpoint  # noqa: E402
from support.training import Samples  # noqa: E402

WEIGHTS_ONLY = {"weights_only": True} if "weights_only" in inspect.signature(lightning.Trainer.fit).parameters else {}
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Net(lightning.LightningModule):
    def __init__(self, activation=torch.nn.GELU, where=pathlib.Path("a"), options=None, dtype=torch.float32):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 8, dtype=dtype), activation(), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        )
        self.crash_at = None

    def training_step(self, batch):
        if self.global_step == self.crash_at:
            raise RuntimeError("crash")
        return self.layers(batch.float()).square().mean()

    def validation_step(self, batch):
        self.layers(batch.float())
        self.log("loss", abs(self.current_epoch - 1.0))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fit(folder, saver, *, epochs=3, crash_at=None, plugin=True, **options):
    lightning.seed_everything(0, verbose=False)
    model = Net(torch.nn.Tanh, options=argparse.Namespace(depth=2))
    model.crash_at = crash_at
    trainer = lightning.Trainer(
        max_epochs=epochs,
        plugins=[CheckpointIO()] * plugin,
        callbacks=[*[Generators()] * plugin, ModelCheckpoint(folder, **saver)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(Samples(), 4, shuffle=True)
    trainer.fit(model, sk.resumable(loader), torch.utils.data.DataLoader(Samples(), 10), **options)
    return trainer, model


@pytest.mark.parametrize("saver", [{"every_n_train_steps": 1}, {}], ids=["steps", "epochs"])
@pytest.mark.parametrize("crash_at", [5, 7, 10, 14])
def test_a_resume_is_bit_identical(saver, crash_at, tmp_path):
    saver = {**saver, "save_last": True}
    _, whole = fit(tmp_path / "whole", saver)
    with pytest.raises(RuntimeError, match="crash"):
        fit(tmp_path / "broken", saver, crash_at=crash_at)
    assert sk.open(tmp_path / "broken" / "last.ckpt").values["global_step"] == (
        crash_at if "every_n_train_steps" in saver else crash_at // 5 * 5
    )
    _, resumed = fit(tmp_path / "broken", saver, ckpt_path="last", crash_at=0, **WEIGHTS_ONLY)
    assert_same(resumed.state_dict(), whole.state_dict())


def test_top_k_a_save_after_teardown_and_loading_in_one_line(tmp_path):
    trainer, model = fit(tmp_path, {"monitor": "loss", "save_top_k": 1, "save_last": True})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["epoch=1-step=10.ckpt", "last.ckpt"]
    trainer.save_checkpoint(tmp_path / "final.ckpt")
    assert sk.verify(tmp_path / "final.ckpt").format == "statekeep"
    loaded = load_from_checkpoint(Net, tmp_path / "final.ckpt")
    assert_same(dict(loaded.hparams), dict(model.hparams))
    assert_same(loaded.state_dict(), model.state_dict())
    assert trainer.validate(model, torch.utils.data.DataLoader(Samples(), 10), ckpt_path="best", verbose=False)


def test_an_older_torch_checkpoint_resumes(tmp_path):
    _, old = fit(tmp_path, {}, epochs=1, plugin=False)
    (path,) = tmp_path.iterdir()
    assert sk.open(path).format == "torch"
    assert_same(load_from_checkpoint(Net, path).state_dict(), old.state_dict())
    assert fit(tmp_path, {}, epochs=2, ckpt_path=path, crash_at=0)[0].global_step == 10


def test_a_file_cannot_choose_just_any_class(tmp_path):
    sk.save(
        {
            **sk.load(fit(tmp_path, {}, epochs=1)[0].checkpoint_callback.best_model_path),
            "hyper_parameters": {"where": pathlib.PosixPath},
        },
        tmp_path / "edited",
    )
    assert load_from_checkpoint(Net, tmp_path / "edited").hparams.where.endswith(".PosixPath")


def test_under_ddp_every_rank_finds_the_file_and_a_resume_is_bit_identical(tmp_path):
    torchrun(2, ROOT / "tests" / "support" / "lightning_ranks.py", tmp_path)
    assert sorted(path.name for path in tmp_path.glob("rank*")) == ["rank0", "rank1"]
