"""Whoever looks for a checkpoint's file finds it, and a periodic save still lets training go on."""

import copy
import functools
import itertools
import os
import pickle
import signal
import threading

import pytest

import statekeep as sk
from support import module

torch, lightning, pytorch_lightning = module("torch"), module("lightning"), module("pytorch_lightning")
from lightning.pytorch.callbacks import Callback, ModelCheckpoint  # noqa: E402
from lightning.pytorch.demos.boring_classes import BoringModel  # noqa: E402
from lightning.pytorch.loggers import CSVLogger  # noqa: E402
from lightning.pytorch.plugins.environments import SLURMEnvironment  # noqa: E402
from lightning.pytorch.strategies import SingleDeviceStrategy  # noqa: E402

from statekeep.integrations.lightning import CheckpointIO, Generators, load_from_checkpoint  # noqa: E402
from support.lightning_modules import QUIET, slow_disk  # noqa: E402, F401

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")


def fit(folder, *callbacks, plugins=None, **options):
    options = {**QUIET, "max_steps": 3, "default_root_dir": folder, **options}
    trainer = lightning.Trainer(
        plugins=[CheckpointIO()] if plugins is None else plugins, callbacks=list(callbacks), **options
    )
    trainer.fit(BoringModel())
    return trainer


def hook(name, function):
    return type("Hook", (Callback,), {name: lambda _, trainer, *__, **___: function(trainer)})()


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning], ids=lambda package: package.__name__)
def test_training_goes_on_during_a_periodic_save(package, tmp_path, monkeypatch):
    went_on, fsync, seen = threading.Event(), os.fsync, []
    monkeypatch.setattr(os, "fsync", lambda descriptor: (went_on.wait(20), fsync(descriptor)))

    class Net(package.LightningModule):
        def __init__(self, width=2):
            super().__init__()
            self.save_hyperparameters()
            self.weight = torch.nn.Parameter(torch.ones(width))

        def training_step(self, _):
            if self.global_step == 3:
                seen.extend(tmp_path.glob("*.ckpt"))
                went_on.set()
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    def train(steps, **options):
        saver = package.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=2)
        logger = package.loggers.CSVLogger(tmp_path)
        settings = {**QUIET, "logger": logger, "max_steps": steps}
        trainer = package.Trainer(plugins=[CheckpointIO()], callbacks=[Generators(), saver], **settings)
        trainer.fit(Net(3), torch.utils.data.DataLoader(range(8)), **options)
        assert type(saver) is package.callbacks.ModelCheckpoint
        assert all(isinstance(callback, package.Callback) for callback in trainer.callbacks)
        assert [type(callback) for callback in trainer.callbacks] == [Generators, type(saver)]
        return saver.best_model_path

    path = train(4)
    assert went_on.is_set()
    assert seen == []
    assert load_from_checkpoint(Net, train(6, ckpt_path=path)).weight.tolist() == [-5] * 3


@pytest.mark.usefixtures("slow_disk")
class TestTheFileIsThere:
    def test_for_a_logger(self, tmp_path):
        found = []

        class Uploader(CSVLogger):
            def after_save_checkpoint(self, _):
                found.append(len(list(tmp_path.glob("*.ckpt"))))

        fit(tmp_path, ModelCheckpoint(tmp_path, every_n_train_steps=1, save_top_k=-1), logger=Uploader(tmp_path))
        assert found == [1, 2, 3]

    def test_for_the_scan_that_lightnings_own_loggers_make(self, tmp_path):
        scan = module("lightning.pytorch.loggers.utilities")._scan_checkpoints
        found, saver = [], ModelCheckpoint(tmp_path, every_n_train_steps=1)
        fit(tmp_path, saver, hook("on_train_batch_start", lambda _: found.append(len(scan(saver, {})))))
        assert found == [0, 1, 1]

    @pytest.mark.parametrize(
        "ask", [lambda saver: saver.last_model_path, lambda saver: saver.state_dict()["last_model_path"]]
    )
    def test_for_a_callback_that_asks_for_its_path(self, ask, tmp_path):
        found, saver = [], ModelCheckpoint(tmp_path, every_n_train_steps=1, save_last=True)
        look = hook("on_train_batch_start", lambda _: found.append(os.path.isfile(ask(saver))))
        fit(tmp_path, saver, look)
        assert found == [False, True, True]

    def test_for_a_callback_that_lists_the_folder_at_the_end(self, tmp_path):
        found = []
        look = hook("on_train_end", lambda _: found.extend(os.listdir(tmp_path)))
        fit(tmp_path, ModelCheckpoint(tmp_path, every_n_train_steps=1), look)
        assert found == ["epoch=0-step=3.ckpt"]

    def test_for_a_callback_that_lists_the_folder_on_an_exception(self, tmp_path):
        found = []
        crash = hook("on_train_batch_start", lambda trainer: 1 / (1 - trainer.global_step))
        look = hook("on_exception", lambda _: found.extend(os.listdir(tmp_path)))
        with pytest.raises(ZeroDivisionError):
            fit(tmp_path, ModelCheckpoint(tmp_path, every_n_train_steps=1), crash, look)
        assert found == ["epoch=0-step=1.ckpt"]

    def test_for_a_callback_that_saves(self, tmp_path):
        def save(trainer):
            trainer.save_checkpoint(path := tmp_path / f"{trainer.global_step}.ckpt")
            found.append(path.exists())

        found = []
        fit(tmp_path, hook("on_train_batch_end", save), enable_checkpointing=False)
        assert found == [True] * 3

    @pytest.mark.parametrize("method", ["_save_checkpoint", "on_train_batch_end", "_save_last_checkpoint"])
    def test_for_a_subclass_of_model_checkpoint(self, method, tmp_path):
        def uploading(self, *arguments):
            getattr(ModelCheckpoint, method)(self, *arguments)
            found.append(len(list(tmp_path.glob("*.ckpt"))))

        found, cls = [], type("Uploading", (ModelCheckpoint,), {method: uploading})
        fit(tmp_path, cls(tmp_path, every_n_train_steps=1, save_top_k=-1))
        assert found == [1, 2, 3]

    @pytest.mark.parametrize("base", [CheckpointIO, SingleDeviceStrategy, lightning.Trainer])
    def test_for_any_other_code_that_is_around_the_save(self, base, tmp_path):
        class Uploading(base):
            def save_checkpoint(self, *arguments, **options):
                super().save_checkpoint(*arguments, **options)
                found.append(len(list(tmp_path.glob("*.ckpt"))))

        found = []
        plugin, strategy, trainer = (
            Uploading if cls is base else cls for cls in (CheckpointIO, SingleDeviceStrategy, lightning.Trainer)
        )
        saver = ModelCheckpoint(tmp_path, every_n_train_steps=1, save_top_k=-1)
        trainer(strategy=strategy(), plugins=[plugin()], callbacks=[saver], max_steps=3, **QUIET).fit(BoringModel())
        assert found == [1, 2, 3]

    def test_for_a_logger_whose_hook_passes_for_lightnings(self, tmp_path):
        found, logger = [], CSVLogger(tmp_path)
        look = functools.wraps(logger.after_save_checkpoint)
        logger.after_save_checkpoint = look(lambda _: found.append(len(list(tmp_path.glob("*.ckpt")))))
        fit(tmp_path, ModelCheckpoint(tmp_path, every_n_train_steps=1, save_top_k=-1), logger=logger)
        assert found == [1, 2, 3]

    @pytest.mark.skipif("on_train_end" not in vars(ModelCheckpoint), reason="This Lightning makes no such save.")
    def test_for_the_module_after_a_save_at_the_end_of_training(self, tmp_path):
        class Net(BoringModel):
            def on_train_end(self):
                found.extend(os.listdir(tmp_path))

        found, saver = [], ModelCheckpoint(tmp_path, every_n_train_steps=9, save_last=True)
        lightning.Trainer(plugins=[CheckpointIO()], callbacks=[saver], max_steps=1, **QUIET).fit(Net())
        assert found == ["last.ckpt"]

    def test_behind_the_link_to_the_last(self, tmp_path):
        found = []
        look = hook("on_train_batch_start", lambda _: found.append((tmp_path / "last.ckpt").exists()))
        saver = ModelCheckpoint(tmp_path, every_n_train_steps=1, save_last="link", enable_version_counter=False)
        fit(tmp_path, saver, look)
        assert found == [False, True, True]

    @pytest.mark.parametrize("is_in_a_save", [False, True])
    def test_when_slurm_requeues(self, is_in_a_save, tmp_path, monkeypatch):
        def signal_it(trainer):
            if is_in_a_save:  # At the next save's barrier, with no frame of the test's between it and the handler.
                once = itertools.chain(map(signal.raise_signal, [signal.SIGUSR1]), itertools.repeat(None))
                trainer.strategy.barrier = functools.partial(next, once)
            else:
                signal.raise_signal(signal.SIGUSR1)

        for name, value in {"JOB_ID": "1", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}.items():
            monkeypatch.setenv(f"SLURM_{name}", value)
        found = []
        monkeypatch.setattr(
            "lightning.pytorch.trainer.connectors.signal_connector.call",
            lambda *_, **__: found.append((tmp_path / "hpc_ckpt_1.ckpt").exists()) or 0,
        )
        preempt = hook("on_train_batch_start", lambda t: t.global_step == 1 and signal_it(t))
        saver = ModelCheckpoint(tmp_path / "periodic", every_n_train_steps=1)
        fit(tmp_path, saver, preempt, plugins=[CheckpointIO(), SLURMEnvironment(auto_requeue=True)])
        assert found == [True]

    def test_after_fabric_saves(self, tmp_path):
        fabric = lightning.Fabric(accelerator="cpu", plugins=[CheckpointIO()])
        saved, loaded = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        fabric.save(tmp_path / "a.ckpt", {"model": fabric.setup(saved), "step": 3})
        assert os.listdir(tmp_path) == ["a.ckpt"]
        assert fabric.load(tmp_path / "a.ckpt", {"model": loaded}) == {"step": 3}
        assert torch.equal(loaded.weight, saved.weight)

    def test_when_two_checkpoints_want_one_name(self, tmp_path):
        def names(folder, plugins):
            fit(folder, ModelCheckpoint(folder, "same", every_n_train_steps=1, save_top_k=-1), plugins=plugins)
            return sorted(os.listdir(folder))

        assert names(tmp_path / "ours", [CheckpointIO()]) == names(tmp_path / "stock", [])


def test_the_callback_can_be_copied_and_keeps_its_key_in_mid_training(tmp_path):
    def copy_it(_):
        copies.extend([copy.deepcopy(saver), pickle.loads(pickle.dumps(saver))])

    copies, saver = [], ModelCheckpoint(tmp_path, every_n_train_steps=1)
    fit(tmp_path, saver, hook("on_train_batch_start", copy_it))
    assert {type(each) for each in copies} == {ModelCheckpoint}
    assert list(sk.load(saver.best_model_path)["callbacks"]) == [saver.state_key]
