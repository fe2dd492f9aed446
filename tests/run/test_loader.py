import itertools
import random

import pytest

import statekeep as sk
from support import module

torch = module("torch")
data = torch.utils.data


class Counting(data.Dataset):
    def __init__(self, size=12):
        self.size, self.loaded, self.tag = size, [], None

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return index if self.tag is None else self.tag


def after(count, loader, fresh, path):
    """Take `count` batches, then move the position to a new wrapper around `fresh`."""
    first, second = sk.resumable(loader), sk.resumable(fresh)
    batches = iter(first)
    list(itertools.islice(batches, count))
    sk.save(first, path)
    sk.restore(second, path)
    return batches, second


def test_no_skipped_sample_is_loaded(path):
    dataset = Counting()
    rest, resumed = after(2, *(data.DataLoader(d, 4, shuffle=True) for d in (Counting(), dataset)), path)
    expected = next(rest).tolist()
    assert [batch.tolist() for batch in resumed] == [expected] == [dataset.loaded]
    orders = [torch.cat(list(resumed)).tolist() for _ in range(2)]
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == list(range(12))


@pytest.mark.parametrize(
    ("size", "batch_size", "message"), [(16, 4, "length was 3, and is now 4"), (12, 5, "batch size was 4")]
)
def test_a_loader_that_no_longer_fits_is_an_error(size, batch_size, message, path):
    with pytest.raises(sk.MismatchError, match=message):
        after(1, data.DataLoader(Counting(), 4), data.DataLoader(Counting(size), batch_size), path)


def tag_the_dataset(worker):
    data.get_worker_info().dataset.tag = 100 + worker


@pytest.mark.filterwarnings("ignore:.*fork")
def test_worker_init_fn_sees_the_users_dataset():
    loader = data.DataLoader(Counting(4), 2, num_workers=2, worker_init_fn=tag_the_dataset)
    assert [batch.tolist() for batch in sk.resumable(loader)] == [[100, 100], [101, 101]]


class Lines(data.IterableDataset):
    def __init__(self):
        self.at, self.read = 0, 0

    def __iter__(self):
        while self.at < 8:
            self.at, self.read = self.at + 1, self.read + 1
            yield self.at + random.random()
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_an_iterable_dataset_with_its_own_state_is_not_replayed(path):
    lines = Lines()
    rest, resumed = after(3, *(data.DataLoader(d, 2) for d in (Lines(), lines)), path)
    assert [batch.tolist() for batch in resumed] == [batch.tolist() for batch in rest]
    assert lines.read == 2


def test_loading_leaves_the_global_generators_alone():
    loader = sk.resumable(data.DataLoader(Lines(), 2))
    before = random.getstate(), torch.get_rng_state().tolist()
    assert len(list(iter(loader))) == 4
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


def test_an_overdue_save_warns_and_takes_the_gradients_along(tmp_path):
    def train(steps):
        weight = torch.nn.Parameter(torch.zeros(1))
        with sk.Run(tmp_path, {"w": weight, "optimizer": torch.optim.SGD([weight])}, every=10) as run:
            for _ in run.steps(steps):
                weight.sum().backward()
        return weight.grad.item()

    with pytest.warns(sk.CheckpointWarning, match="waited 200 items"):
        train(220)
    assert [step.step for step in sk.Run(tmp_path).checkpoints] == [209, 220]
    assert train(230) == 230


class Forwarding:
    def __init__(self, loader):
        self.loader = loader

    def __getattr__(self, name):
        return getattr(self.loader, name)


def test_a_wrapper_that_forwards_attributes_is_stored_like_the_loader(tmp_path):
    loader = sk.resumable(data.DataLoader(Lines(), 2))
    sk.save({"batches": loader}, tmp_path / "bare.safetensors")
    sk.save({"batches": Forwarding(loader)}, tmp_path / "wrapped.safetensors")
    assert (tmp_path / "wrapped.safetensors").read_bytes() == (tmp_path / "bare.safetensors").read_bytes()
