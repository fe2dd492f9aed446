"""Launch a training program several times in this process. An exception stands for the kill.

A program is a function of a folder and of `tick`, which it calls at the top of each item. It returns what is compared.
"""

import random
import sys

import numpy as np
import pytest

from support import assert_same


class Crash(Exception):
    pass


class Ticks:
    def __init__(self, crash_after=None):
        self.count, self._crash_after = 0, crash_after

    def __call__(self):
        if self.count == self._crash_after:
            raise Crash
        self.count += 1


def launch(program, folder, tick=None):
    """The global generators start as a script that seeds them has them."""
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
    return program(folder, tick or Ticks())


def crash(program, folder, after):
    with pytest.raises(Crash):
        launch(program, folder, Ticks(after))


def assert_resumes_exactly(program, folder, *crashes, expected=None):
    """Each of `crashes` is how many items one launch does. Returns what the last launch did."""
    whole, rest = Ticks(), Ticks()
    unbroken = launch(program, folder / "unbroken", whole)
    if expected is not None:
        assert_same(unbroken, expected)
    for after in crashes:
        crash(program, folder / "broken", after)
    resumed = launch(program, folder / "broken", rest)
    assert_same(resumed, unbroken)
    assert rest.count < whole.count, "It started again from nothing."
    return resumed
