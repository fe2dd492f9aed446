"""Try a range of seeds, or show one. The exit status is 1 if any program is not exact."""

import argparse
import collections
import concurrent.futures
import functools
import logging
import multiprocessing
import os
import signal
import sys
import time

from support.programs.trials import Trial

_MOST_SECONDS = 240


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m support.programs", description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("count", type=int, nargs="?", default=300)
    parser.add_argument("--torch", action="store_true", help="PyTorch programs, in place of NumPy ones")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--show", type=int, metavar="SEED", help="print this program and its stops, and do no more")
    parser.add_argument("--scripts", type=int, default=3, metavar="N", help="print so many failing programs (3)")
    parser.add_argument("--no-shrink", action="store_true", help="print them whole")
    return parser.parse_args()


def import_torch():
    """Once, for all the forks. This process computes nothing with it, so it starts no threads."""
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch._dynamo  # noqa: F401

    import support.training  # noqa: F401


def failure_of(seed, uses_torch):
    def give_up(*_):
        raise TimeoutError(f"Seed {seed} has run for {_MOST_SECONDS} seconds.")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_MOST_SECONDS)
    try:
        return Trial(seed, uses_torch).failure()
    finally:
        signal.alarm(0)


def find_failures(seeds, uses_torch, jobs):
    attempt = functools.partial(failure_of, uses_torch=uses_torch)
    if jobs == 1:
        results = map(attempt, seeds)
    else:
        with concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
            results = list(pool.map(attempt, seeds))
    return {seed: failure for seed, failure in zip(seeds, results, strict=True) if failure}


def main():
    arguments = parse_arguments()
    logging.getLogger("statekeep").setLevel(logging.ERROR)
    if arguments.torch:
        import_torch()
    if arguments.show is not None:
        print(Trial(arguments.show, arguments.torch).script(), end="")
        return 0
    start = time.monotonic()
    failures = find_failures(range(arguments.first, arguments.first + arguments.count), arguments.torch, arguments.jobs)
    print(
        f"{arguments.count - len(failures)} of {arguments.count} programs are exact ({time.monotonic() - start:.0f} s)"
    )
    by_kind = collections.defaultdict(list)
    for seed, failure in failures.items():
        by_kind[failure.kind].append(seed)
    for kind, seeds in sorted(by_kind.items(), key=lambda pair: -len(pair[1])):
        print(f"{len(seeds):6} {kind}: seeds", *seeds, flush=True)
    one_of_each_kind_first = sorted(failures, key=lambda seed: by_kind[failures[seed].kind].index(seed))
    for seed in one_of_each_kind_first[: arguments.scripts]:
        trial, failure = Trial(seed, arguments.torch), failures[seed]
        print("\n" + trial.script(failure if arguments.no_shrink else trial.shrink(failure)), flush=True)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
