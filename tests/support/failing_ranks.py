"""Jobs in which a rank dies, is slow, or has another disk. No launcher watches them, so the others outlive it."""

import contextlib
import ctypes
import errno
import itertools
import os
import signal
import sys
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
from statekeep.distributed import pulse, shared_folder
from statekeep.distributed.exchange import Exchange
from statekeep.native import commit, folder_writer
from statekeep.runtime import progress
from statekeep.storage import owner
from statekeep.storage.local import system
from statekeep.storage.local.path import LocalPath
from support import assert_same, forking
from support.servers import free_port

RANKS = 3
_LIMIT = 120
_starting = threading.Lock()


def launch(program, folder, *args, store="file"):
    """Returns the exit codes, with None for a rank that never ended. A store in a file outlives rank 0."""
    folder.mkdir(exist_ok=True)
    with _starting:
        address = f"file://{folder}/store" if store == "file" else f"tcp://127.0.0.1:{free_port()}"
        processes = [forking.start(_main, rank, address, program, folder, args) for rank in range(RANKS)]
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


def _main(rank, address, program, folder, args):
    global RANK, ADDRESS
    RANK, ADDRESS, os.environ["GLOO_SOCKET_IFNAME"] = rank, address, "lo"
    with open(folder / f"output{rank}", "w") as file:
        os.dup2(file.fileno(), 2)
    _init("gloo")
    program(folder, *args)


def _init(backend):
    dist.init_process_group(backend, ADDRESS, timedelta(seconds=600), RANKS, RANK)


def _die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def _before(holder, name, action):
    """Call `action` before each call of a function."""
    original = getattr(holder, name)
    setattr(holder, name, lambda *args, **options: (action(), original(*args, **options))[1])


def _wait_for(path):
    while not path.exists():
        time.sleep(0.02)


# A pipeline's save.


def stage(rank):
    """Each stage has layers of its own. All have `noise`, which differs between them, and `steps`, which does not."""
    torch.manual_seed(rank)
    model = torch.nn.ModuleDict({f"layer{rank}": torch.nn.Linear(3, 3)})
    optimizer = torch.optim.Adam(model.parameters())
    return {"model": model, "optimizer": optimizer, "noise": torch.zeros(3), "steps": torch.tensor(0)}


def learn(state):
    (layer,) = state["model"].values()
    layer(state["noise"].add_(torch.randn(3))).sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["steps"] += 1


def unbroken(rank, steps):
    state = stage(rank)
    for _ in range(steps):
        learn(state)
    return state


def _train_pipeline(folder, steps, before_second_save=lambda: None):
    state = stage(RANK)
    with sk.Run(folder / "run", state, every=1, keep=sk.Keep(last=1)) as run:
        for step in run.steps(steps):
            learn(state)
            if step == 1:
                run.wait()
                dist.barrier()
                before_second_save()
    return state


def count_rounds(folder):
    rounds = []
    _train_pipeline(folder, 2, lambda: _before(Exchange, "scatter", lambda: rounds.append(None)))
    (folder / f"rounds{RANK}").write_text(str(len(rounds)))


def die_in_a_save(folder, victim, phase):
    """Lose a rank while saving step 2. A number is a round of messages. The timeout is ten minutes."""

    def arm():
        write, replace, rounds = folder_writer.DataFileWriter.write, os.replace, itertools.count()
        if phase == "arrival":
            _die()
        elif isinstance(phase, int):  # Rank 0 has heard every rank, and any other has sent its message.
            _before(Exchange, "scatter", lambda: next(rounds) == phase and _die())
        elif phase == "writing":
            system.sync_file = _die
        elif phase == "written":
            folder_writer.DataFileWriter.write = lambda *args: _die(write(*args))
        elif phase == "commit":
            os.replace = _die
        elif phase == "committed":
            os.replace = lambda *args: _die(replace(*args))
        elif phase == "pruning":
            commit._remove_files = _die

    try:
        _train_pipeline(folder, 3, arm if victim == RANK else lambda: None)
    except sk.CheckpointError:
        traceback.print_exc(limit=0, chain=False)


def resume_pipelines(_, folders):
    def contents(state):
        return [state["model"].state_dict(), state["optimizer"].state_dict(), state["noise"], state["steps"]]

    for folder in folders:
        assert_same(contents(_train_pipeline(folder, 4)), contents(unbroken(RANK, 4)))


# Signals.


def _signal_the_others():
    pids = [None] * RANKS
    dist.all_gather_object(pids, os.getpid())
    return lambda: [os.kill(pid, signal.SIGTERM) for pid in pids if pid != os.getpid()]


def lose_a_rank_and_get_sigterm(folder, victim, where):
    """The others get SIGTERM as the victim goes, as they do from torchrun. The timeout is ten minutes."""
    terminate, survivors = _signal_the_others(), {*range(RANKS)} - {victim}
    state = {"own": sk.PerRank(torch.zeros(3))}

    def die():
        if where in ("entering", "collective"):
            for rank in survivors:
                _wait_for(folder / f"ready{rank}")
        terminate()
        (folder / "dead").touch()
        _die()

    if where in ("another machine", "left"):
        pulse.SECONDS_TO_ANSWER = 3
    if where == "another machine" and victim == RANK:
        owner.machine = lambda: "0" * 8
    if where == "entering":
        _before(Exchange, "gather", die if victim == RANK else (folder / f"ready{RANK}").touch)
    run = sk.Run(folder / "run", state, every=1, background=where != "foreground")
    with contextlib.suppress(LookupError if victim == RANK else ()), run:
        for step in run.steps(2 if where == "leaving" else 9):
            if step == 1:
                run.wait()
                dist.barrier()
                if victim == RANK and where == "left":
                    raise LookupError
                if victim == RANK and where in ("agreement", "collective"):
                    die()
                if victim == RANK:
                    _before(folder_writer.DataFileWriter, "write", die)
                if where == "collective":  # No signal's handler interrupts this call.
                    (folder / f"ready{RANK}").touch()
                    dist.HashStore().wait(["never"])
            if step == 2 and where == "exception":
                _wait_for(folder / "dead")
                raise KeyError("as a collective would")
            if step == 2 and where == "waiting":
                run.wait()
    terminate()  # The victim has left, and its process hangs on.
    for rank in survivors:
        while "statekeep: stopping" not in output(folder, rank):
            time.sleep(0.05)
    _die()


def lose_a_rank_in_a_plain_save(folder, victim, where):
    """The program handles SIGTERM itself: it exits while a background write is under way, or it only takes note."""
    signal.signal(signal.SIGTERM, lambda number, _: where == "exit" and sys.exit(128 + number))
    terminate = _signal_the_others()
    if victim == RANK:

        def die():
            for rank in {*range(RANKS)} - {victim} if where == "exit" else ():
                _wait_for(folder / f"ready{rank}")
            terminate()
            _die()

        _before(folder_writer.DataFileWriter, "write", die)
    state = {"own": sk.PerRank(torch.zeros(3))}
    sk.save(state, folder / "checkpoint", group=dist.group.WORLD, background=where == "exit")
    (folder / f"ready{RANK}").touch()
    time.sleep(600)


def hold_the_gil_after_sigterm(folder):
    """For several times as long as a rank has to answer, no thread of the last rank can run."""
    pulse.SECONDS_TO_ANSWER, terminate = 0.5, _signal_the_others()
    with sk.Run(folder / "run", {"own": sk.PerRank(torch.ones(1))}, every=100) as run:
        for _ in run.steps(9):
            dist.barrier()
            if RANK == 2:
                terminate()
                ctypes.PyDLL(None).sleep(4)
            while RANK < 2 and not run._entered().signals.received:
                time.sleep(0.02)


# Slow ranks.

TIMEOUT = 3
_SLOW = 2.5 * TIMEOUT


def _warm_up(folder):
    """What is imported on first use must not count against a short timeout. Only steady progress counts as work."""
    progress.LONGEST_CALL = 0
    for _ in range(2):
        with sk.Run(folder / "warm", {"own": sk.PerRank(torch.ones(1))}) as run:
            run.save(1)
    dist.barrier()


def _slowly(holder, name, seconds=0.5):
    """The calls that come in the next few seconds are slow, one at a time."""
    disk, end = threading.Lock(), []

    def delay():
        with disk:
            end[:] = end or [time.monotonic() + _SLOW]
            time.sleep(seconds * (time.monotonic() < end[0]))

    _before(holder, name, delay)


def _many_blocks_on(rank):
    return {"own": sk.PerRank(torch.ones(16 << 20 if rank == RANK else 1))}


def write_slowly_and_get_sigterm(folder, slow):
    state = _many_blocks_on(slow)
    _warm_up(folder)
    with sk.Run(folder / "run", state, every=100, timeout=TIMEOUT) as run:
        for _ in run.steps(9):
            if slow == RANK:
                _slowly(system, "write_at")
            os.kill(os.getpid(), signal.SIGTERM)


def sync_slowly(folder):
    longest_call, calls = progress.LONGEST_CALL, itertools.count()
    _warm_up(folder)
    progress.LONGEST_CALL = longest_call
    if RANK == 1:
        _before(system, "sync_file", lambda: next(calls) or time.sleep(_SLOW))
    with sk.Run(folder / "run", {"own": sk.PerRank(torch.ones(1))}, timeout=TIMEOUT) as run:
        run.save(1)


def write_another_file_slowly(folder):
    """A save must first wait for this rank's own earlier write to the same disk."""
    state = _many_blocks_on(1)
    _warm_up(folder)
    if RANK == 1:
        _slowly(system, "write_at")
        sk.save(state, folder / "own.safetensors", background=True)
    sk.save({"w": torch.ones(1)}, folder / "checkpoint", group=dist.group.WORLD, timeout=TIMEOUT)


def read_slowly(folder):
    state = _many_blocks_on(1)
    with sk.Run(folder / "run", state) as run:
        run.save(1)
    state["own"].value.zero_()
    _warm_up(folder)
    if RANK == 1:
        _slowly(system, "read_at")
    with sk.Run(folder / "run", state, timeout=TIMEOUT):
        assert bool((state["own"].value == 1).all())


def prune_slowly(folder):
    """The other ranks are at the next save point while rank 0 removes a step."""
    _warm_up(folder)
    state, keep = {"own": sk.PerRank(torch.ones(1))}, sk.Keep(last=1)
    with sk.Run(folder / "run", state, every=1, keep=keep, background=False, timeout=TIMEOUT) as run:
        for step in run.steps(3):
            if RANK == 0 and step == 1:
                _slowly(LocalPath, "remove", 1)


def get_stuck(folder, where):
    _warm_up(folder)
    if RANK == 2 and where == "writing":
        _before(system, "sync_file", lambda: [_wait_for(folder / f"ended{rank}") for rank in range(2)])
    if RANK == 2 and where == "elsewhere":
        return [_wait_for(folder / f"ended{rank}") for rank in range(2)]
    with pytest.raises(sk.CheckpointError, match=f"rank 2 did not arrive within {TIMEOUT} s"):
        sk.save({"own": sk.PerRank(torch.ones(1))}, folder / "checkpoint", group=dist.group.WORLD, timeout=TIMEOUT)
    return (folder / f"ended{RANK}").touch()


# Folders.


def see_folders(folder):
    world, state = dist.group.WORLD, {"own": sk.PerRank(torch.ones(2))}
    (disk := folder / ("other" if RANK == 2 else "disk")).mkdir(exist_ok=True)
    os.chdir(disk)
    shared_folder._SHORT_DELAY = shared_folder._LONGEST_DELAY = 0.2
    with pytest.raises(sk.CheckpointError, match="Rank 2 does not see .* in run.* bucket's URL"):
        sk.Run("run", state).__enter__()
    with pytest.raises(sk.CheckpointError, match="Rank 0 does not see a file that rank 2 made in saved"):
        sk.save(state, "saved", group=world)
    with pytest.raises(sk.CheckpointError, match="Rank 2 does not see a file that rank 0 made in saved"):
        sk.save({"w": torch.ones(1)}, "saved", group=world, writers=[0])

    shared_folder._SHORT_DELAY = shared_folder._LONGEST_DELAY = 60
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


def see_buckets(_, bucket, environment):
    os.environ.update(environment, AWS_EC2_METADATA_DISABLED="true")
    state = {"own": sk.PerRank(torch.tensor(RANK))}
    with sk.Run(f"{bucket}/shared", state) as run:
        run.save(1)
    shared_folder._SHORT_DELAY, apart = 0.2, f"{bucket}/{'other' if RANK == 2 else 'one'}/run"
    with pytest.raises(sk.CheckpointError, match="Rank 2 does not see"):
        sk.Run(apart, state).__enter__()
    with pytest.raises(sk.CheckpointError, match="Rank 0 does not see a file that rank 2 made"):
        sk.save(state, apart, group=dist.group.WORLD)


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
                if dist.get_rank(group) == dist.get_world_size(group) - 1:
                    run.stop()
    assert steps == [0, 1, 2, 3]
    return reads.dtypes


class _NoCollectives(dist.ProcessGroup):
    def getBackendName(self):
        return "nothing"

    def allreduce(self, *_):
        raise RuntimeError("This backend cannot reduce CPU tensors")


def _begin_again(folder, backend):
    """At the same address. A group that anything still holds keeps its store, and the new one would hang on that."""
    dist.destroy_process_group()
    (folder / f"{backend}{RANK}").touch()
    for rank in range(RANKS):
        _wait_for(folder / f"{backend}{rank}")
    _init(backend)


def _agree_in_subgroups(folder):
    pair, other_pair = dist.new_group([1, 2]), dist.new_group([0, 1])
    if RANK:
        assert _stop_on_last_rank(folder / "pair", pair) == {torch.int64}
    if RANK < 2:
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            patch.setenv("GLOO_SOCKET_IFNAME", "no-such-one")
            assert _stop_on_last_rank(folder / "no-gloo", other_pair) == set()
        assert ["Set GLOO_SOCKET_IFNAME" in str(each.message) for each in caught] == [True] * (RANK == 0)


def agree_with_no_cpu_collectives(folder):
    state = {"own": sk.PerRank(torch.ones(1))}
    with torch.device("meta"), torch.inference_mode(), sk.Run(folder / "meta", state, every=2) as run:
        list(run.steps(4))

    dist.Backend.register_backend("nothing", lambda _, rank, size, __: _NoCollectives(rank, size), devices=["cuda"])
    for backend in ("nothing", "cuda:gloo"):
        _begin_again(folder, backend)
        with pytest.raises(RuntimeError, match="(?i)cpu"):
            dist.all_reduce(torch.ones(1))
        assert _stop_on_last_rank(folder / backend, None) == {torch.int64}  # The agreement's own numbers.
    _agree_in_subgroups(folder)
    assert run.step == 4  # The first run is still held.
    (folder / f"ended{RANK}").touch()
    _wait_for(folder / "ended2")  # Rank 0 hosts the store.
