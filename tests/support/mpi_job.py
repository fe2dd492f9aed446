"""What each rank of an MPI job runs: `python mpi_job.py FOLDER [STEP]`. At STEP, rank 1 is sent SIGTERM."""

import os
import signal
import sys

import numpy as np
from mpi4py import MPI

import statekeep as sk
from support import raw_bytes

world, folder = MPI.COMM_WORLD, sys.argv[1]
np.random.seed(world.rank)
state = {"w": np.zeros(4), "own": sk.PerRank(np.zeros(2))}
with sk.Run(f"{folder}/run", state, every=2, group=world, writers=[0, 2], local=f"{folder}.local") as run:
    for step in run.steps(7):
        state["w"] += world.allreduce(np.random.rand(4))
        state["own"].value += np.random.rand(2)
        if world.rank == 1 and [str(step)] == sys.argv[2:]:
            os.kill(os.getpid(), signal.SIGTERM)
raw_bytes.write(state, f"{folder}.rank{world.rank}")

sk.save(
    {"rank": np.array([world.rank])}, f"{folder}/net.bin.rank.{{rank}}", format="pickle", group=world, writers=[0, 2]
)
if world.rank != 1:
    assert sk.load(f"{folder}/net.bin.rank.{{rank}}", group=world)["rank"] == [world.rank]
    try:
        sk.save(state, f"{folder}/never", group=world, timeout=1)
    except sk.CheckpointError as error:
        print(f"{error}\n", end="")
world.barrier()
