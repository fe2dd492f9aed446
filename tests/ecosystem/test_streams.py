"""The streams and loaders of `datasets` and torchdata, whose own state is not all that a resume needs."""

import pytest

import statekeep as sk
from support import module
from support.relaunching import assert_resumes_exactly

data = module("torch").utils.data
datasets = module("datasets")
StatefulDataLoader = module("torchdata.stateful_dataloader").StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*set_vital", "ignore:This DataLoader will create")

SAMPLES, BATCH = 12, 2
EPOCH = SAMPLES // BATCH
STOPS = {"in mid-epoch": (2, None), "at an epoch's end": (EPOCH, None), "after a break": (4, 4)}
"""The step that is resumed from, and after how many batches the first epoch is left."""


class Forwarding(data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Numbers(data.IterableDataset):
    """Has no state, so torchdata counts its batches."""

    def __iter__(self):
        worker = data.get_worker_info()
        return ({"x": x} for x in (range(worker.id, SAMPLES, worker.num_workers) if worker else range(SAMPLES)))


def rows():
    return [{"x": x} for x in range(SAMPLES)]


def stream(*, shuffled):
    plain = datasets.Dataset.from_list(rows()).to_iterable_dataset(num_shards=2)
    return plain.shuffle(seed=3, buffer_size=5) if shuffled else plain


def check(make_loader, stop, folder):
    saved_at, left_after = STOPS[stop]

    def program(folder, tick):
        state, loader = {"epochs": [[], []]}, make_loader()
        with sk.Run(folder, state) as run:
            for epoch in run.epochs(2):
                for batch in run.batches(loader):
                    if epoch == 0 and run.step == left_after:
                        break
                    tick()
                    state["epochs"][epoch] += map(int, batch["x"])
                    if run.step + 1 == saved_at and stop == "in mid-epoch":
                        run.save()
                if epoch == 0 and stop != "in mid-epoch":
                    run.save()
        return state["epochs"]

    first, last = assert_resumes_exactly(program, folder, saved_at)
    assert sorted(last) == list(range(SAMPLES))
    assert len(set(first)) == len(first) == (left_after or EPOCH) * BATCH


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("shuffled", [False, True], ids=["in order", "shuffled"])
@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda stream: stream.batch(BATCH), id="direct"),
        pytest.param(lambda stream: data.DataLoader(stream, BATCH), id="DataLoader"),
        pytest.param(lambda stream: data.DataLoader(Forwarding(stream), BATCH), id="forwarded"),
        pytest.param(lambda stream: StatefulDataLoader(stream, BATCH), id="StatefulDataLoader"),
    ],
)
def test_a_datasets_stream_loses_and_repeats_no_sample(wrap, shuffled, stop, tmp_path):
    check(lambda: wrap(stream(shuffled=shuffled)), stop, tmp_path)


@pytest.mark.parametrize(
    ("workers", "stop"),
    [*((0, stop) for stop in STOPS), (2, "in mid-epoch"), (1, "at an epoch's end"), (1, "after a break")],
)
@pytest.mark.parametrize("style", ["map", "iterable"])
def test_torchdatas_loader_loses_and_repeats_no_sample(style, workers, stop, tmp_path):
    dataset = rows() if style == "map" else Numbers()
    check(lambda: StatefulDataLoader(dataset, BATCH, shuffle=style == "map", num_workers=workers), stop, tmp_path)


def test_a_shuffled_stream_in_torchdatas_workers_loses_and_repeats_no_sample(tmp_path):
    check(lambda: StatefulDataLoader(stream(shuffled=True), BATCH, num_workers=1), "in mid-epoch", tmp_path)


def test_a_shuffled_loader_of_torchdatas_may_be_in_the_state_too(tmp_path):
    def program(folder, tick):
        state = {"loader": StatefulDataLoader(range(6), 2, shuffle=True), "seen": []}
        with sk.Run(folder, state, every=1) as run:
            for batch in run.batches(state["loader"], until=9):
                tick()
                state["seen"] += batch.tolist()
        return state["seen"]

    assert_resumes_exactly(program, tmp_path, 2, 2)


@pytest.mark.parametrize("wrap", [data.DataLoader, StatefulDataLoader])
def test_streams_that_look_alike_are_none_the_worse_for_being_told_apart(wrap, tmp_path):
    def program(folder, tick):
        state = {"seen": []}
        loaders = [wrap(Forwarding(stream(shuffled=shuffled)), BATCH) for shuffled in (False, True)]
        with sk.Run(folder, state) as run:
            for epoch in run.epochs(4):
                for batch in run.batches(loaders[(0, 1, 1, 0)[epoch]]):
                    tick()
                    state["seen"] += batch["x"].tolist()
                run.report()
        return state["seen"]

    assert_resumes_exactly(program, tmp_path, 2 * EPOCH)
