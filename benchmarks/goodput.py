"""The share of wall time that is useful training, for a job that saves to a slow bucket and is killed at random.

Each saver has a job, a link to one MinIO server and a throttle of its own. They run side by side, a second apart, and
are killed after the same lifetimes. A step sleeps, as a host does while its GPU works, so the jobs hardly compete for
the cores. A step is useful if the last checkpoint holds it. The clock stops while a job starts up.
"""

import concurrent.futures
import datetime
import multiprocessing
import os
import pathlib
import random
import shutil
import statistics
import tempfile
import time
import warnings

import common
import obstore.fsspec
import peers
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

import statekeep as sk
from support.proxy import Proxy
from support.servers import BUCKET, Minio

STEP = 0.05
LOST = "local and auto; the local folder is lost at each kill"


def new_state(megabytes):
    return {
        "weights": {str(n): torch.rand(250_000) for n in range(megabytes)},
        "step": torch.zeros((), dtype=torch.int64),
    }


def train_step(state):
    time.sleep(STEP)
    state["step"] += 1


def with_statekeep(url, state, resumed, **options):
    with sk.Run(url, state, keep=sk.Keep(last=2), **options) as run:
        resumed.value = int(state["step"])
        for _ in run.steps(10**9):
            train_step(state)


def with_dcp(url, state, resumed, interval):
    """It has two folders, and writes to the older. One is whole while it has `.metadata`, which is written last."""
    obstore.fsspec.register("s3")
    write = obstore.fsspec.BufferedFile.write  # It keeps the memory that it is given, which torch.save then reuses.
    obstore.fsspec.BufferedFile.write = lambda file, data: write(file, bytes(data))
    store, stager = obstore.store.from_url(url), peers.reused_stager()
    whole = sorted(
        (each["last_modified"], each["path"][0])
        for each in store.list().collect()
        if each["path"].endswith("/.metadata")
    )
    turn = int(whole[-1][1]) if whole else 0
    if whole:
        with tempfile.TemporaryDirectory() as folder:  # Its own reader would fetch most bytes many times.
            for each in store.list(str(turn)).collect():
                pathlib.Path(folder, each["path"][2:]).write_bytes(store.get(each["path"]).bytes())
            dcp.load(state, checkpoint_id=folder)
    resumed.value, last_save, pending = int(state["step"]), time.monotonic(), None
    while True:
        train_step(state)
        if time.monotonic() - last_save >= interval:
            if pending is not None:
                peers.finish_dcp(pending)
            turn, last_save = 1 - turn, time.monotonic()
            store.delete(f"{turn}/.metadata")
            writer = FsspecWriter(f"{url}/{turn}", sync_files=False)
            pending = dcp.async_save(state, storage_writer=writer, async_stager=stager)


def launch(ready, environment, megabytes, work, url, resumed, options):
    os.environ.update(environment, AWS_EC2_METADATA_DISABLED="true")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    state = new_state(megabytes)
    ready.set()
    work(url, state, resumed, **options)


def main():
    options = common.arguments(rounds=12, megabytes=32, link=8.0, lifetime=30.0)
    upload, fast = options.megabytes / options.link, options.folder / "fast"
    savers = {
        "local and auto": (with_statekeep, {"every": "auto", "local": fast / "kept"}),
        LOST: (with_statekeep, {"every": "auto", "local": fast / "lost"}),
        f"a plain run, every {1.1 * upload:g} s": (with_statekeep, {"every": datetime.timedelta(seconds=1.1 * upload)}),
        **{
            f"DCP async_save, every {n * upload:g} s": (with_dcp, {"interval": n * upload})
            for n in (0.5, 0.9, 1.1, 1.5)
        },
    }
    chance, context = random.Random(0), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch.distributed.checkpoint", "torch._dynamo", "obstore.fsspec", "statekeep", "pytest"]
    )
    lifetimes = [chance.expovariate(1 / options.lifetime) for _ in range(options.rounds)]
    first = context.Process()  # The server imports PyTorch now, and not while a clock runs.
    first.start()
    first.join()
    counter = {"step": torch.zeros(())}  # The median, since one slow step here would make every saver look better.
    step = statistics.median(common.seconds(lambda: train_step(counter)) for _ in range(21))

    def share_lost(number, name):
        (work, settings), url = savers[name], f"{BUCKET}/{number}"
        time.sleep(number)
        with Proxy(server.port) as link:
            link.bytes_per_second = options.link * 1e6
            for lifetime in (*lifetimes, None):  # The last launch only shows what it resumes from.
                ready, resumed = context.Event(), context.Value("q", -1, lock=False)
                environment = server.environment_for(link.port)
                job = context.Process(
                    target=launch, args=(ready, environment, options.megabytes, work, url, resumed, settings)
                )
                job.start()
                assert ready.wait(120)
                job.join(lifetime or 0)
                while lifetime is None and resumed.value < 0 and job.is_alive():
                    job.join(0.1)
                assert job.is_alive()
                job.kill()
                job.join()
                link.go_down()  # What is still in the link's buffers goes with the job.
                link.come_back()
                if name == LOST:
                    shutil.rmtree(settings["local"], ignore_errors=True)
        return 1 - resumed.value * step / sum(lifetimes)

    with Minio(options.folder / "minio") as server, concurrent.futures.ThreadPoolExecutor(len(savers)) as pool:
        lost = dict(zip(savers, pool.map(share_lost, range(len(savers)), savers), strict=True))
    best = min(share for name, share in lost.items() if name.startswith("DCP"))
    print(f"{options.megabytes} MB at {options.link:g} MB/s; {options.rounds} kills in {sum(lifetimes):.0f} s\n")
    rows = [[name, f"{1 - share:.1%}", f"{share / best:.2f}"] for name, share in lost.items()]
    common.table(["", "useful", "time lost / the best DCP's"], rows)
    common.remove(options.folder)


if __name__ == "__main__":
    main()
