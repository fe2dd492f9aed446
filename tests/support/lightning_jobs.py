"""Lightning's Trainer and Fabric on several ranks, judged by unbroken runs: `lightning_jobs.py FOLDER NAME...`."""

import functools
import logging
import os
import random
import sys
import threading
import time
import warnings
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
    fully_shard,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

import statekeep as sk
from statekeep.integrations.lightning import CheckpointIO, Generators, load_from_checkpoint
from support import raw_bytes

STEPS = 6
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first, self.norm = nn.Linear(48, 37), nn.Linear(11, 48), nn.BatchNorm1d(11)

    def forward(self, batch):
        hidden = self.first(self.norm(batch) + self.norm.running_mean.clone()).tanh()
        return self.last(nn.functional.dropout(hidden, 0.1, self.training)).square().mean()


class Samples(torch.utils.data.Dataset):
    """Four batches make an epoch on three ranks."""

    def __len__(self):
        return 36

    def __getitem__(self, index):
        return torch.arange(11.0).add(index).sin() + torch.randn(11) * random.random()


def loader(parts=None, part=None):
    return DataLoader(Samples(), 3, sampler=DistributedSampler(Samples(), parts, part))


def adam(net):
    """Two parameters of one shape are in another order than the model's."""
    return torch.optim.AdamW(list(net.parameters())[::-1], 0.01)


def shard(net, mesh):
    if mesh["tensor_parallel"].size() > 1:
        parallelize_module(net, mesh["tensor_parallel"], {"first": ColwiseParallel(), "last": RowwiseParallel()})
    return fully_shard(net, mesh=mesh["data_parallel"]) if mesh["data_parallel"].size() > 1 else net


def seed(number):
    torch.manual_seed(number)
    random.seed(number)


def whole(net, optimizer):
    """What any layout must find, by PyTorch's own gathering."""
    found = {}
    for name, parameter in net.named_parameters():
        for key, tensor in {"": parameter, **optimizer.state[parameter]}.items():
            found[f"{name} {key}"] = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return raw_bytes.of(found)


def assert_is_ours(path, *, is_folder):
    dist.barrier()
    assert Path(path).is_dir() == is_folder
    sk.verify(path)
    with sk.open(path) as opened:
        assert opened.format == "statekeep"


def assert_equal(found, expected, *what):
    assert not (names := [name for name in expected if found[name] != expected[name]]), (what, names)


# The Trainer.


class Module(lightning.LightningModule):
    def __init__(self, is_manual=False, has_own=False):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.automatic_optimization, self.trained = Net(), not is_manual, 0
        if has_own:
            self._ddp_params_and_buffers_to_ignore = ["net.first.weight"]
            self.total = torchmetrics.SumMetric()
            self.total.persistent(True)

    def configure_model(self):
        if self.device_mesh is not None and not hasattr(self.net.last.weight, "full_tensor"):
            shard(self.net, self.device_mesh)

    def training_step(self, batch):
        loss, self.trained = self.net(batch), self.trained + 1
        if self.hparams.has_own:
            self.total.update(loss.detach())
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch):
        self.net(batch)

    def configure_optimizers(self):
        return adam(self)


class FsdpOnTheCpu(lightning.pytorch.strategies.FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def fit(
    folder,
    steps,
    *,
    mesh=None,
    ddp=None,
    fsdp=False,
    every=1,
    resumes=False,
    manual=False,
    own=False,
    ours=(True, True),
    **options,
):
    """`mesh` has the arguments of `ModelParallelStrategy`. `ours` says whether to use the plug-in and the callback."""
    seed(0)
    module, strategies, rank = Module(manual, own), lightning.pytorch.strategies, dist.get_rank()
    part = rank // mesh[1] if mesh else rank
    seed(1 + part + 10 * resumes)
    saver = ModelCheckpoint(folder, every_n_train_steps=every, save_last=True, enable_version_counter=False)
    strategy = strategies.ModelParallelStrategy(*mesh) if mesh else strategies.DDPStrategy(**ddp or {})
    trainer = lightning.Trainer(
        devices=dist.get_world_size(),
        strategy=FsdpOnTheCpu() if fsdp else strategy,
        plugins=[CheckpointIO()] * ours[0],
        callbacks=[saver] + [Generators()] * ours[1],
        max_steps=steps,
        use_distributed_sampler=False,
        **QUIET | options,
    )
    batches = sk.resumable(loader(mesh and mesh[0], part))
    held_out = DataLoader(torch.ones(2, 11), 2) if "val_check_interval" in options else None
    trainer.fit(module, batches, held_out, ckpt_path="last" if resumes else None)
    return trainer


def result_of(trainer):
    module = trainer.lightning_module
    total = module.total.sum_value if module.hparams.has_own else None
    return raw_bytes.of([dict(module.named_parameters()), dict(module.named_buffers()), trainer.optimizers, total])


def check_trainer(folder, stops, **options):
    unbroken = fit(folder / "unbroken", STEPS, every=100, **options)
    for number, stop in enumerate(stops):
        fit(folder / "broken", stop, resumes=number > 0, **options)
    resumed = fit(folder / "broken", STEPS, resumes=True, **options)
    dist.barrier()
    assert_equal(result_of(resumed), result_of(unbroken), stops, options)
    assert resumed.lightning_module.trained < unbroken.lightning_module.trained
    if options.get("ours", (True,))[0]:
        kept = list((folder / "broken").iterdir())
        assert len(kept) == 2, kept
        for path in kept:
            assert_is_ours(path, is_folder=options.get("mesh", (False,))[-1])
    return resumed


def trainer_ddp(folder):
    check_trainer(folder / "default", (1, 2), val_check_interval=2)
    check_trainer(folder / "own buffers", (3,), ddp={"broadcast_buffers": False}, accumulate_grad_batches=2)
    check_trainer(folder / "local expert", (3,), own=True)
    check_trainer(folder / "manual", (1, 3), manual=True, ddp={"bucket_cap_mb": 0.002}, ours=(False, True))


def trainer_refuses_local_experts_of_other_ranks(folder):
    """After `trainer_ddp` on another number of ranks."""
    with pytest.raises(sk.MismatchError, match=r"3 ranks.*net\.first\.weight"):
        fit(folder.parent / "trainer_ddp" / "local expert" / "broken", STEPS + 1, own=True, resumes=True)


def with_no_offload(module, world_size, rank0_only=True):
    """PyTorch's offload takes `.cpu()` to make a copy, and so crashes on a CPU."""
    configs = FullStateDictConfig(False, rank0_only), FullOptimStateDictConfig(False, rank0_only)
    return FullyShardedDataParallel.state_dict_type(module, StateDictType.FULL_STATE_DICT, *configs)


def trainer_fsdp1(folder):
    with pytest.MonkeyPatch.context() as patch:
        for module in "pytorch.strategies.fsdp", "fabric.strategies.model_parallel":
            patch.setattr(f"lightning.{module}._get_full_state_dict_context", with_no_offload)
        check_trainer(folder / "ours", (3,), fsdp=True)
        check_trainer(folder / "stock", (3,), fsdp=True, ours=(False, True))


def trainer_with_the_plugin_alone(folder):
    """Each rank gets its own buffers, and no reader warns of them."""
    saved = fit(folder, 2, mesh=(2, 1, True), ours=(True, False))
    resumed = fit(folder, 2, mesh=(2, 1, True), ours=(True, False), resumes=True)
    assert_equal(result_of(resumed), result_of(saved))
    sk.load(folder / "last.ckpt")


def trainer_on_a_slow_disk(folder):
    """The last periodic save is a step before the end, and is written while that step is trained."""
    fsync, threads = os.fsync, set()

    def slow_fsync(descriptor):
        threads.add(threading.current_thread())
        time.sleep(0.03)
        fsync(descriptor)

    for is_folder in True, False:
        threads.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", slow_fsync)
            fit(folder / str(is_folder), 3, mesh=(2, 1, is_folder), every=2)
        assert sk.load(folder / str(is_folder) / "last.ckpt")["global_step"] == 2
        assert threads - {threading.main_thread()} or (dist.get_rank() and not is_folder)


def trainer_sharded(folder):
    size = dist.get_world_size()
    for mesh in [(2, 2, True), (2, 2, False)] if size == 4 else [(size, 1, True), (size, 1, False), (1, size, True)]:
        trainer = check_trainer(folder / str(mesh), (3,), mesh=mesh)
        expected = whole(trainer.lightning_module.net, trainer.optimizers[0])
        if dist.get_rank() == 0:
            torch.save(expected, folder / str(mesh) / "expected.pt")
    trainer.validate(trainer.lightning_module, DataLoader(torch.ones(2, 11), 2), ckpt_path="best", verbose=False)


def trainer_on_other_ranks(folder):
    """After `trainer_sharded` on another number of ranks."""
    saved = sorted((folder.parent / "trainer_sharded").iterdir())
    assert len(saved) == 3
    for each, mesh in zip(saved, [(2, 1, True), (1, 2, True), None], strict=True):
        expected = torch.load(each / "expected.pt")
        trainer = fit(each / "broken", STEPS, mesh=mesh, resumes=True, every=100, limit_val_batches=0)
        assert_equal(whole(trainer.lightning_module.net, trainer.optimizers[0]), expected, each)
        weight = load_from_checkpoint(Module, each / "broken" / "last.ckpt").net.last.weight
        assert raw_bytes.of(weight)["state"] == expected["state/last.weight "]
        assert fit(each / "broken", STEPS + 1, mesh=mesh, resumes=True, every=100).lightning_module.trained == 1


def fsync_if_there_is(path, descriptor, fsync=os.fsync):
    assert path.is_file() or {"meta.pt", "manifest.json"} & set(os.listdir(path))
    fsync(descriptor)


def trainer_with_lightnings_files(folder):
    """They resume, and ours take their place, also where one is a file and the other a folder."""
    for was_folder, is_folder in (True, True), (True, False), (False, True):
        place = folder / f"{was_folder} {is_folder}"
        stock = fit(place, 2, mesh=(2, 1, was_folder), every=2, ours=(False, True))
        resumed = fit(place, 2, mesh=(2, 1, is_folder), resumes=True, every=100)
        expected = whole(stock.lightning_module.net, stock.optimizers[0])
        assert_equal(whole(resumed.lightning_module.net, resumed.optimizers[0]), expected, place)
        with pytest.MonkeyPatch.context() as patch:  # A job that is killed in the write must leave the old one.
            patch.setattr(os, "fsync", functools.partial(fsync_if_there_is, place / "last.ckpt"))
            fit(place, 4, mesh=(2, 1, is_folder), resumes=True, every=2)
        assert_is_ours(place / "last.ckpt", is_folder=is_folder)
        assert len(list(place.iterdir())) == 2, list(place.iterdir())


# Fabric.


class Program:
    def __init__(self, mesh=None, *, later=False, has_plugin=True):
        strategy = lightning.fabric.strategies.ModelParallelStrategy(shard, *mesh) if mesh else "ddp"
        plugins = [CheckpointIO()] * has_plugin
        self.fabric = lightning.Fabric(
            accelerator="cpu", strategy=strategy, devices=dist.get_world_size(), plugins=plugins
        )
        self.fabric.launch()
        seed(0)
        self.net = Net()
        self.model = self.fabric.setup(self.net)
        self.optimizer = self.fabric.setup_optimizers(adam(self.net))
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        part = dist.get_rank() // mesh[1] if mesh else dist.get_rank()
        seed(1 + part + 10 * later)
        self.loader = self.fabric.setup_dataloaders(DataLoader(Samples(), 3, shuffle=True))
        self.state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def step(self, batch):
        self.fabric.backward(self.model(batch))
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def in_a_run(self, folder, steps):
        with sk.Run(folder, self.state) as run:
            for batch in run.batches(self.loader, until=steps):
                self.step(batch)
        return self

    def by_itself(self, path, steps):
        state = {**self.state, "step": 0, "generators": Generators(), "batches": sk.resumable(self.loader)}
        if path.exists():
            assert self.fabric.load(path, state) == {"note": "kept"}
        while state["step"] < steps:
            for batch in state["batches"]:
                self.step(batch)
                state["step"] += 1
                if state["step"] == steps:
                    break
        self.fabric.save(path, {**state, "note": "kept"})
        return self

    def result(self):
        return raw_bytes.of([self.net, self.optimizer.optimizer, self.scheduler, torch.get_rng_state()])


def check_fabric(folder, mesh, ways=(Program.by_itself, Program.in_a_run)):
    for way in ways:
        place = folder / f"{way.__name__} {mesh}"
        expected = way(Program(mesh), place / "unbroken", STEPS).result()
        for stop in 1, 3, STEPS:
            program = way(Program(mesh, later=stop > 1), place / "broken", stop)
        assert_equal(program.result(), expected, way, mesh)
        if way is Program.by_itself:
            assert_is_ours(place / "broken", is_folder=bool(mesh and mesh[-1]))
            found = whole(program.net, program.optimizer)
            if dist.get_rank() == 0:
                torch.save(found, place / "expected.pt")


def fabric_ddp(folder):
    check_fabric(folder, None)
    program = Program()
    program.fabric.save(folder / "weights", {"model": program.model})
    assert list(sk.load(folder / "weights")) == ["model"]
    program.fabric.save(folder / "marked", {"seen": sk.PerRank(10 + dist.get_rank())})
    program.fabric.load(folder / "marked", state := {"seen": sk.PerRank(0)})
    assert state["seen"].value == 10 + dist.get_rank()
    with pytest.warns(sk.CheckpointWarning, match="PerRank inside 'counts'"):
        program.fabric.save(folder / "marked", {"counts": state})


def fabric_sharded(folder):
    size = dist.get_world_size()
    check_fabric(folder, (2, 2, True) if size == 4 else (size, 1, True))
    check_fabric(folder, (1, size, False), [Program.by_itself])
    program = Program((size, 1, True))
    average = {"weight": program.net.last.weight.detach().clone()}
    program.fabric.save(folder / "average", {"model": program.model, "average": average})
    average["weight"].zero_()
    state = {"average": average, "absent": 0}
    with pytest.raises(KeyError, match="lacks .'absent'"):
        program.fabric.load(folder / "average", state)
    assert list(program.fabric.load(folder / "average", state, strict=False)) == ["model"]
    assert torch.equal(state["average"]["weight"].to_local(), program.net.last.weight.to_local())


def fabric_on_other_ranks(folder):
    """After `fabric_sharded` on another number of ranks."""
    saved = list((folder.parent / "fabric_sharded").glob("by_itself*"))
    assert len(saved) == 2
    for each in saved:
        for mesh in (2, 1, True), None:
            program = Program(mesh)
            program.fabric.load(each / "broken", program.state)
            assert_equal(whole(program.net, program.optimizer), torch.load(each / "expected.pt"), each, mesh)


def fabric_without_the_plugin_is_as_it_was(folder):
    program = Program((2, 1, True), has_plugin=False)
    program.step(torch.randn(3, 11))
    program.fabric.save(folder, {"model": program.model, "optimizer": program.optimizer})
    assert (folder / "meta.pt").is_file()
    with pytest.raises(NotImplementedError):
        program.fabric.strategy.checkpoint_io = lightning.fabric.plugins.TorchCheckpointIO()
    ours = Program((2, 1, True))
    ours.fabric.load(folder, {"model": ours.model, "optimizer": ours.optimizer})
    assert_equal(whole(ours.net, ours.optimizer), whole(program.net, program.optimizer))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", sk.CheckpointWarning)
    warnings.filterwarnings("ignore", "The run has spent")  # It saves far more often than it trains.
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for job in sys.argv[2:]:
        globals()[job](Path(sys.argv[1], job))
        dist.barrier()
