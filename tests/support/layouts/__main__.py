"""`PYTHONPATH=tests python -m support.layouts FIRST COUNT` tries that many seeds."""

import sys

from support.layouts.campaign import try_seeds

if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failures, passed = try_seeds(range(first, first + count))
    print(*failures, *(f"{times:6} {phase}" for phase, times in passed.items()), sep="\n")
    print(f"{len(failures)} failures in {count} seeds")
    sys.exit(bool(failures))
