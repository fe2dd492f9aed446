"""A resume goes on in the order that was saved, or says that it does not."""

import itertools
import random

import numpy as np
import pytest

import statekeep as sk
from support import module
from support.relaunching import assert_resumes_exactly, crash, launch

torch = module("torch")
data = torch.utils.data


class DrawnOrder(data.Sampler):
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 6

    def __iter__(self):
        return iter(self.generator.permutation(6).tolist())


class DrawnStream:
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        yield from self.generator.permutation(6).tolist()


class ForgetfulStream:
    """Its state lacks the generator."""

    def __init__(self, generator):
        self.generator, self.at = generator, 0

    def __iter__(self):
        while self.at < 6:
            self.at += 1
            yield int(self.generator.integers(1 << 30))
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def shuffled_list(generator):
    return lambda: generator.permutation(6).tolist()


def sampled_loader(generator):
    loader = data.DataLoader(range(6), sampler=DrawnOrder(generator))
    return lambda: loader


def drawn_stream(generator):
    stream = DrawnStream(generator)
    return lambda: stream


def forgetful_stream(generator):
    stream = ForgetfulStream(generator)
    return lambda: stream


def drawing_its_order(make, *, saves_the_generator):
    def program(folder, tick):
        generator = np.random.default_rng(1)
        state, loader = {"seen": [], "generator": generator if saves_the_generator else None}, make(generator)
        with sk.Run(folder, state, every=3) as run:
            for _ in run.epochs(3):
                for batch in run.batches(loader()):
                    tick()
                    state["seen"].append(int(batch))
        return state["seen"]

    return program


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (shuffled_list, "shuffled with a generator that is not in the state"),
        (sampled_loader, "sampler probably draws from a generator that is not in the state"),
        (drawn_stream, "give it state_dict and load_state_dict"),
        (forgetful_stream, "state_dict probably lacks a generator"),
    ],
)
def test_another_order_is_warned_of_with_its_likely_cause(make, cause, tmp_path):
    program = drawing_its_order(make, saves_the_generator=False)
    crash(program, tmp_path / "broken", 10)
    with pytest.warns(sk.CheckpointWarning, match=f"not in the order.*{cause}") as caught:
        resumed = launch(program, tmp_path / "broken")
    assert len(caught) == 1
    assert resumed != launch(program, tmp_path / "unbroken")


@pytest.mark.parametrize("make", [shuffled_list, sampled_loader, drawn_stream])
def test_an_order_from_a_generator_in_the_state_comes_back_with_no_warning(make, tmp_path):
    generator = np.random.default_rng(1)
    expected = [int(item) for _ in range(3) for item in generator.permutation(6)]
    assert_resumes_exactly(drawing_its_order(make, saves_the_generator=True), tmp_path, 10, 4, 4, expected=expected)


def test_an_order_from_a_global_generator_comes_back_with_no_warning(tmp_path):
    def program(folder, tick):
        state = {"seen": []}
        with sk.Run(folder, state, every=3) as run:
            for _ in run.epochs(2):
                for order in (lambda: random.sample(range(6), 6), lambda: torch.randperm(6).tolist()):
                    for item in run.batches(order()):
                        tick()
                        state["seen"].append((item, random.random(), torch.rand(()).item()))
        return state

    assert_resumes_exactly(program, tmp_path, 10, 7, 7)


class Counter:
    """Its state is all that there is to it."""

    def __init__(self, note_read):
        self.at, self.note_read = 0, note_read

    def __iter__(self):
        while True:
            self.at += 1
            self.note_read(self.at)
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_a_stream_whose_state_is_exact_is_not_read_again_from_its_start(tmp_path):
    read = []

    def program(folder, tick):
        state = {"seen": []}
        read.clear()
        with sk.Run(folder, state, every=100) as run:
            for item in run.batches(Counter(lambda at: read.append(at)), until=110):
                tick()
                state["seen"].append(item)
        return state["seen"]

    assert_resumes_exactly(program, tmp_path, 105, expected=list(range(1, 111)))
    assert min(read) > 90


class Buffered(Counter):
    """Reads three items ahead, and its state forgets them."""

    def __iter__(self):
        items = super().__iter__()
        while True:
            yield from reversed(list(itertools.islice(items, 4)))


@pytest.mark.parametrize("every", [1, 2, 41, 43, 44])
def test_a_stream_whose_state_forgets_a_buffer_loses_no_item(every, tmp_path):
    def program(folder, tick):
        state = {"seen": []}
        with sk.Run(folder, state, every=every) as run:
            for item in run.batches(Buffered(lambda at: None), until=every + 6):
                tick()
                state["seen"].append(item)
        return state["seen"]

    expected = [start + 4 - offset for start in range(0, 60, 4) for offset in range(4)]
    assert_resumes_exactly(program, tmp_path, every, expected=expected[: every + 6])


def test_the_rest_of_a_pass_is_drawn_from_the_weights_that_it_began_with(tmp_path):
    def program(folder, tick):
        state = {"weights": torch.ones(8, dtype=torch.float64), "seen": []}
        loader = data.DataLoader(range(8), 2, sampler=data.WeightedRandomSampler(state["weights"], 8))
        with sk.Run(folder, state, every=1) as run:
            for _ in run.epochs(2):
                for batch in run.batches(loader):
                    tick()
                    state["seen"] += batch.tolist()
                    state["weights"][batch] *= 0.1
        return state["seen"]

    assert_resumes_exactly(program, tmp_path, 2, 2)


@pytest.mark.parametrize("make", [lambda: list(range(9)), lambda: np.arange(9)], ids=["list", "array"])
def test_a_shuffle_in_place_is_warned_of_before_any_resume_unless_the_data_is_in_the_state(make, tmp_path):
    def program(folder, state, order):
        with sk.Run(folder, state) as run:
            for epoch in run.epochs(2):
                np.random.default_rng(epoch).shuffle(order)
                list(run.batches(order))

    with pytest.warns(sk.CheckpointWarning, match="shuffled in place"):
        program(tmp_path / "outside", {}, make())
    program(tmp_path / "inside", {"order": (order := make())}, order)


def test_an_iterator_that_a_second_loop_takes_over_is_warned_of_and_until_resumes_it_exactly(tmp_path):
    def program(folder, tick, uses_until=True):
        state, numbers = {"seen": []}, iter(range(99))
        with sk.Run(folder, state, every=1) as run:
            for epoch in run.epochs(3):
                for number in run.batches(numbers, until=3 * epoch + 3 if uses_until else None):
                    tick()
                    state["seen"].append(number)
                    if number % 3 == 2 and not uses_until:
                        break
                run.report()
        return state["seen"]

    with pytest.warns(sk.CheckpointWarning, match="would start it afresh"):
        program(tmp_path / "left", lambda: None, uses_until=False)
    assert_resumes_exactly(program, tmp_path, 3, 1, 2, expected=list(range(9)))
