"""The program of each of the four ranks: `job.py FOLDER SEED...`. Smaller layouts use the first ranks."""

import collections
import json
import logging
import shutil
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import statekeep as sk
from support.layouts.cases import case_of
from support.layouts.checks import CHECKS
from support.layouts.whole import Whole


def _failure_of(phases, passed):
    """The first one on any rank, or None."""
    while True:
        phase = failure = None
        try:
            phase = next(phases, None)
        except (Exception, pytest.fail.Exception):
            failure = f"rank {dist.get_rank()}: {traceback.format_exc(-3)}"
            print(failure, flush=True)  # The others may be waiting for this rank in vain.
        failures = [None] * dist.get_world_size()
        dist.all_gather_object(failures, failure)
        if any(failures) or phase is None:
            return next(filter(None, failures), None)
        passed[f"{phases.__name__}: {phase}"] += 1


def main(folder, *seeds):
    dist.init_process_group("gloo", timeout=timedelta(seconds=15))
    torch.set_num_threads(1)
    warnings.simplefilter("error", sk.CheckpointWarning)
    warnings.filterwarnings("ignore", "The run has spent")  # It saves far more often than it trains.
    logging.getLogger("statekeep").setLevel(logging.ERROR)
    failures, passed = [], collections.Counter()
    for seed in seeds:
        case = case_of(seed)
        print(f"seed {seed}\n" * (dist.get_rank() == 0), end="", flush=True)
        whole = Whole(case.program, seed)
        for check in CHECKS:
            if failure := _failure_of(check(case, whole, folder / str(seed) / check.__name__), passed):
                failures.append(f"{case}\n{check.__name__}, {failure}")
        if dist.get_rank() == 0:
            shutil.rmtree(folder / str(seed), ignore_errors=True)
    if dist.get_rank() == 0:
        (folder / "result.json").write_text(json.dumps({"failures": failures, "passed": passed}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
