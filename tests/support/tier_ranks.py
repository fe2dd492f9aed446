"""Three ranks with a local folder each: `tier_ranks.py ROOT PHASE` is killed there, and `tier_ranks.py ROOT` checks."""

import os
import pathlib
import shutil
import signal
import sys
import threading
import time
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import statekeep as sk
from statekeep.native import commit, copying
from statekeep.run.history import History
from statekeep.run.tier.drain import Drain
from statekeep.run.tier.machine import MachineFolder

PHASES = {
    # Where step 4's save is cut short, on which rank, and whether it has then been committed locally and been drained.
    "before the local commit": (commit.Transaction, "commit", 0, False, False),
    "before the drain": (Drain, "_choose", 0, True, False),
    "among the files": (copying, "copy_data_file", 1, True, False),
    "before the manifest": (Drain, "_finish", 0, True, False),
    "before pruning": (History, "note_saved", 0, True, True),
    "before tidying": (MachineFolder, "remove", 2, True, None),
}


def train(root, local="fast{rank}", *, each_step=lambda run, step: None, **options):
    """Returns the step that it resumed from, and the bytes that it ends with."""
    torch.manual_seed(dist.get_rank())
    state = {
        "shards": distribute_tensor(torch.zeros(9, 5000), MESH, [Shard(0)]),
        "replicas": {name: torch.zeros(9000) for name in "abc"},
        "frozen": distribute_tensor(torch.ones(9, 5000), MESH, [Shard(0)]),
    }
    options = {"every": 2, "keep": sk.Keep(last=1), "local": local and root / local, "timeout": 60, **options}
    with sk.Run(root / "run", state, **options) as run:
        for step in run.steps(6):
            state["shards"].to_local().add_(torch.rand(3, 5000))
            for replica in state["replicas"].values():
                dist.all_reduce(change := torch.rand(9000))
                replica += change
            each_step(run, step + 1)
    tensors = state["shards"].to_local(), *state["replicas"].values()
    return run.resumed and run.resumed.step, [tensor.numpy().tobytes() for tensor in tensors]


def be_killed(root, phase):
    owner, name, rank, *_ = PHASES[phase]
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())

    def kill(*_, **__):
        time.sleep(0.2)  # The other ranks get as far as they can.
        for pid in sorted(pids, key=os.getpid().__eq__):
            os.kill(pid, signal.SIGKILL)

    def each_step(run, step):
        if step == 4:
            run.wait()
            if dist.get_rank() == rank:
                setattr(owner, name, kill)
        if step == 5:
            threading.Event().wait(60)

    train(root, each_step=each_step)


def on_rank_0(work):
    dist.barrier()
    if dist.get_rank() == 0:
        work()
    dist.barrier()


def check_after_kills(root, unbroken):
    """The run's folder must be at its old path, so each case gets the killed job's files copied back there."""
    for phase, (*_, is_committed, is_drained) in PHASES.items():
        folder, kept = root / phase, root / f"{phase}, kept"
        on_rank_0(lambda folder=folder, kept=kept: folder.rename(kept))
        drained = sk.Run(kept / "run").latest.step
        assert is_drained is None or drained == (4 if is_drained else 2), phase
        for lost in ([], [0], [1], [2], [0, 1, 2], "swapped"):

            def prepare(folder=folder, kept=kept, lost=lost):
                shutil.rmtree(folder, ignore_errors=True)
                shutil.copytree(kept, folder)
                if lost == "swapped":
                    for old, new in ("0x", "10", "x1"):
                        (folder / f"fast{old}").rename(folder / f"fast{new}")
                for rank in lost if lost != "swapped" else ():
                    shutil.rmtree(folder / f"fast{rank}")

            on_rank_0(prepare)
            resumed, ended = train(folder)
            assert resumed == (4 if is_committed and lost in ([], "swapped") else drained), (phase, lost, resumed)
            assert ended == unbroken, (phase, lost)
            dist.barrier()
            assert [step.step for step in sk.Run(folder / "run").checkpoints] == [6]
            assert [path.name[:13] for path in folder.glob(f"fast{dist.get_rank()}/*/*")] == ["step_00000006"]


def check_a_slow_drain(root, local):
    """No rank waits for rank 1's drain, which skips to the end. Unchanged arrays are linked on every machine."""
    may_go, send = threading.Event(), copying.copy_data_file
    if dist.get_rank() == 1:
        copying.copy_data_file = lambda *args: may_go.wait(60) and send(*args)

    def each_step(run, step):
        if step == 6:
            run._entered().checkpointer.wait()
            may_go.set()

    keep = sk.Keep(last=9, every=3)
    ended = train(root, local, each_step=each_step, every=1, keep=keep, link_unchanged=True)[1]
    copying.copy_data_file = send
    drained = [step.step for step in sk.Run(root / "run").checkpoints]
    assert {3, 6} <= set(drained) and 4 not in drained, drained
    assert sk.verify(root / "run")
    assert list((root / "run" / "step_00000006").glob(f"unchanged*-rank{dist.get_rank()}-*"))
    return ended


if __name__ == "__main__":
    dist.init_process_group("gloo")
    warnings.simplefilter("error", sk.CheckpointWarning)
    warnings.filterwarnings("ignore", "The run has spent")  # It saves far more often than it trains.
    MESH, top = init_device_mesh("cpu", (3,)), pathlib.Path(sys.argv[1])
    if sys.argv[2:]:
        be_killed(top / sys.argv[2], sys.argv[2])
    else:
        expected = train(top / "unbroken", None)[1]
        check_after_kills(top, expected)
        assert check_a_slow_drain(top / "a folder each", "fast{rank}") == expected
        assert check_a_slow_drain(top / "two machines", f"fast{dist.get_rank() // 2}") == expected
        assert train(top / "auto", "fast", every="auto")[1] == expected
    dist.destroy_process_group()
