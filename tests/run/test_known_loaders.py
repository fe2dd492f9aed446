"""A loader from a finished epoch is known again after a resume, or the run says that it may have mistaken it."""

import pytest

import statekeep as sk
from support.relaunching import assert_resumes_exactly, crash, launch

CANNOT_TELL = "cannot tell this loader from another"


class Stream:
    """Each pass is the next three items. Its plain attributes say nothing of its data."""

    def __init__(self, first=0, key="at"):
        self.items, self.keys, self.at = range(first, first + 99), [key], 0

    def __iter__(self):
        while True:
            self.at += 1
            yield self.items[self.at]
            if self.at % 3 == 0:
                return

    def state_dict(self):
        return {self.keys[0]: self.at}

    def load_state_dict(self, state):
        self.at = state[self.keys[0]]


class Sequence:
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return range(7)[index]


def training(make, choose, *, has_until=False, is_in_state=False):
    """Five epochs of three items, with a save at the end of each."""

    def program(folder, tick):
        loaders = make()
        state = {"seen": [], "loaders": loaders if is_in_state else None}
        with sk.Run(folder, state, background=False) as run:
            for epoch in run.epochs(5):
                for item in run.batches(choose(loaders, epoch), until=3 * epoch + 3 if has_until else None):
                    tick()
                    state["seen"].append(item)
                run.report()
        return state["seen"]

    return program


def in_order(*order):
    return lambda loaders, epoch: loaders[order[epoch]]


def assert_warns_of_an_inexact_resume(program, folder, epochs, message):
    crash(program, folder / "broken", 3 * epochs)
    with pytest.warns(sk.CheckpointWarning, match=message) as caught:
        resumed = launch(program, folder / "broken")
    assert len(caught) == 1
    assert resumed != launch(program, folder / "unbroken")


@pytest.mark.parametrize("key", ["at", "another kind of state"])
def test_streams_that_look_alike_are_told_apart_by_their_data(key, tmp_path):
    program = training(lambda: [Stream(), Stream(100, key)], in_order(0, 1, 1, 0, 1))
    assert_resumes_exactly(program, tmp_path, 6)


@pytest.mark.parametrize("epochs", [1, 2], ids=["one was used", "both were used"])
def test_a_stream_that_is_taken_for_its_twin_is_warned_of(epochs, tmp_path):
    program = training(
        lambda: [Stream(), Stream()], in_order(0, 1, 1, 0, 1) if epochs == 1 else in_order(0, 0, 1, 1, 0)
    )
    assert_warns_of_an_inexact_resume(program, tmp_path, 2 * epochs - 1, CANNOT_TELL)


def test_a_sequence_that_goes_on_with_its_twins_pass_is_warned_of(tmp_path):
    program = training(lambda: [list(range(7)), list(range(7))], in_order(0, 1, 1, 0, 1), has_until=True)
    assert_warns_of_an_inexact_resume(program, tmp_path, 1, CANNOT_TELL)


def test_twins_whose_every_pass_is_new_need_no_warning(tmp_path):
    assert_resumes_exactly(training(lambda: [[1, 2, 3], [1, 2, 3]], in_order(0, 1, 1, 0, 1)), tmp_path, 3)


@pytest.mark.parametrize("has_until", [False, True])
@pytest.mark.parametrize("make", [Stream, lambda: sk.resumable(Stream()), lambda: sk.resumable([1, 2, 3])])
def test_twins_in_the_state_are_known_by_their_names(make, has_until, tmp_path):
    program = training(lambda: [make(), make()], in_order(0, 1, 1, 0, 1), has_until=has_until, is_in_state=True)
    assert_resumes_exactly(program, tmp_path, 3, 6)


def remade(loaders, _epoch):
    loaders[:] = [Stream()]
    return loaders[0]


def test_a_stream_that_is_made_anew_under_a_name_is_warned_of_only_if_it_was_mistaken(tmp_path):
    assert_warns_of_an_inexact_resume(training(list, remade), tmp_path / "early", 1, "a new loader in each epoch")
    assert_resumes_exactly(training(list, remade), tmp_path / "late", 6)


def test_a_stream_that_is_made_in_the_call_is_new_unless_it_refers_to_itself_and_then_is_warned_of(tmp_path):
    def in_a_cycle(*_):
        stream = Stream()
        stream.itself = stream
        return stream

    assert_resumes_exactly(training(list, lambda *_: Stream()), tmp_path / "plain", 3)
    assert_warns_of_an_inexact_resume(training(list, in_a_cycle), tmp_path / "cycle", 1, CANNOT_TELL)


def test_a_stream_that_follows_a_temporary_one_and_is_taken_for_new_is_warned_of(tmp_path):
    program = training(lambda: [Stream()], lambda loaders, epoch: loaders[0] if epoch else Stream(100))
    assert_warns_of_an_inexact_resume(program, tmp_path / "after one use", 2, "took this loader for a new one")
    assert_resumes_exactly(program, tmp_path / "otherwise", 3, 6)


def setting(attribute):
    def choose(loader, epoch):
        setattr(loader, attribute, epoch)
        return loader

    return training(Sequence, choose, has_until=True)


def test_a_loader_that_is_told_its_epoch_is_known_again_and_one_with_another_changing_attribute_warns(tmp_path):
    assert_resumes_exactly(setting("epoch"), tmp_path / "epoch", 3, 3)
    assert_warns_of_an_inexact_resume(setting("noise"), tmp_path / "noise", 2, "took this loader for a new one")


@pytest.mark.parametrize("make", [lambda: sk.resumable(range(7)), Stream], ids=["resumable", "stream"])
def test_a_loader_that_rename_gives_another_name_goes_on_with_its_pass(make, tmp_path):
    def named(name):
        def program(folder, tick):
            state = {"seen": [], name: make()}
            with sk.Run(folder, state, background=False, rename={r"^old/": "new/"}) as run:
                for epoch in run.epochs(4):
                    for item in run.batches(state[name], until=2 * epoch + 2):
                        tick()
                        state["seen"].append(item)
                    run.report()
            return state["seen"]

        return program

    crash(named("old"), tmp_path / "broken", 2)
    assert launch(named("new"), tmp_path / "broken") == launch(named("old"), tmp_path / "unbroken")
