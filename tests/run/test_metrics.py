"""A metric is stored with the weights that it was measured on."""

import copy
import dataclasses

import numpy as np
import pytest

import statekeep as sk
from support import assert_same, module
from support.relaunching import assert_resumes_exactly

torch = module("torch")
models = module("support.small_models")


def trained():
    model = models.network()
    return model, {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.1)}


def test_a_metric_keeps_its_weights_while_gradients_are_pending(tmp_path):
    measured = {}

    def program(folder, tick):
        model, state = trained()
        with sk.Run(folder, state) as run:
            for epoch in run.epochs(3):
                for _ in run.batches(range(3)):
                    tick()
                    models.learn(model, state["optimizer"]) if run.step % 2 else models.backward(model)
                measured[epoch] = copy.deepcopy(model.state_dict())
                run.report(epoch=epoch)
        return models.values(state)

    assert_resumes_exactly(program, tmp_path, 4)
    steps = sk.Run(tmp_path / "unbroken").checkpoints
    assert [(step.step, step.metrics) for step in steps] == [(3 * epoch + 3, {"epoch": epoch}) for epoch in range(3)]
    for epoch, step in enumerate(steps):
        assert_same(dict(sk.load(step)["model"]), dict(measured[epoch]))


def test_a_metric_that_is_reported_before_the_items_update_is_warned_of_once(tmp_path):
    model, state = trained()
    warns = pytest.warns(sk.CheckpointWarning, match="loss is stored with other weights.*report after an item's update")
    with warns as caught, sk.Run(tmp_path, state) as run:
        for _ in run.steps(3):
            run.report(loss=1)
            models.learn(model, state["optimizer"])
    assert len(caught) == 1


def test_a_metric_from_the_top_of_an_item_goes_to_the_step_that_was_saved_just_before(tmp_path):
    measured = {}

    def program(folder, tick):
        model, state = trained()
        with sk.Run(folder, state, every=2, keep=sk.Keep(last=1, best=1, metric="distance")) as run:
            for step in run.steps(8):
                tick()
                if step in (2, 4, 6):
                    measured[step] = copy.deepcopy(model.state_dict())
                    run.report(distance=abs(step - 4))
                models.learn(model, state["optimizer"])
        assert [(step.step, step.metrics) for step in run.checkpoints] == [(4, {"distance": 0}), (8, {})]
        assert_same(dict(sk.load(run.best)["model"]), dict(measured[4]))
        return models.values(state)

    assert_resumes_exactly(program, tmp_path, 4)


def average_and_score(folder, give, **options):
    model, state = trained()
    with sk.Run(folder, state, **options) as run:
        for _ in run.steps(2):
            models.learn(model, state["optimizer"])
        last = model[0].weight.detach().clone()
        model[0].weight.data.mul_(0.5)
        give(run, {"loss": 1, "accuracy": 2})
    return run.latest, last, model[0].weight.detach()


@pytest.mark.parametrize(
    ("keep", "fate", "stored"),
    [
        (sk.Keep(best=1, metric="loss"), "loss is left out, since it ranks", {"accuracy": 2}),
        (None, "it is added", {"loss": 1, "accuracy": 2}),
    ],
)
def test_a_metric_of_weights_that_changed_after_the_last_loop_never_ranks_its_step(keep, fate, stored, tmp_path):
    with pytest.warns(sk.CheckpointWarning) as caught:
        step, last, _ = average_and_score(tmp_path, lambda run, metrics: run.report(**metrics), keep=keep)
    assert "loss, accuracy was not measured on that step's; " + fate in str(caught[0].message)
    assert step.metrics == stored
    assert_same(sk.load(step)["model"]["0.weight"], last)


def test_saving_by_hand_stores_such_a_metric_with_its_own_weights(tmp_path):
    keep = sk.Keep(best=1, metric="loss")
    step, _, halved = average_and_score(tmp_path, lambda run, metrics: run.save(metrics=metrics), keep=keep)
    assert step.metrics == {"loss": 1, "accuracy": 2}
    assert_same(sk.load(step)["model"]["0.weight"], halved)


def test_a_step_that_is_saved_again_with_other_weights_drops_its_old_metrics(tmp_path):
    model, state = trained()
    with sk.Run(tmp_path, state) as run:
        run.save(1, {"loss": 1})
        models.learn(model, state["optimizer"])
        run.save(1, {"accuracy": 2})
    assert run.latest.metrics == {"accuracy": 2}


@pytest.mark.parametrize("key", ["optimizer", "second"], ids=["replaced", "added"])
def test_saves_wait_for_a_new_optimizer_and_not_for_the_one_before_it(key, tmp_path):
    def program(folder, tick):
        model, state = trained()
        with sk.Run(folder, state, every=1) as run:
            for _ in run.steps(2):
                tick()
                models.learn(model, state["optimizer"])
            if key == "second":
                model = state["student"] = models.network()
            state[key] = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
            for step in run.steps(8):
                tick()
                if step % 2 == 0:
                    state[key].zero_grad()
                models.backward(model)
                if step % 2:
                    state[key].step()
        return models.values(state)

    assert_resumes_exactly(program, tmp_path, 5)
    assert [step.step for step in sk.Run(tmp_path / "unbroken").checkpoints] == [1, 2, 4, 6, 8]


def test_an_optimizer_that_is_replaced_inside_a_loop_holds_no_save_back(tmp_path):
    def program(folder, tick):
        model, state = trained()
        with sk.Run(folder, state, every=1) as run:
            for step in run.steps(5):
                tick()
                if step == 1:
                    state["optimizer"] = torch.optim.Adam(model.parameters(), lr=0.01)
                model.zero_grad()
                models.backward(model)
                state["optimizer"].step()
        return models.values(state)

    assert_resumes_exactly(program, tmp_path, 3)
    assert [step.step for step in sk.Run(tmp_path / "unbroken").checkpoints] == [1, 2, 3, 4, 5]


@dataclasses.dataclass(frozen=True)
class TrainState:
    layers: tuple


def report_at_the_top(folder, every, *, updates_first=False):
    state = {"train": TrainState((np.zeros(2), np.zeros(3))), "buffer": np.zeros(9 * updates_first)}
    with sk.Run(folder, state, every=every, keep=sk.Keep(best=9, metric="total")) as run:
        for step in run.steps(4):
            if updates_first:
                state["train"].layers[1][:] += 1
            if step == 2:
                run.report(total=state["train"].layers[1].sum())
            (state["buffer"] if updates_first else state["train"].layers[1])[:] += 1
    return run.best


def test_weights_that_are_no_pytorch_model_are_found_inside_a_frozen_container(tmp_path):
    best = report_at_the_top(tmp_path / "saved just before", every=2)
    assert (best.step, best.metrics) == (2, {"total": 6})
    assert sk.load(best)["train"]["layers"][1].sum() == 6
    with pytest.warns(sk.CheckpointWarning, match="total is stored with other weights"):
        report_at_the_top(tmp_path / "not saved", every=None)


def test_a_metric_is_not_moved_back_for_a_large_array_that_is_not_the_weights(tmp_path):
    with pytest.warns(sk.CheckpointWarning, match="total is stored with other weights"):
        assert report_at_the_top(tmp_path, every=2, updates_first=True).step == 3
