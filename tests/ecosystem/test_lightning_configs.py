"""Lightning with Hydra's and pydantic's configs, and with `LightningCLI`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import pytest

import statekeep as sk
from support import module

torch, lightning, hydra, pydantic = module("torch"), module("lightning"), module("hydra"), module("pydantic")
OmegaConf = module("omegaconf").OmegaConf
module("jsonargparse")
from lightning.pytorch.demos.boring_classes import BoringModel  # noqa: E402

from statekeep.integrations.lightning import cli, load_from_checkpoint, pl_cli  # noqa: E402
from support.lightning_modules import Takes, saved  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning", "ignore:::jsonargparse")


class TakesAll(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.value = config


@pytest.mark.parametrize("cls", [Takes, TakesAll])
def test_a_config_comes_back(cls, tmp_path, monkeypatch):
    monkeypatch.setenv("WHERE", "here")
    own = {"net": {"width": 3, "betas": [0.9, 0.99]}, "same": "${.net.width}", "size": "${data.size}", "to": ["???"]}
    texts = {"where": "${oc.env:WHERE}", "text": r"\${oc.env:WHERE}"}
    whole = OmegaConf.create({"data": {"size": 5}, "model": own | texts})
    OmegaConf.set_struct(whole, True)
    path = saved(cls(whole.model), tmp_path)
    monkeypatch.setenv("WHERE", "there")
    config = load_from_checkpoint(cls, path).value
    assert OmegaConf.to_container(config) == {**own, **texts, "size": 5, "where": "here"}
    assert OmegaConf.is_struct(config)


def test_a_read_only_config_stays_so(tmp_path):
    config = OmegaConf.create({"a": 1})
    OmegaConf.set_readonly(config, True)
    assert OmegaConf.is_readonly(load_from_checkpoint(Takes, saved(Takes(config), tmp_path)).value)


def test_one_key_of_a_config_or_all_of_it_can_be_passed(tmp_path):
    path = saved(TakesAll(OmegaConf.create({"a": 1, "b": "${a}", "out": ["${nobody:knows}"]})), tmp_path)
    with pytest.raises(sk.CheckpointError, match=r"path, out=\.\.\.\)"):
        load_from_checkpoint(TakesAll, path)
    assert load_from_checkpoint(TakesAll, path, a=2, out=0).value == {"a": 2, "b": 2, "out": 0}
    assert load_from_checkpoint(TakesAll, path, config={"c": 1}).value == {"c": 1}


def test_what_hydra_instantiates_comes_back(tmp_path):
    optimizer = {"_target_": "torch.optim.Adam", "_partial_": True, "betas": [0.5, 0.75]}
    model = hydra.utils.instantiate({"_target_": "support.lightning_modules.Takes", "value": {"make": optimizer}})
    made = load_from_checkpoint(Takes, saved(model, tmp_path)).value.make
    assert made.func is torch.optim.Adam
    assert made(model.parameters()).defaults["betas"] == model.value.make(model.parameters()).defaults["betas"]


class Inner(pydantic.BaseModel):
    width: int = 1


class Outer(pydantic.BaseModel):
    layers: list[Inner]
    name: str = "a"


def test_a_pydantic_model_comes_back(tmp_path):
    config = Outer(layers=[Inner(width=2)])
    assert load_from_checkpoint(Takes, saved(Takes(config), tmp_path)).value == config


class Configured(BoringModel):
    def __init__(
        self,
        width: int = 1,
        file: str = "this.csv",
        act: Callable = torch.tanh,
        head: torch.nn.Module | None = None,
        anything: Any = None,
    ):
        super().__init__()
        self.save_hyperparameters()
        self.width, self.head = width, head


def run(cls, model, folder, *arguments, **options):
    defaults = {"default_root_dir": folder, "logger": False, "limit_train_batches": 2, "limit_val_batches": 0}
    defaults |= {"enable_progress_bar": False, "enable_model_summary": False}
    plugin = "--trainer.plugins=statekeep.integrations.lightning.CheckpointIO"
    arguments = ["fit", plugin, *arguments]
    return cls(model, trainer_defaults=defaults, save_config_callback=None, args=arguments, **options)


def test_lightnings_own_cli_resumes_from_what_was_saved_under_it(tmp_path, caplog):
    generators = "--trainer.callbacks=statekeep.integrations.lightning.Generators"
    fit = functools.partial(run, lightning.pytorch.cli.LightningCLI, Configured, tmp_path, generators)
    path = fit("--trainer.max_epochs=1", "--model.width=7").trainer.checkpoint_callback.best_model_path
    assert sk.verify(path).checksummed
    second = fit("--trainer.max_epochs=2", f"--ckpt_path={path}")
    assert (second.model.width, second.trainer.global_step) == (7, 4)
    assert load_from_checkpoint(Configured, path).width == 7
    assert "statekeep.integrations.lightning.cli" not in caplog.text


def test_the_cli_resumes_with_the_stored_hyperparameters(tmp_path, caplog):
    arguments = ["--trainer.max_epochs=1", "--model.width=7", "--model.head=torch.nn.Tanh"]
    arguments.append("--trainer.plugins.compression=true")
    first = run(lightning.pytorch.cli.LightningCLI, Configured, tmp_path, *arguments)
    path = first.trainer.checkpoint_callback.best_model_path
    second = run(cli.LightningCLI, Configured, tmp_path, "--trainer.max_epochs=2", f"--ckpt_path={path}")
    assert (second.trainer.ckpt_path, second.trainer.global_step) == (path, 4)
    assert caplog.text.count("statekeep.integrations.lightning.cli") == 1
    for model in (second.model, load_from_checkpoint(Configured, path)):
        assert (model.width, type(model.head)) == (7, torch.nn.Tanh)


def test_the_cli_of_pytorch_lightning_resumes_in_subclass_mode(tmp_path):
    base = module("pytorch_lightning.demos.boring_classes").BoringModel
    fit = functools.partial(run, pl_cli.LightningCLI, base, tmp_path, "--model=BoringModel", subclass_mode_model=True)
    path = fit("--trainer.max_epochs=1").trainer.checkpoint_callback.best_model_path
    assert fit("--trainer.max_epochs=2", f"--ckpt_path={path}").trainer.global_step == 4


@pytest.mark.parametrize(
    "planted",
    [
        {"act": "planted.Layer"},
        {"head": {"class_path": "planted.Layer"}},
        {"anything": [{"class_path": "fractions.Fraction"}]},
        {"anything": "{class_path: planted.Layer}"},
    ],
    ids=["callable", "class", "any", "yaml"],
)
def test_what_only_the_file_names_is_not_imported_or_made(planted, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("from torch.nn import Tanh as Layer")
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = sk.load(saved(Configured(), tmp_path), exclude="hyper_parameter*")
    checkpoint["hyper_parameters"] = {"_instantiator": "lightning.pytorch.cli.instantiate_module", **planted}
    sk.save(checkpoint, path := tmp_path / "edited")
    (name,) = planted
    with pytest.raises(sk.CheckpointError, match=f"{name}=..."):
        load_from_checkpoint(Configured, path)
    with pytest.raises(sk.CheckpointError, match=f"{name} +names"):
        run(cli.LightningCLI, Configured, tmp_path, f"--ckpt_path={path}")
    assert "planted" not in sys.modules
    assert load_from_checkpoint(Configured, path, **{name: torch.nn.Tanh()}).width == 1
