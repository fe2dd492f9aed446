"""Programs for four ranks that train with torch.distributed.pipelining: `pipeline_jobs.py FOLDER PROGRAM...`.

Smaller pipelines use the first ranks. The judges are an unbroken run, and what PyTorch gathers from the stages.
"""

import contextlib
import copy
import dataclasses
import functools
import sys
import warnings
from collections import OrderedDict
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import statekeep as sk
from support import assert_same

LAYERS = "first", "second", "third", "last"
WIDTH, BATCH, MICROBATCHES, STEPS, STOP = 6, 8, 4, 8, 3
RATES = {"last": 0.03, "weight": 0.02, "bias": 0.01}
"""By group. Only one stage has the first."""
CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Split:
    stages: tuple[tuple[str, ...], ...]
    length: int
    """In ranks. With more stages than that, the schedule is interleaved."""
    shards: int = 1
    is_traced: bool = False

    @property
    def size(self):
        return self.length * self.shards


def _cut(*ends):
    return tuple(LAYERS[start:stop] for start, stop in zip((0, *ends), (*ends, len(LAYERS)), strict=True))


ONE, TWO, THREE, FOUR = Split(_cut(), 1), Split(_cut(2), 2), Split(_cut(1, 3), 3), Split(_cut(1, 2, 3), 4)
UNEVEN, INTERLEAVED = Split(_cut(1), 2), Split(_cut(1, 2, 3), 2)
SHARDED, TRACED = Split(_cut(2), 2, shards=2), Split(_cut(2), 2, is_traced=True)


@functools.cache
def _group(*ranks):
    return dist.new_group(list(ranks))


@functools.cache
def _mesh(length, shards):
    return DeviceMesh("cpu", torch.arange(length * shards).reshape(length, -1), mesh_dim_names=("stages", "shards"))


class Killed(Exception):
    pass


class Decay:
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, step):
        return self.rate**step


def worker(split, **options):
    """Every process must call this. It gives None to those that the split leaves idle."""
    groups = _group(*range(split.size)), _group(*{0, split.size - 1}), _mesh(split.length, split.shards)
    return Worker(split, *groups, **options) if dist.get_rank() < split.size else None


class Worker:
    """One that `is_blank` starts with other values and settings than any saved one."""

    def __init__(self, split, group, ends, mesh, *, is_blank=False, is_tied=False, dropout=0.0, is_reversed=False):
        self.split, self.group, self._ends, self._is_tied = split, group, ends, is_tied
        torch.manual_seed(0)
        self.loader = DataLoader(torch.randn(STEPS * BATCH, WIDTH), batch_size=BATCH)
        torch.manual_seed(1 + is_blank)
        layers = {name: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(dropout)) for name in LAYERS}
        if dropout:
            layers["second"].append(nn.BatchNorm1d(WIDTH))
        if is_tied:
            layers["last"][0].weight = layers["first"][0].weight
        self._place = mesh["stages"].get_local_rank()
        self.model, self._schedule = self._pipeline(layers, mesh)
        torch.manual_seed(dist.get_rank())

        members = {}
        for name, parameter in self.model.named_parameters():
            members.setdefault("last" if name == "last.0.bias" else name.rpartition(".")[2], []).append(parameter)
        self._groups = [name for name in RATES if name in members][:: -1 if is_reversed else 1]
        groups = [{"params": members[name], "lr": RATES[name] * (1 + is_blank)} for name in self._groups]
        self.optimizer = torch.optim.AdamW(groups)
        decays = [Decay(1 - RATES[name] * (1 + is_blank)) for name in self._groups]
        self.scheduler = lr_scheduler.LambdaLR(self.optimizer, decays)
        self.state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def _pipeline(self, layers, mesh):
        split, group = self.split, mesh["stages"].get_group()
        if split.size == 1:
            return nn.Sequential(OrderedDict(layers)), None
        if split.is_traced:
            cuts = {names[0]: pipelining.SplitPoint.BEGINNING for names in split.stages[1:]}
            example = (torch.zeros(BATCH // MICROBATCHES, WIDTH),)
            pipe = pipelining.pipeline(nn.Sequential(OrderedDict(layers)), example, split_spec=cuts)
            stages = [pipe.build_stage(self._place, CPU, group)]
        else:
            stages = []
            for number in range(self._place, len(split.stages), split.length):
                module = nn.Sequential(OrderedDict((name, layers[name]) for name in split.stages[number]))
                module = fully_shard(module, mesh=mesh["shards"]) if split.shards > 1 else module
                stages.append(pipelining.PipelineStage(module, number, len(split.stages), CPU, group=group))
        if len(stages) == 1:
            return stages[0].submod, pipelining.Schedule1F1B(stages[0], MICROBATCHES, nn.functional.mse_loss)
        model = nn.ModuleDict({name: layer for stage in stages for name, layer in stage.submod.named_children()})
        return model, pipelining.ScheduleInterleaved1F1B(stages, MICROBATCHES, nn.functional.mse_loss)

    def backward(self, batch):
        if self._schedule is None:
            nn.functional.mse_loss(self.model(batch), batch).backward()
            return
        self._schedule.step(*[batch] * (self._place == 0), target=batch)
        for name, parameter in self.model.named_parameters():
            if self._is_tied and name in ("first.0.weight", "last.0.weight") and parameter.requires_grad:
                dist.all_reduce(parameter.grad, group=self._ends)

    def step(self, batch):
        self.backward(batch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def run(self, folder, **options):
        return sk.Run(folder, self.state, group=self.group, every=STOP, background=False, **options)

    def train(self, folder, *, killed_at=None, on_entering=lambda: None, each_step=lambda step: None):
        """Returns the steps that it took."""
        steps = []
        with contextlib.suppress(Killed), self.run(folder) as run:
            on_entering()
            for batch in run.batches(self.loader):
                if run.step == killed_at:
                    raise Killed
                steps.append(run.step)
                each_step(run.step)
                self.step(batch)
        return steps

    def own(self):
        """By each parameter's name, all that training it depends on."""
        found, scheduler = {}, self.scheduler.state_dict()
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            groups = enumerate(self.optimizer.param_groups)
            number, group = next(pair for pair in groups if any(each is parameter for each in pair[1]["params"]))
            found[name] = {
                "value": _full(parameter),
                "buffers": list(self.model.get_submodule(name.rpartition(".")[0]).buffers()),
                "is_trained": parameter.requires_grad,
                "slots": {key: _full(slot) for key, slot in sorted(self.optimizer.state.get(parameter, {}).items())},
                "settings": {key: group[key] for key in sorted(group) if key != "params"},
                "schedule": {key: item[number] if type(item) is list else item for key, item in scheduler.items()},
            }
        assert {len(item) for item in scheduler.values() if type(item) is list} == {len(self.optimizer.param_groups)}
        return copy.deepcopy(found)

    def check(self, whole):
        own = self.own()
        assert_same(own, {name: whole[name] for name in own})

    def check_closely(self, whole):
        for name, found in self.own().items():
            torch.testing.assert_close(found["value"], whole[name]["value"])
            assert found["settings"] == whole[name]["settings"]


def _full(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def gathered(each):
    """Every process must call this."""
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, each.own() if each else {})
    return {name: found for part in parts for name, found in part.items()}


def trained(split, folder, *, killed_at=None, each_step=lambda each, step: None, **options):
    if each := worker(split, **options):
        each.train(folder, killed_at=killed_at, each_step=functools.partial(each_step, each))
    return gathered(each)


@contextlib.contextmanager
def _not_bit_identical():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sk.CheckpointWarning)
        yield
    texts = [str(each.message) for each in caught if each.category is sk.CheckpointWarning]
    assert len(texts) == (dist.get_rank() == 0), texts
    assert all("no longer bit-identical" in text for text in texts), texts


def resumes_exactly(folder):
    cases = [(TWO, {"is_tied": True}), (THREE, {}), (INTERLEAVED, {}), (SHARDED, {}), (TRACED, {})]
    for number, (split, options) in enumerate([*cases, (TWO, {"dropout": 0.3})]):
        unbroken = trained(split, folder / f"unbroken{number}", **options)
        trained(split, folder / f"broken{number}", killed_at=STOP + 1, **options)
        if again := worker(split, is_blank=True, **options):
            assert again.train(folder / f"broken{number}") == list(range(STOP, STEPS))
            again.check(unbroken)


MOVES = {
    (TWO, False): [THREE, FOUR, ONE, UNEVEN, INTERLEAVED, SHARDED, TRACED],
    (ONE, False): [TWO],
    (SHARDED, False): [THREE, FOUR, ONE],
    (INTERLEAVED, False): [TWO],
    (TRACED, False): [THREE],
    (TWO, True): [THREE, ONE],
    (ONE, True): [TWO],
}


def moves_by_restore(folder):
    for number, ((source, is_tied), targets) in enumerate(MOVES.items()):
        if saver := worker(source, is_tied=is_tied):
            for batch in list(saver.loader)[:STOP]:
                saver.step(batch)
            sk.save(saver.state, folder / str(number), group=saver.group)
        saved = gathered(saver)
        for split in source, *targets:
            if each := worker(split, is_tied=is_tied, is_blank=True, is_reversed=split in (THREE, ONE)):
                sk.restore(each.state, folder / str(number), group=None if split is ONE else each.group)
                each.check(saved)


def moves_in_a_run(folder):
    """It then trains on as one process does."""
    unbroken = {is_tied: trained(ONE, folder / f"unbroken{is_tied}", is_tied=is_tied) for is_tied in (False, True)}
    for number, ((source, is_tied), targets) in enumerate(MOVES.items()):
        saved = trained(source, folder / str(number), killed_at=STOP, is_tied=is_tied)
        for fork, split in enumerate(targets):
            if each := worker(split, is_tied=is_tied, is_blank=True):
                expected = contextlib.nullcontext() if split is TRACED else _not_bit_identical()
                with expected, each.run(folder / f"{number}-{fork}", start_from=folder / str(number)) as run:
                    each.check(saved)
                    for batch in run.batches(each.loader):
                        each.step(batch)
                assert run.step == STEPS
                each.check_closely(unbroken[is_tied])


def switches_follow_their_names(folder):
    def freeze(each, step):
        for name, parameter in each.model.named_parameters():
            if step == 1 and name in ("first.0.weight", "second.0.bias", "last.0.weight"):
                parameter.requires_grad_(False)

    for number, (source, split) in enumerate([(TWO, UNEVEN), (TWO, FOUR), (THREE, ONE), (ONE, TWO)]):
        saved = trained(source, folder / str(number), killed_at=STOP, each_step=freeze, is_tied=True)
        assert sum(not found["is_trained"] for found in saved.values()) == 3
        if each := worker(split, is_blank=True, is_tied=True):
            with _not_bit_identical():
                each.train(folder / str(number), killed_at=STOP, on_entering=functools.partial(each.check, saved))
            each.check(saved)


def gradients_stay_with_their_parameters(folder):
    """All layers have one shape, so a gradient would fit any."""

    def gradients(each):
        return {name: None if one.grad is None else _full(one.grad) for name, one in each.model.named_parameters()}

    cases = [
        (TWO, TWO, False),
        (TWO, INTERLEAVED, False),
        (TWO, TWO, True),
        (SHARDED, SHARDED, False),
        (TWO, ONE, False),
    ]
    for number, (source, split, is_reversed) in enumerate(cases):
        if saver := worker(source):
            with saver.run(folder / str(number)) as run:
                saver.backward(next(iter(saver.loader)))
                run.save(step=1)
            pending = gradients(saver)
        dist.barrier()
        if each := worker(split, is_blank=True, is_reversed=is_reversed):
            is_same = split is source and not is_reversed
            with contextlib.nullcontext() if is_same else _not_bit_identical(), each.run(folder / str(number)):
                assert_same(found := gradients(each), pending if is_same else dict.fromkeys(found))


class Tracker:
    def __init__(self):
        self.best, self.worst, self.seen = None, None, []

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def entries_of_one_stage_follow_it(folder):
    def with_extras(split):
        if (each := worker(split)) and dist.get_rank() == split.size - 1:
            each.loader = sk.resumable(each.loader)
            each.state |= {"tracker": Tracker(), "loader": each.loader, "log": {}}
        return each

    def track(each, step):
        if "tracker" in each.state:
            each.state["tracker"].best = torch.tensor(float(step))
            each.state["tracker"].seen.append(torch.tensor(step))
            each.state["log"][step] = torch.ones(2)

    if saver := with_extras(TWO):
        saver.train(folder / "run", killed_at=STOP, each_step=functools.partial(track, saver))
    for number, split in enumerate([TWO, THREE, ONE]):
        dist.barrier()
        if each := with_extras(split):
            expected = contextlib.nullcontext() if split is TWO else _not_bit_identical()
            with expected, each.run(folder / str(number), start_from=folder / "run") as run:
                assert len(list(run.batches(each.loader))) == STEPS - STOP
            if dist.get_rank() < split.size - 1:
                assert list(each.state) == ["model", "optimizer", "scheduler"]
            else:
                due = {"best": torch.tensor(STOP - 1.0), "worst": None, "seen": list(torch.arange(STOP))}
                assert_same(each.state["tracker"].state_dict(), due)
                assert list(each.state["log"]) == list(range(STOP))


def a_stage_may_gain_a_group(folder):
    def train(each, folder, killed_at=None):
        late = each.optimizer.param_groups.pop(0) if "last" in dict(each.model.named_children()) else None
        del each.state["scheduler"]
        each.scheduler = lr_scheduler.LambdaLR(torch.optim.SGD([torch.zeros(1)]), Decay(1))

        def unfreeze(step):
            if late and step == 1:
                each.optimizer.add_param_group(late)

        each.train(folder, killed_at=killed_at, each_step=unfreeze)
        return each.model.state_dict(), each.optimizer.state_dict()["param_groups"]

    unbroken, broken, again = (worker(TWO) for _ in range(3))
    if unbroken:
        due = train(unbroken, folder / "unbroken")
        train(broken, folder / "broken", STOP)
        assert_same(train(again, folder / "broken")[0], due[0])


class Halving(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.floors = [group["lr"] / 10 for group in optimizer.param_groups]
        super().__init__(optimizer)

    def get_lr(self):
        self.floors = [floor / 2 for floor in self.floors]
        return self.floors


class ByHand:
    def __init__(self, optimizer):
        self.driven, self.floors = optimizer, [group["lr"] / 10 for group in optimizer.param_groups]

    step = Halving.get_lr

    def state_dict(self):
        return {"floors": self.floors}

    def load_state_dict(self, state):
        vars(self).update(state)


def a_list_that_cannot_follow_is_named(folder):
    for cls in Halving, ByHand:
        _check_a_list_that_cannot_follow(folder / cls.__name__, cls)


def _check_a_list_that_cannot_follow(folder, cls):
    def with_halving(split):
        if each := worker(split):
            each.state["scheduler"] = cls(each.optimizer)
        return each

    if saver := with_halving(TWO):
        saver.state["scheduler"].step()
        sk.save(saver.state, folder, group=saver.group)
    dist.barrier()
    if each := with_halving(TWO):
        sk.restore(each.state, folder, group=each.group)
        assert each.state["scheduler"].floors == saver.state["scheduler"].floors
    if each := with_halving(Split(TWO.stages[::-1], 2)):  # Rank 1 now has the first of the joined groups.
        each.state["scheduler"].floors = [1.0] * len(each.optimizer.param_groups)
        with pytest.warns(sk.CheckpointWarning, match="(?s)floors.*an item for each group"):
            sk.restore(each.state, folder, group=each.group)
    if each := with_halving(ONE):
        with pytest.warns(sk.CheckpointWarning) as caught:
            sk.restore(each.state, folder)
        assert any("an item for each group" in str(one.message) and "floors" in str(one.message) for one in caught)
        own = each.state["scheduler"].floors = [1.0, 2.0, 3.0]
        sk.restore(each.state, folder, exclude="scheduler/floors")
        assert each.state["scheduler"].floors == own


def misfits_are_raised_on_all_ranks(folder):
    def lacks_a_layer(each):
        each.state["model"] = nn.ModuleDict({n: one for n, one in each.model.named_children() if n != "third"})

    def has_one_more(each):
        each.state["extra"] = nn.Linear(1, 1)

    def has_no_optimizer(each):
        each.state |= {"optimizer": None, "scheduler": None}

    def mixes_groups(each):
        each.state |= {"optimizer": torch.optim.AdamW(each.model.parameters()), "scheduler": None}

    trained(TWO, folder, killed_at=STOP)
    edits = {lacks_a_layer: "third", has_one_more: "extra", has_no_optimizer: "optimizer", mixes_groups: "grouped"}
    for edit, word in edits.items():
        if each := worker(THREE, is_blank=True):
            if dist.get_rank() == 1:
                edit(each)
            before = each.own()
            with pytest.raises(sk.MismatchError, match=word):
                sk.restore(each.state, folder, group=each.group)
            with pytest.raises(sk.MismatchError, match=word), each.run(folder):
                pass
            each.check(before)


def main(folder, programs):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    torch.set_num_threads(1)
    warnings.simplefilter("error", sk.CheckpointWarning)
    warnings.filterwarnings("ignore", "The run has spent")  # It saves far more often than it trains.
    for name in programs:
        globals()[name](folder / name)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
