"""DDP is stopped and resumed, and judged by a loop with no statekeep in it: `ddp_jobs.py NAME FOLDER`."""

import contextlib
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import statekeep as sk
from statekeep.adapters.torch import gradients
from support import raw_bytes

STEPS = 5


class Net(nn.Module):
    def __init__(self, has_spare):
        super().__init__()
        self.last, self.first, self.norm = nn.Linear(53, 37), nn.Linear(11, 53), nn.BatchNorm1d(53)
        self.spare = nn.Linear(53, 53) if has_spare else None

    def forward(self, batch, uses_spare=False):
        hidden = self.norm(self.first(batch)).tanh() + self.norm.running_mean.clone()
        return self.last(nn.functional.dropout(self.spare(hidden) if uses_spare else hidden, 0.1))


class Program:
    def __init__(self, *habits, **options):
        torch.manual_seed(0)
        self.habits, self.net, self.heard = habits, (Words if "sparse" in habits else Net)("spare" in habits), []
        self.ddp = self.model = DistributedDataParallel(self.net, **options)
        self.optimizer = (torch.optim.SGD if "sparse" in habits else torch.optim.AdamW)(self.net.parameters(), 0.01)
        torch.manual_seed(1 + dist.get_rank())
        if "compiled" in habits:
            self.model = torch.compile(self.ddp, backend="eager")
        self.critic = (
            DistributedDataParallel(nn.Sequential(nn.Linear(37, 29), nn.Linear(29, 7))) if "two" in habits else None
        )
        if self.critic:
            self.optimizer.add_param_group({"params": self.critic.parameters()})
        if "hooks" in habits:
            self.net.first.weight.register_hook(lambda _: self.heard.append("gradient"))
            self.ddp.register_comm_hook(None, self.reduce)
        if "warm-up" in habits:
            for step in range(2):
                self.step(step)
        self.state = {"model": self.net if "bare" in habits else self.model, "optimizer": self.optimizer}
        if "own names" in habits:
            self.state = {f"stage{dist.get_rank() // 3}": self.state}
        self.state["critic"] = self.critic and self.critic.module

    def reduce(self, _, bucket):
        self.heard.append("bucket")
        return allreduce_hook(None, bucket)

    def step(self, step):
        waits = "no_sync" in self.habits and step % 2 == 0
        with self.ddp.no_sync() if waits else contextlib.nullcontext():
            out = self.model(torch.randn(8, 11), waits and "spare" in self.habits)
            (self.critic(out) if self.critic else out).square().mean().backward()
        if not waits:
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none="zeros" not in self.habits)
        if "validates" in self.habits:
            with torch.no_grad():
                self.model(torch.randn(8, 11))

    def run(self, folder, steps):
        with sk.Run(folder, self.state) as run:
            for step in run.steps(steps):
                self.step(step)
        return self

    def result(self):
        return raw_bytes.of([self.net, self.critic, self.optimizer, torch.get_rng_state()])


def unbroken(*habits, **options):
    program = Program(*habits, **options)
    for step in range(STEPS):
        program.step(step)
    return program


def check(folder, stops, *habits, **options):
    whole, heard = unbroken(*habits, **options), []
    expected = whole.result()
    for stop in (*stops, STEPS):
        program = Program(*habits, **options).run(folder, stop)
        heard += program.heard
    assert program.result() == expected, (stops, habits, options)
    assert heard == whole.heard


def three(folder):
    small = {"bucket_cap_mb": 0.002}
    cases = [
        ((1, 2, 4), (), {}),
        ((3,), ("bare", "hooks"), small),
        ((1, 3), ("zeros", "validates"), {"gradient_as_bucket_view": True}),
        ((1, 2, 3), ("no_sync", "bare"), {"gradient_as_bucket_view": True, **small}),
        ((1,), ("no_sync", "spare"), {"find_unused_parameters": True}),
        ((1,), ("spare",), {"static_graph": True, **small}),
        ((1, 2, 3), (), {"static_graph": True}),
        ((2,), ("warm-up",), {}),
        ((1, 2), ("two",), {"broadcast_buffers": False}),
        ((1, 2, 3), ("no_sync", "zeros"), {}),
        ((2,), (), {"find_unused_parameters": True, "gradient_as_bucket_view": True}),
    ]
    for number, (stops, habits, options) in enumerate(cases):
        check(folder / str(number), stops, *habits, **options)
    for further in saves_change_nothing, wrapped_after_entering, a_step_with_no_record_drifts, other_options_warn:
        further(folder / further.__name__)


def four(folder):
    check(folder / "plain", (1, 2), "bare", "two")
    check(folder / "accumulating", (3,), "no_sync", bucket_cap_mb=0.002)
    check(folder / "sparse", (1, 3), "sparse")
    stages = dist.new_group([0, 1, 2]), dist.new_group([3])
    check(folder / "stages", (1, 2), "own names", process_group=stages[dist.get_rank() == 3])


class Words(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.last, self.table, self.first = nn.Linear(53, 37), nn.Embedding(9, 11, sparse=True), nn.Linear(11, 53)

    def forward(self, batch, _):
        return self.last(self.first(batch + self.table(torch.randint(9, (8,)))))


def compiled(folder):
    check(folder / "compiled", (1, 3), "compiled")


def saves_change_nothing(folder):
    """The first save is before any backward pass."""
    expected, program = unbroken().result(), Program()
    with sk.Run(folder, program.state) as run:
        run.save(step=0)
    program = Program()
    with sk.Run(folder, program.state, every=1) as run:
        for step in run.steps(STEPS):
            program.step(step)
    assert program.result() == expected


def wrapped_after_entering(folder):
    expected = unbroken().result()
    for stop in 2, STEPS:
        program = Program("bare")
        with sk.Run(folder, program.state) as run:
            program.ddp = program.model = DistributedDataParallel(program.net, init_sync=False)
            for step in run.steps(stop):
                program.step(step)
    assert program.result() == expected


def a_step_with_no_record_drifts(folder):
    """Early releases stored none. This also shows that the other checks can fail."""
    expected = unbroken()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gradients.TorchGradients, "ddp_records", lambda *_: [])
        Program().run(folder, 2)
    resumed = Program().run(folder, STEPS)
    assert not torch.equal(resumed.net.last.weight, expected.net.last.weight)
    torch.testing.assert_close(resumed.net.last.weight, expected.net.last.weight)


def other_options_warn(folder):
    Program().run(folder / "size", 2)
    with pytest.warns(sk.CheckpointWarning, match="buckets.* cannot be put back.*options have changed"):
        Program(bucket_cap_mb=0.002).run(folder / "size", 3)
    in_buckets = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
    Program("zeros", **in_buckets).run(folder / "views", 2)
    with pytest.warns(sk.CheckpointWarning, match="gradient_as_bucket_view had put gradients"):
        Program("zeros", **in_buckets).run(folder / "views", 3)


if __name__ == "__main__":
    warnings.simplefilter("error", sk.CheckpointWarning)
    warnings.filterwarnings("ignore", "The run has spent")  # It saves far more often than it trains.
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](Path(sys.argv[2]))
    dist.barrier()
