"""A job and its user share a run's folder. The oracle is a model of `Keep`'s rules, written out here."""

import itertools
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import statekeep as sk
from support.machine_job import Job

KEEPS = st.fixed_dictionaries(
    {},
    optional={"last": st.integers(0, 3), "best": st.integers(0, 2), "every": st.integers(2, 4)},
)


class Saved(NamedTuple):
    loss: float
    has_nan: bool


def promised(keep, steps):
    if not keep or not steps:
        return set(steps)
    numbers = sorted(steps)
    by_loss = sorted(numbers, key=lambda number: (steps[number].loss, number))
    return {
        *numbers[-max(keep.get("last", 0), 1) :],
        *by_loss[: keep.get("best", 0)],
        *(number for number in numbers if "every" in keep and number % keep["every"] == 0),
        *[number for number in numbers if not steps[number].has_nan][-1:],
    }


def contents(folder):
    return {str(path): path.read_bytes() for path in sorted(folder.iterdir())}


class RunFolder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.folder, self.job = self.root / "run", None
        self.steps, self.keep, self.number = {}, {}, 0
        self.users, self.links, self.names = {}, [], itertools.count()

    def teardown(self):
        if self.job:
            self.job.kill()
        shutil.rmtree(self.root)

    def place(self, number):
        return self.folder / f"step_{number:08d}"

    def apply_keep(self):
        self.steps = {number: self.steps[number] for number in promised(self.keep, self.steps)}
        assert {n for n in range(self.number + 1) if self.is_own(n)} == set(self.steps)

    def is_own(self, number):
        return not self.place(number).is_symlink() and (self.place(number) / "manifest.json").exists()

    @initialize(keep=KEEPS)
    def launch(self, keep):
        self.keep, self.job = keep, Job(self.folder, keep)
        assert self.job.resumed_step >= max(self.steps, default=0)
        self.apply_keep()

    @rule(keep=KEEPS, by_kill=st.booleans())
    def relaunch(self, keep, by_kill):
        self.job.kill() if by_kill else self.job.leave()
        self.launch(keep)

    @rule(saves=st.lists(st.builds(Saved, st.integers(0, 5), st.sampled_from([False] * 3 + [True])), max_size=4))
    def save(self, saves):
        for saved in saves:
            self.number += 1
            assert self.job.save(self.number, *saved)
            self.steps[self.number] = saved
            self.apply_keep()

    @rule(loss=st.integers(0, 5), calls=st.integers(0, 12))
    def die_while_saving_or_pruning(self, loss, calls):
        self.number += 1
        self.job.save(self.number, loss, False, dies_after=calls)
        self.job.kill()
        if self.is_own(self.number):
            self.steps[self.number] = Saved(loss, False)
        self.launch(self.keep)

    @precondition(lambda self: self.steps)
    @rule(data=st.data(), how=st.sampled_from(["link", "copy", "hard links", "move away", "rename", "delete"]))
    def user_handles_a_step(self, data, how):
        number = data.draw(st.sampled_from(sorted(self.steps)))
        place, name = self.place(number), f"{data.draw(st.sampled_from(['a', 'z']))}{next(self.names)}"
        if how == "link":
            self.links.append(self.folder / name)
            self.links[-1].symlink_to(place.name)
        elif how in ("copy", "hard links"):
            shutil.copytree(place, self.folder / name, copy_function=shutil.copy2 if how == "copy" else os.link)
            self.users[self.folder / name] = contents(self.folder / name)
        elif how == "delete":
            shutil.rmtree(place)
        else:
            new = place.rename((self.folder if how == "rename" else self.root) / name)
            self.users[new] = contents(new)
            if how == "move away":
                self.links.append(place)
                place.symlink_to(new)
        if how in ("move away", "rename", "delete"):
            del self.steps[number]

    @precondition(lambda self: self.steps)
    @rule(number=st.integers(0, 20))
    def user_links_another_runs_step(self, number):
        name = f"other{next(self.names)}"
        with sk.Run(self.root / name, {"w": np.full(2, -1.0)}, signals=()) as other:
            other.save(number)
        self.users[other.latest.path] = contents(other.latest.path)
        self.links.append(self.folder / name)
        self.links[-1].symlink_to(other.latest.path)

    @invariant()
    def what_keep_promises_survives(self):
        for number in self.steps:
            assert sk.load(self.place(number))["w"][0] == number

    @invariant()
    def what_is_the_users_survives(self):
        assert {place: contents(place) for place in self.users} == self.users
        assert all(link.is_symlink() for link in self.links)


TestRunFolder = RunFolder.TestCase
TestRunFolder.settings = settings(max_examples=int(os.environ.get("STATEKEEP_EXAMPLES", 25)), stateful_step_count=15)
