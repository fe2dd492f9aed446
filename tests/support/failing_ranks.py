"""Jobs in which a rank dies, is slow, or has another disk. No launcher watches them, so the others outlive it."""

import contextlib
import errno
import itertools
import os
import signal
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

import statekeep as sk
from statekeep.distributed import pulse
from statekeep.distributed.exchange import Exchange
from statekeep.native import commit, folder_writer
from statekeep.storage.local import system
from statekeep.storage.local.path import LocalPath
from support import forking
from support.servers import free_port

RANKS = 3
_LIMIT = 120
_starting = threading.Lock()


def launch(program, folder, *args, ranks=RANKS, backend="gloo", store="file"):
    """Returns the exit codes, with None for a rank that never ended. A store in a file outlives rank 0."""
    folder.mkdir(exist_ok=True)
    with _starting:
        address = f"file://{folder}/store" if store == "file" else f"tcp://127.0.0.1:{free_port()}"
        processes = [forking.start(_main, rank, ranks, backend, address, program, folder, args) for rank in range(ranks)]
    deadline = time.monotonic() + _LIMIT
    while True:
        with _starting:  # Starting a process polls all the others, and two threads must not poll one.
            codes = [process.exitcode for process in processes]
            if None not in codes or time.monotonic() > deadline:
                for process in processes:
                    process.kill()
                return codes
        time.sleep(0.1)


def side_by_side(work, cases):
    """These jobs spend most of their time waiting."""
    with ThreadPoolExecutor(10) as pool:
        return dict(zip(cases, pool.map(work, cases), strict=True))


def output(folder, rank):
    return (folder / f"output{rank}").read_text()


def _main(rank, ranks, backend, address, program, folder, args):
    global RANK
    RANK, os.environ["GLOO_SOCKET_IFNAME"] = rank, "lo"
    with open(folder / f"output{rank}", "w") as file:
        os.dup2(file.fileno(), 2)
    dist.init_process_group(backend, address, timedelta(seconds=600), ranks, rank)
    program(folder, *args)


def _die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def _before(owner, name, action):
    """Call `action` before each call of a function."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: (action(), original(*args, **options))[1])
    return lambda: setattr(owner, name, original)


def _wait_for(path):
    while not path.exists():
        time.sleep(0.02)


# A pipeline's save.


def stage(rank, steps):
    """Each stage has layers of its own. All have `seen`, which differs between them, and `steps`, which does not."""
    torch.manual_seed(rank)
    model = torch.nn.ModuleDict({f"layer{rank}": torch.nn.Linear(3, 3)})
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        model[f"layer{rank}"](torch.ones(3)).sum().backward()
        optimizer.step()
    seen, count = torch.tensor([rank, steps]), torch.tensor(steps)
    return {"model": model, "optimizer": optimizer, "seen": seen, "steps": count}


def count_rounds(folder):
    rounds = []
    _before(Exchange, "gather", lambda: rounds.append(None))
    sk.save(stage(RANK, 1), folder / "checkpoint", group=dist.group.WORLD)
    (folder / f"rounds{RANK}").write_text(str(len(rounds)))


def die_in_a_save(folder, victim, phase):
    """Save after one step, and lose a rank while saving after two. A number is a round of messages."""
    sk.save(stage(RANK, 1), folder / "checkpoint", group=dist.group.WORLD)
    state, write, rounds = stage(RANK, 2), folder_writer.DataFileWriter.write, itertools.count()
    dist.barrier()
    if victim == RANK:
        if phase == "arrival":
            _die()
        elif isinstance(phase, int):  # Rank 0 has heard every rank, and any other has sent its message.
            _before(Exchange, "scatter", lambda: next(rounds) == phase and _die())
        elif phase == "stuck":
            _before(folder_writer.DataFileWriter, "write", lambda: _wait_for(folder / "ended0"))
        elif phase == "writing":
            system.sync_file = _die
        elif phase == "written":
            folder_writer.DataFileWriter.write = lambda *args: _die(write(*args))
        elif phase == "commit":
            os.replace = _die
        elif phase == "committed":
            replace = os.replace
            os.replace = lambda *args: _die(replace(*args))
        else:
            commit._resolve_marker = _die
    try:
        sk.save(state, folder / "checkpoint", group=dist.group.WORLD, timeout=4)
    except sk.CheckpointError:
        traceback.print_exc(limit=0, chain=False)
    (folder / f"ended{RANK}").touch()


# Signals.


def lose_a_rank_and_get_sigterm(folder, victim, where):
    """The run's timeout is ten minutes. Once the victim is dead, the others get SIGTERM, as they do from torchrun."""
    pulse.SECONDS_TO_ANSWER[pulse.Doubt.SOME] = 4
    stuck_with = dist.new_group([0, 1])

    def die():
        (folder / "dead").touch()
        _die()

    def terminate():
        _wait_for(folder / "dead")
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=terminate, daemon=True).start()
    state = {"own": sk.PerRank(torch.zeros(3))}
    with sk.Run(folder / "run", state, every=1, background=where != "foreground") as run:
        for step in run.steps(9):
            if step == 1:
                run.wait()
                dist.barrier()
                if victim == RANK and where in ("agreement", "collective"):
                    die()
                if victim == RANK:
                    _before(folder_writer.DataFileWriter, "write", die)
                if where == "collective":  # Each waits for the other, in a call that no signal handler interrupts.
                    dist.recv(torch.ones(1), 1 - RANK, stuck_with)
            if step == 2 and where == "exception":
                _wait_for(folder / "dead")
                raise KeyError("as a collective would")
            if step == 2 and where == "waiting":
                run.wait()


def _slowly(owner, name, seconds):
    """The calls that come in the next `seconds` are slow, one at a time."""
    disk, end = threading.Lock(), []

    def delay():
        with disk:
            end[:] = end or [time.monotonic() + seconds]
            time.sleep(0.4 * (time.monotonic() < end[0]))

    return _before(owner, name, delay)


def _many_blocks():
    return {"own": sk.PerRank(torch.full((18 << 20,), float(RANK)))}


def write_slowly_and_get_sigterm(folder, slow):
    """The write outlasts both the timeout and the time in which a rank must answer after a signal."""
    state = _many_blocks() if slow == RANK else {"own": sk.PerRank(torch.ones(1))}
    dist.barrier()
    with sk.Run(folder / "run", state, every=100, timeout=3) as run:
        for _ in run.steps(9):
            if slow == RANK:
                _slowly(system, "write_at", 7)
            os.kill(os.getpid(), signal.SIGTERM)


def read_slowly(folder):
    state = _many_blocks() if RANK == 1 else {"own": sk.PerRank(torch.ones(1))}
    with sk.Run(folder / "run", state) as run:
        run.save(1)
    state["own"].value.zero_()
    if RANK == 1:
        _slowly(system, "read_at", 7)
    dist.barrier()
    with sk.Run(folder / "run", state, timeout=3):
        assert bool((state["own"].value == 1).all())


def prune_slowly(folder):
    """The other ranks are at the next save point while rank 0 removes five steps."""
    with sk.Run(folder / "run", {"w": torch.ones(1)}, every=1, keep=sk.Keep(last=9)) as run:
        list(run.steps(6))
    dist.barrier()
    with sk.Run(folder / "run", {"w": torch.ones(1)}, keep=sk.Keep(last=9), background=False, timeout=3) as run:
        run._entered().history._keep = sk.Keep(last=1)
        if RANK == 0:
            _slowly(LocalPath, "remove", 7)
        for step in run.steps(8):
            if step == 6:
                run.save()


# Folders.


def see_folders(folder):
    world, state = dist.group.WORLD, {"own": sk.PerRank(torch.ones(2))}
    (disk := folder / ("other" if RANK == 2 else "disk")).mkdir(exist_ok=True)
    os.chdir(disk)
    dist.barrier()
    with pytest.raises(sk.CheckpointError, match="Rank 2 does not see .* in run.* bucket's URL"):
        sk.Run("run", state, timeout=4).__enter__()
    with pytest.raises(sk.CheckpointError, match="Rank 0 does not see a file that rank 2 made in saved"):
        sk.save(state, "saved", group=world, timeout=4)
    with pytest.raises(sk.CheckpointError, match="Rank 2 does not see a file that rank 0 made in saved"):
        sk.save({"w": torch.ones(1)}, "saved", group=world, writers=[0], timeout=4)

    with pytest.MonkeyPatch.context() as patch:  # As NFS may, it shows rank 1 a new file only at the third look.
        looks, names, kind = itertools.count(), LocalPath.names, LocalPath.kind
        if RANK == 1:
            patch.setattr(LocalPath, "kind", lambda path: None if "probe" in path.name else kind(path))
            patch.setattr(LocalPath, "names", lambda path: names(path) if next(looks) >= 2 else [])
        with sk.Run(folder / "shared", state) as run:
            assert RANK != 1 or next(looks) >= 3
            run.save(1)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    LocalPath.create_marker = full
    with sk.Run(folder / "shared", state) as run:
        assert run.step == 1


def run_in_a_bucket(folder, url, environment):
    os.environ.update(environment)
    with sk.Run(url, {"own": sk.PerRank(torch.tensor(RANK))}) as run:
        run.save(1)


# Agreement on the host.


class _Reads(TorchFunctionMode):
    """Notes each tensor whose values are asked for, which on a GPU would wait for the device."""

    NAMES = ("item", "tolist", "cpu", "to", "numpy", "any", "__bool__", "__float__", "__int__", "equal", "data_ptr")

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.NAMES:
            self.dtypes.add(args[0].dtype)
        return function(*args, **kwargs or {})


def _stop_on_last_rank(folder, group):
    model = torch.nn.Linear(2, 2)
    optimizer, reads, steps = torch.optim.SGD(model.parameters(), 0.0), _Reads(), []
    state = {"model": sk.PerRank(model), "optimizer": sk.PerRank(optimizer)}
    with (
        pytest.raises(SystemExit, match="75"),
        sk.Run(folder, state, every=100, group=group) as run,
        contextlib.ExitStack() as watching,
    ):
        for step in run.steps(9):
            steps.append(step)
            model(torch.ones(2)).sum().backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
            if step == 0:
                watching.enter_context(reads)
            if step == 3:
                watching.close()
                if group.rank() == group.size() - 1:
                    run.stop()
    assert steps == [0, 1, 2, 3]
    return reads.dtypes


def agree_with_no_cpu_collectives(folder):
    with pytest.raises(RuntimeError, match="(?i)cpu"):
        dist.all_reduce(torch.ones(1))
    pair, other_pair = dist.new_group([1, 2]), dist.new_group([0, 1])
    assert _stop_on_last_rank(folder / "all", dist.group.WORLD) == {torch.int64}  # The agreement's own numbers.
    if RANK:
        assert _stop_on_last_rank(folder / "pair", pair) == {torch.int64}
    if RANK < 2:
        os.environ["GLOO_SOCKET_IFNAME"] = "no-such-one"
        with warnings.catch_warnings(record=True) as caught:
            assert _stop_on_last_rank(folder / "no-gloo", other_pair) == set()
        assert ["Set GLOO_SOCKET_IFNAME" in str(each.message) for each in caught] == [True] * (RANK == 0)
