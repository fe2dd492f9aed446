"""What each rank runs when one of them ends the run: `python ending_ranks.py FOLDER`."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import statekeep as sk


def train(folder, act=None, *, rank=None):
    """Every item has a collective, so a rank that went on alone would fail. Returns the steps and the sum."""
    state, done = {"total": torch.zeros(1)}, []
    with sk.Run(folder, state, timeout=30) as run:
        for step in run.steps(5):
            dist.all_reduce(share := torch.ones(1))
            state["total"] += share
            done.append(step)
            if step == 1 and dist.get_rank() == rank:
                act(run)
    return done, state["total"].item()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for rank in range(2):
        stopped, finished = (Path(sys.argv[1], f"{name}-{rank}") for name in ("stopped", "finished"))
        with pytest.raises(SystemExit, match="75"):
            train(stopped, sk.Run.stop, rank=rank)
        assert train(stopped) == ([2, 3, 4], 10)
        assert train(finished, sk.Run.finish, rank=rank) == ([0, 1], 4)
        assert train(finished) == ([], 4)
    dist.barrier()
    dist.destroy_process_group()
