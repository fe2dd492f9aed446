"""Lightning's `MLFlowLogger` uploads the same checkpoints as it does without the plug-in."""

import os

import pytest

import statekeep as sk
from support import assert_same, module

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
torch, lightning, _ = module("torch"), module("lightning"), module("mlflow")
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402
from lightning.pytorch.demos.boring_classes import BoringModel  # noqa: E402
from lightning.pytorch.loggers import MLFlowLogger  # noqa: E402

from statekeep.integrations.lightning import CheckpointIO  # noqa: E402
from support.lightning_modules import QUIET, slow_disk  # noqa: E402, F401

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Net(BoringModel):
    def __init__(self, crashes):
        super().__init__()
        self.crashes = crashes

    def on_train_batch_start(self, *_):
        self.log("score", abs(self.global_step - 1.25))
        if self.crashes and self.global_step == 3:
            raise InterruptedError


def uploads(folder, plugins, log_model, saver, crashes):
    lightning.seed_everything(0, verbose=False)
    logger = MLFlowLogger(tracking_uri=f"file:{folder}/store", log_model=log_model)
    callback = ModelCheckpoint(folder / "saved", every_n_train_steps=1, **saver)
    trainer = lightning.Trainer(max_steps=4, plugins=plugins, callbacks=[callback], **QUIET | {"logger": logger})
    try:
        trainer.fit(Net(crashes))
    except InterruptedError:
        assert crashes
    return {path.name: path for path in sorted((folder / "store").rglob("*.ckpt"))}


@pytest.mark.usefixtures("slow_disk")
@pytest.mark.parametrize("log_model", [True, "all"])
@pytest.mark.parametrize(
    ("saver", "crashes"),
    [({}, False), ({}, True), ({"save_top_k": -1}, False), ({"monitor": "score", "save_last": True}, False)],
)
def test_mlflow_gets_the_same_files(log_model, saver, crashes, tmp_path):
    ours = uploads(tmp_path / "ours", [CheckpointIO()], log_model, saver, crashes)
    stock = uploads(tmp_path / "stock", [], log_model, saver, crashes)
    assert list(ours) == list(stock) != []
    for name, path in ours.items():
        assert sk.verify(path).format == "statekeep"
        assert_same(sk.load(path)["state_dict"], torch.load(stock[name])["state_dict"])
