"""Grain's iterators and datasets resume exactly. The oracle is Grain's own unbroken iteration."""

import itertools

import grain
import pytest

import statekeep as sk
from support.relaunching import assert_resumes_exactly

NO_THREADS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


class Source:
    """Its `repr` has its address, so Grain's `DataLoader` refuses the state of another."""

    def __init__(self):
        self.read = []

    def __len__(self):
        return 50

    def __getitem__(self, index):
        self.read.append(index)
        return index


def mapped(source=range(50)):
    return grain.MapDataset.source(source).seed(1).shuffle().random_map(lambda x, random: x + random.random())


def windowed():
    filtered = mapped().filter(lambda x: int(x) % 7).to_iter_dataset(NO_THREADS)
    return grain.experimental.WindowShuffleIterDataset(filtered, window_size=8, seed=2).batch(5)


def data_loader(source):
    sampler = grain.samplers.IndexSampler(50, shuffle=True, seed=3, num_epochs=1)
    batched = [grain.transforms.Batch(5)]
    return grain.DataLoader(data_source=source, sampler=sampler, operations=batched, read_options=NO_THREADS)


PIPELINES = {"map": lambda: mapped().batch(5), "window": windowed, "loader": lambda: data_loader(Source())}
each_pipeline = pytest.mark.parametrize("make", PIPELINES.values(), ids=PIPELINES)


def listed(batches):
    return [batch.tolist() for batch in batches]


@each_pipeline
def test_an_iterator_in_the_state(tmp_path, make):
    def program(folder, tick):
        state = {"data": iter(make()), "seen": []}
        with sk.Run(folder, state, every=2) as run:
            for _ in run.steps(9):
                tick()
                state["seen"].append(next(state["data"]).tolist())
        return state["seen"]

    assert_resumes_exactly(program, tmp_path, 3, 4, expected=listed(make())[:9])


@pytest.mark.parametrize(("make", "is_in_state"), [(windowed, False), (PIPELINES["loader"], True)])
def test_an_iterator_goes_on_from_loop_to_loop(tmp_path, make, is_in_state):
    def program(folder, tick):
        data, state = iter(make()), {"seen": []}
        with sk.Run(folder, {**state, "data": data} if is_in_state else state, every=1) as run:
            for epoch in run.epochs(3):
                for batch in run.batches(data, until=3 * (epoch + 1)):
                    tick()
                    state["seen"].append(batch.tolist())
        return state["seen"]

    assert_resumes_exactly(program, tmp_path, 2, 1, 4, expected=listed(make())[:9])


@each_pipeline
@pytest.mark.parametrize("given", [iter, lambda pipeline: pipeline], ids=["iterator", "pipeline"])
def test_a_pass_for_each_epoch(tmp_path, make, given):
    def program(folder, tick):
        pipeline, state = make(), {"seen": []}
        with sk.Run(folder, state, every=5) as run:
            for _ in run.epochs(2):
                for batch in run.batches(given(pipeline)):
                    tick()
                    state["seen"].append(batch.tolist())
        return state["seen"]

    assert_resumes_exactly(program, tmp_path, 6, 6, expected=2 * listed(make()))


@pytest.mark.parametrize("given", [iter, lambda pipeline: pipeline], ids=["iterator", "pipeline"])
def test_finished_batches_are_not_read_again(path, given):
    def wrapped(source):
        return sk.resumable(given(mapped(source).repeat().to_iter_dataset(NO_THREADS)))

    first, second = wrapped(Source()), wrapped(source := Source())
    unbroken = iter(first)
    list(itertools.islice(unbroken, 200))
    sk.save({"batches": first}, path)
    sk.restore({"batches": second}, path)
    assert next(iter(second)) == next(unbroken)
    assert len(source.read) < 20
