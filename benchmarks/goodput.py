"""The share of wall time that is useful training, for a job that saves to a slow bucket and is killed at random.

Each saver has a job, a link to one MinIO server and a throttle of its own. They run side by side, and are killed at the
same moments. A step sleeps, as a host does while its GPU works, so the jobs do not compete for the cores. A step is
useful if the last checkpoint holds it. A launch is a fork, so it has no start-up time, which would be the same for all.
"""

import contextlib
import datetime
import multiprocessing
import os
import random
import shutil
import time
import warnings

import common
import obstore.fsspec
import peers
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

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
    store, stager = obstore.store.from_url(url), peers.reused_stager()
    whole = sorted(
        (each["last_modified"], each["path"][0])
        for each in store.list().collect()
        if each["path"].endswith("/.metadata")
    )
    turn = int(whole[-1][1]) if whole else 0
    if whole:
        dcp.load(state, storage_reader=FsspecReader(f"{url}/{turn}"))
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


def launch(environment, megabytes, work, url, resumed, options):
    os.environ.update(environment, AWS_EC2_METADATA_DISABLED="true")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    work(url, new_state(megabytes), resumed, **options)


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
    context.set_forkserver_preload(["__main__", "torch._dynamo", "boto3"])
    lifetimes = [chance.expovariate(1 / options.lifetime) for _ in range(options.rounds)]
    resumed = {name: context.Value("q", -1, lock=False) for name in savers}
    step = common.seconds(lambda: [train_step({"step": torch.zeros(())}) for _ in range(40)]) / 40

    with contextlib.ExitStack() as resources:
        server = resources.enter_context(Minio(options.folder / "minio"))
        links = {name: resources.enter_context(Proxy(server.port)) for name in savers}
        for link in links.values():
            link.bytes_per_second = options.link * 1e6

        def run_all_until(is_over):
            jobs = []
            for number, (name, (work, settings)) in enumerate(savers.items()):
                environment, resumed[name].value = server.environment_for(links[name].port), -1
                arguments = environment, options.megabytes, work, f"{BUCKET}/{number}", resumed[name], settings
                jobs.append(context.Process(target=launch, args=arguments, daemon=True))
                jobs[-1].start()
            started = time.monotonic()
            while not is_over(time.monotonic() - started):
                assert all(job.is_alive() for job in jobs)
                time.sleep(0.01)
            for job in jobs:
                job.kill()
            for job, link in zip(jobs, links.values(), strict=True):
                job.join()
                link.go_down()  # What is still in the link's buffers goes with the job.
                link.come_back()
            shutil.rmtree(fast / "lost", ignore_errors=True)

        for lifetime in lifetimes:
            run_all_until(lambda elapsed, lifetime=lifetime: elapsed >= lifetime)
        run_all_until(lambda _: all(each.value >= 0 for each in resumed.values()))  # To see what each resumes from.

    lost = {name: 1 - each.value * step / sum(lifetimes) for name, each in resumed.items()}
    best = min(share for name, share in lost.items() if name.startswith("DCP"))
    print(f"{options.megabytes} MB at {options.link:g} MB/s; {options.rounds} kills in {sum(lifetimes):.0f} s\n")
    rows = [[name, f"{1 - share:.1%}", f"{share / best:.2f}"] for name, share in lost.items()]
    common.table(["", "useful", "time lost / the best DCP's"], rows)
    common.remove(options.folder)


if __name__ == "__main__":
    main()
