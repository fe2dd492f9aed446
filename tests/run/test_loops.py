"""The loops as objects: their length, progress bars around them, and what cannot be nested."""

import io

import pytest

import statekeep as sk
from support import module
from support.relaunching import assert_resumes_exactly, crash, launch

tqdm = module("tqdm").tqdm


def bar_over(items):
    return tqdm(items, file=io.StringIO())


@pytest.mark.parametrize("length_of", [len, lambda loop: bar_over(loop).total], ids=["len", "tqdm"])
@pytest.mark.parametrize(
    ("crash_after", "lengths"),
    [(None, [3, 2, 4, 4, 5]), (2, [1, 2, 4, 4, 5]), (9, [0, 1, 2, 5]), (13, [0, 0, 3])],
    ids=["fresh", "in steps", "in an epoch", "in until"],
)
def test_a_loops_length_is_how_many_items_it_then_gives(length_of, crash_after, lengths, tmp_path):
    told, given = [], []

    def counted(loop):
        index = len(told)
        told.append(length_of(loop))
        given.append(0)
        return index, loop

    def drain(index, loop, tick):
        for _ in loop:
            tick()
            given[index] += 1

    def program(folder, tick):
        told.clear()
        given.clear()
        with sk.Run(folder, {}, every=1) as run:
            drain(*counted(run.steps(3)), tick)
            index, epochs = counted(run.epochs(2))
            for _ in epochs:
                given[index] += 1
                drain(*counted(run.batches("abcd")), tick)
            drain(*counted(run.batches("ab", until=16)), tick)

    if crash_after:
        crash(program, tmp_path, crash_after)
    launch(program, tmp_path)
    assert told == given == lengths


def test_a_loop_over_a_stream_has_no_length_and_a_bar_does_without(tmp_path):
    with sk.Run(tmp_path, {}) as run:
        loop = run.batches(iter("ab"))
        with pytest.raises(TypeError, match="no length"):
            len(loop)
        bar = bar_over(loop)
        assert (bar.total, list(bar)) == (None, ["a", "b"])


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda loop: (bar := bar_over(loop), enumerate(bar)), id="enumerate(bar)"),
        pytest.param(lambda loop: (bar := bar_over(enumerate(loop)), bar), id="tqdm(enumerate)"),
    ],
)
def test_a_break_out_of_a_loop_that_has_a_name_lets_the_next_one_begin(wrap, tmp_path):
    def program(folder, tick):
        state = {"seen": ""}
        with sk.Run(folder, state, every=1) as run:
            for _ in run.epochs(2):
                _name, items = wrap(run.batches("abcd"))
                for _, letter in items:
                    if letter == "c":
                        break
                    tick()
                    state["seen"] += letter
                for letter in run.batches("XY"):
                    tick()
                    state["seen"] += letter
        return state["seen"]

    assert_resumes_exactly(program, tmp_path, 3, 2, expected="abXYabXY")


@pytest.mark.parametrize(
    ("wrap", "outer", "inner", "message"),
    [
        (iter, "steps", "batches", "cannot run inside another"),
        (iter, "batches", "steps", "cannot run inside another"),
        (iter, "steps", "epochs", "must be the outermost"),
        (iter, "epochs", "epochs", "must be the outermost"),
        (bar_over, "batches", "steps", "cannot run inside another"),
        (bar_over, "epochs", "epochs", "must be the outermost"),
    ],
)
def test_loops_that_cannot_be_nested_still_raise(wrap, outer, inner, message, tmp_path):
    def loop(kind, count):
        return getattr(run, kind)(range(count) if kind == "batches" else count)

    with pytest.raises(RuntimeError, match=message), sk.Run(tmp_path, {}) as run:
        for _ in wrap(loop(outer, 3)):
            for _ in loop(inner, 1):
                pass


def test_epochs_inside_a_loop_under_a_bar_are_told_to_be_the_outermost(tmp_path):
    with pytest.raises(RuntimeError, match="must be the outermost"), sk.Run(tmp_path, {}) as run:
        for _ in bar_over(run.steps(3)):
            list(run.epochs(1))


def test_a_loop_whose_loader_raises_has_ended(tmp_path):
    with sk.Run(tmp_path, {}) as run:
        with pytest.raises(ZeroDivisionError):
            list(run.batches(1 / number for number in (1, 0)))
        assert list(run.batches("XY")) == ["X", "Y"]


def test_a_condition_that_sends_the_replay_past_the_saved_loop_is_warned_of(tmp_path):
    def program(folder, tick):
        with sk.Run(folder, state := {"loss": 2}, every=1) as run:
            for _ in run.epochs(2):
                if state["loss"] < 2:
                    break
                for _ in run.batches("abc"):
                    tick()
                    state["loss"] -= 1
            list(run.steps(9))

    crash(program, tmp_path, 2)
    with pytest.warns(sk.CheckpointWarning, match="has not come to the loop"):
        launch(program, tmp_path)


def test_a_save_after_a_break_out_of_a_named_bar_over_epochs_is_taken_at_once(tmp_path):
    with sk.Run(tmp_path, state := {"n": 1}) as run:
        bar = bar_over(run.epochs(3))
        for _ in bar:
            break
        run.save()
        state["n"] = 2
    assert sk.load(tmp_path) == {"n": 1}
