"""Hyperparameters come back as they were, or with an error that says which to pass."""

import argparse
import collections
import dataclasses
import enum
import fractions
import functools
import sys

import pytest

import statekeep as sk
from support import module

torch, lightning = module("torch"), module("lightning")
from statekeep.integrations.lightning import CheckpointIO, load_from_checkpoint  # noqa: E402
from support.lightning_modules import Takes, saved  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

Pair = collections.namedtuple("Pair", "low high")


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass(frozen=True)
class Options:
    mode: Mode
    limits: list


@pytest.mark.parametrize(
    "value",
    [
        Options(Mode.FAST, [Pair(1, 2)]),
        argparse.Namespace(layers=(torch.nn.ReLU, Mode.FAST)),
        lightning.fabric.utilities.AttributeDict(depth=2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_class_that_is_only_fields_comes_back(value, tmp_path):
    loaded = load_from_checkpoint(Takes, saved(Takes(value), tmp_path)).value
    assert (type(loaded), loaded) == (type(value), value)


def test_a_partial_of_an_optimizer_and_a_default_function_come_back(tmp_path):
    path = saved(Takes(functools.partial(torch.optim.Adam, betas=(0.5, 0.75))), tmp_path)
    loaded = load_from_checkpoint(Takes, path)
    assert (loaded.value.func, loaded.value.keywords) == (torch.optim.Adam, {"betas": (0.5, 0.75)})
    assert loaded.hparams.activation is torch.tanh
    assert CheckpointIO().load_checkpoint(path)["hyper_parameters"]["value"].func is torch.optim.Adam


@pytest.mark.parametrize(
    "value",
    [
        print,
        [lambda: 0],
        functools.partial(print, 1),
        functools.partial(dict),
        torch.nn.MSELoss(),
        fractions.Fraction(),
    ],
    ids=["function", "lambda", "partial", "partial of another class", "module", "object"],
)
def test_what_a_file_cannot_hold_saves_and_must_be_passed(value, tmp_path):
    path = saved(Takes(value), tmp_path)
    with pytest.raises(sk.CheckpointError, match=r"load_from_checkpoint\(cls, path, value=\.\.\.\)"):
        load_from_checkpoint(Takes, path)
    assert load_from_checkpoint(Takes, path, value=value).value is value


def test_another_class_comes_as_its_name_with_a_warning(tmp_path):
    with pytest.warns(sk.CheckpointWarning, match="value=..."):
        assert load_from_checkpoint(Takes, saved(Takes(dict), tmp_path)).value == "builtins.dict"


def test_a_data_modules_come_back_too(tmp_path):
    class Data(lightning.LightningDataModule):
        def __init__(self, mode, collate):
            super().__init__()
            self.save_hyperparameters()

    path = saved(Takes(print), tmp_path, Data(Mode.FAST, len))
    with pytest.raises(sk.CheckpointError, match=r"path, collate=\.\.\.\)"):
        load_from_checkpoint(Data, path)
    assert load_from_checkpoint(Data, path, collate=len).hparams.mode is Mode.FAST


def test_a_function_outside_the_hyperparameters_stays_refused(tmp_path):
    with pytest.raises(sk.UnsupportedValueError, match="extra.*on_save_checkpoint"):
        CheckpointIO().save_checkpoint({"extra": print}, tmp_path / "a.ckpt")


@pytest.mark.parametrize("key", ["hyper_parameters", "hparams"])
def test_a_file_cannot_name_what_makes_the_module(key, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("def make(*_): pass")
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = sk.load(saved(Takes(1), tmp_path))
    checkpoint.setdefault(key, {})["_instantiator"] = "planted.make"
    sk.save(checkpoint, tmp_path / "edited")
    with pytest.raises(sk.CheckpointError, match="planted.make"):
        load_from_checkpoint(Takes, tmp_path / "edited")
    assert "planted" not in sys.modules
