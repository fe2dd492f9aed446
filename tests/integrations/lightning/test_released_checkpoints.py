"""What the first release's plug-in stored gives the same modules as it did then, and resumes."""

import sys

import pytest

import statekeep as sk
from support import ROOT, assert_same, module

torch, lightning = module("torch"), module("lightning")
from statekeep.integrations.lightning import load_from_checkpoint  # noqa: E402
from support import golden_lightning as golden  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

GOLDEN = ROOT / "tests" / "formats" / "golden" / "v1"
CONFIG = {"lr": 0.5, "net": {"width": 3, "rate": 0.5}}
AS_DATA = {"pair": {"low": 1, "high": 2}, "mode": "fast", "fields": {"depth": 2}, "other": "builtins.dict"}
"""That release did not record their classes."""


@pytest.mark.parametrize(
    ("name", "cls", "given"),
    [
        ("keywords", golden.Keywords, golden.PLAIN | AS_DATA),
        ("namespace", golden.Whole, {"width": 3}),
        ("config-keyword", golden.Keywords, {"config": CONFIG}),
    ],
)
def test_hyperparameters_come_back_as_that_release_gave_them(name, cls, given):
    loaded = load_from_checkpoint(cls, GOLDEN / f"lightning-{name}.ckpt")
    assert_same(loaded.given, given)
    assert loaded.weight.tolist() == [1, 2]


def test_a_whole_config_comes_back_as_a_config_and_a_key_can_be_passed():
    omegaconf, path = module("omegaconf"), GOLDEN / "lightning-config.ckpt"
    config = load_from_checkpoint(golden.Whole, path).given
    assert (type(config), config, config.net.width) == (omegaconf.DictConfig, golden.config(), 3)
    assert load_from_checkpoint(golden.Whole, path, lr=2).given == CONFIG | {"lr": 2}


def test_a_whole_config_needs_no_omegaconf_as_it_needed_none(monkeypatch):
    monkeypatch.setitem(sys.modules, "omegaconf", None)
    with pytest.warns(sk.CheckpointWarning, match="omegaconf is not installed"):
        assert load_from_checkpoint(golden.Whole, GOLDEN / "lightning-config.ckpt").given == CONFIG


def test_a_checkpoint_from_mid_epoch_resumes_as_that_release_went_on(tmp_path):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=3, save_top_k=-1)
    model = golden.fit(saver, ckpt_path=GOLDEN / "lightning-step-3.ckpt")
    assert model.seen[:3] == [[1, 9, 1, 3], [6, 2, 5, 2], [1, 8, 4, 7]]
    assert model.weight.tolist() == [-122.365234375, -160.365234375]
