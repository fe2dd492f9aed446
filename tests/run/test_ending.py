"""The ways to end a launch early, and what the next launch then does."""

import datetime
import random
import time

import pytest

import statekeep as sk


def train(folder, act=lambda run: None, at=None, **options):
    """Calls `act` in the item that has this number. Returns the items that this launch did."""
    state, done = {"seen": []}, []
    with sk.Run(folder, state, **options) as run:
        for epoch in run.epochs(2):
            for item in run.batches(range(3)):
                if 3 * epoch + item == at:
                    act(run)
                done.append(3 * epoch + item)
                state["seen"].append(done[-1])
        for step in run.steps(8):
            done.append(step)
            state["seen"].append(step)
    assert state["seen"] == list(range(run.step))
    return done


def steps_in(folder):
    return [step.step for step in sk.Run(folder).checkpoints]


@pytest.mark.parametrize("at", [1, 2], ids=["in mid-epoch", "in an epoch's last item"])
def test_stop_saves_after_the_item_and_exits_with_75_and_the_next_launch_goes_on(at, tmp_path):
    with pytest.raises(SystemExit) as caught:
        train(tmp_path, sk.Run.stop, at)
    assert (caught.value.code, steps_in(tmp_path)) == (75, [at + 1])
    assert train(tmp_path, sk.Run.stop, at) == list(range(at + 1, 8))


def test_a_stop_between_two_loops_is_not_repeated_by_the_next_launch(tmp_path):
    def program():
        with sk.Run(tmp_path, {}) as run:
            done.extend(run.steps(2))
            run.stop()
            done.extend(run.steps(4))

    done = []
    with pytest.raises(SystemExit, match="75"):
        program()
    assert done == [0, 1]
    program()
    assert done == [0, 1, 2, 3]


def test_the_time_limit_counts_from_entering_and_acts_as_a_stop(tmp_path, monkeypatch):
    clock, hours = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600 * hours[0])
    run = sk.Run(tmp_path, {}, time_limit=datetime.timedelta(hours=2.5))
    hours[0] = 100
    with pytest.raises(SystemExit, match="75"), run:
        for _ in run.steps(9):
            hours[0] += 1
    assert steps_in(tmp_path) == [3]


def test_a_launch_that_starts_out_of_time_still_does_a_step(tmp_path):
    for _ in range(2):
        with pytest.raises(SystemExit, match="75"):
            train(tmp_path, time_limit=datetime.timedelta(microseconds=1))
    assert steps_in(tmp_path) == [1, 2]
    assert train(tmp_path) == list(range(2, 8))


@pytest.mark.parametrize("limit", [60, datetime.timedelta(0)])
def test_a_time_limit_must_be_a_positive_timedelta(limit, tmp_path):
    with pytest.raises(ValueError, match="time_limit must be a positive timedelta"):
        sk.Run(tmp_path, time_limit=limit)


@pytest.mark.parametrize("at", [1, 2], ids=["in mid-epoch", "in an epoch's last item"])
def test_finish_ends_every_loop_with_a_checkpoint_and_no_later_launch_does_a_step(at, tmp_path, caplog):
    assert train(tmp_path, sk.Run.finish, at) == list(range(at + 1))
    assert train(tmp_path) == train(tmp_path) == []
    assert steps_in(tmp_path) == [at + 1]
    assert "ended by run.finish" in caplog.text


def test_finish_before_a_break_holds_too(tmp_path):
    with sk.Run(tmp_path, {"seen": [0, 1]}) as run:
        for step in run.steps(5):
            if step == 1:
                run.finish()
                break
    with sk.Run(tmp_path, {"seen": []}) as run:
        assert (run.step, list(run.steps(5))) == (2, [])


def test_resumed_is_the_step_that_the_launch_began_from(tmp_path):
    with sk.Run(tmp_path, {}) as run:
        for step in run.steps(3):
            run.report(loss=abs(step - 1))
        assert run.resumed is None
    second = run.checkpoints[1]
    with sk.Run(tmp_path, {}, resume=2) as run:
        list(run.steps(4))
    assert (run.resumed.step, run.resumed.path, run.resumed.metrics) == (2, second.path, {"loss": 0})


@pytest.mark.parametrize(("at", "unsaved"), [(4, "step 4 is"), (5, "steps 4 to 5 are")])
def test_a_bare_break_names_the_steps_that_are_not_saved(at, unsaved, tmp_path):
    warns = pytest.warns(sk.CheckpointWarning, match=f"{unsaved} not saved.*from step 3.*run.finish.*run.stop")
    with warns, sk.Run(tmp_path, {}, every=3) as run:
        for step in run.steps(9):
            if step == at:
                break
    with sk.Run(tmp_path, {}) as run:
        assert list(run.steps(5)) == [3, 4]


def test_a_break_with_nothing_unsaved_is_quiet(tmp_path, recwarn):
    with sk.Run(tmp_path, {}, every=3) as run:
        for step in run.steps(9):
            if step == 3:
                break
    assert not recwarn.list


def test_after_a_break_and_a_save_the_next_launch_goes_on_in_that_loop(tmp_path):
    def program(budget):
        state = {"seen": ""}
        with sk.Run(tmp_path, state) as run:
            for count, letter in enumerate(run.batches("abcdefg"), 1):
                state["seen"] += letter
                if count == budget:
                    break
            run.save()
        return state["seen"]

    assert [program(2), program(3), program(9)] == ["ab", "abcde", "abcdefg"]


@pytest.mark.parametrize("ending", ["save", "report", "finish"])
@pytest.mark.parametrize("place", ["item", "tail"])
def test_a_launch_that_goes_on_after_a_break_says_how_to_end_for_good(place, ending, tmp_path, caplog):
    for _ in range(2):
        assert "run.finish() before it" not in caplog.text
        with sk.Run(tmp_path, {}) as run:
            for _ in run.epochs(9):
                for _ in run.batches(range(3)):
                    if place == "item" and run.step >= 4:
                        break
                if run.step >= 4:
                    break
            getattr(run, ending)()
    assert ("run.finish() before it" in caplog.text) == (ending != "finish")


def test_a_change_after_a_loop_of_ones_own_that_is_saved_twice_is_warned_of(tmp_path):
    def program(last):
        state = {"count": 0}
        with sk.Run(tmp_path, state) as run:
            for step in range(run.step, last):
                run.save(step + 1)
            state["count"] += 1
            run.save()

    program(2)
    with pytest.warns(sk.CheckpointWarning, match="after the program's own loop.*has run twice"):
        program(2)


def test_a_phase_that_a_break_has_ended_is_never_entered_again(tmp_path):
    def program(last):
        state, first_phase = {"seen": []}, []
        random.seed(0)
        with sk.Run(tmp_path, state) as run:
            for step in run.steps(100):
                if step == 2:
                    break
                first_phase.append(random.random())
            drawn = random.random()
            for _ in run.steps(last):
                state["seen"].append((drawn, random.random()))
        return first_phase, state["seen"]

    generator = random.Random(0)
    draws = [generator.random() for _ in range(6)]
    assert program(3)[0] == draws[:2]
    assert program(5) == ([], [(draws[2], draw) for draw in draws[3:]])


def test_what_an_edited_program_saves_after_its_last_loop_is_saved_and_a_rerun_saves_nothing_new(tmp_path):
    def first():
        with sk.Run(tmp_path, state := {"scores": []}) as run:
            list(run.steps(2))
            state["scores"].append("first")
            run.save()

    first()
    first()
    assert sk.load(tmp_path) == {"scores": ["first"]}
    with sk.Run(tmp_path, state := {"scores": []}) as run:
        list(run.steps(2))
        state["scores"].append("edited")
        run.save()
    assert sk.load(tmp_path) == {"scores": ["edited"]}
