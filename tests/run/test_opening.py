"""Code before the first loop that puts an entry back to its initial value, as the first of several phases does."""

import pytest

import statekeep as sk
from support import module
from support.relaunching import assert_resumes_exactly, crash, launch

torch = module("torch")
models = module("support.small_models")


@pytest.mark.parametrize("renews_the_optimizer", [False, True])
def test_the_first_phases_set_up_is_not_taken_for_a_new_setting(renews_the_optimizer, tmp_path):
    def program(folder, tick):
        model = models.network()
        state = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1), "count": 0}
        with sk.Run(folder, state, every=1) as run:
            for epochs, rate in (1, 0.1), (2, 0.001):
                if renews_the_optimizer:
                    state["optimizer"] = torch.optim.Adam(model.parameters(), rate)
                state["optimizer"].param_groups[0]["lr"], state["count"] = rate, 0
                for _ in run.epochs(epochs):
                    for _ in run.batches(range(3)):
                        tick()
                        state["count"] += 1
                        models.learn(model, state["optimizer"])
        return models.values(state)

    assert_resumes_exactly(program, tmp_path, 2, 2)


def test_a_reset_by_a_program_that_knows_it_has_resumed_is_kept_with_a_warning(tmp_path):
    def program(folder, tick):
        with sk.Run(folder, state := {"patience": 0}, every=1) as run:
            if run.resumed:
                state["patience"] = 0
            for _ in run.steps(5):
                tick()
                state["patience"] += 1
        return state["patience"]

    crash(program, tmp_path, 3)
    with pytest.warns(sk.CheckpointWarning, match="initial values:\n  patience"):
        assert launch(program, tmp_path) == 2


def test_a_change_to_one_array_of_a_list_is_kept_while_the_replay_of_another_is_undone(tmp_path):
    def program(folder, tick):
        with sk.Run(folder, state := {"arrays": [torch.zeros(1), torch.zeros(1)]}, every=1) as run:
            if run.resumed:
                state["arrays"][0] += 7
            for _ in run.epochs(1):
                state["arrays"][1] += 1
                for _ in run.batches(range(3)):
                    tick()
        return [array.item() for array in state["arrays"]]

    crash(program, tmp_path, 2)
    assert launch(program, tmp_path) == [7, 1]
