"""A metric is stored with the weights that it was measured on."""

import copy
import dataclasses
import shutil

import numpy as np
import pytest

import statekeep as sk
from support import SUPPORT, assert_same, forking, module
from support.relaunching import Ticks, assert_resumes_exactly, launch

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


def top_of_item(measured, *, steps=7, **options):
    """As nanoGPT's loop is: it evaluates, and then updates."""

    def program(folder, tick):
        model, state = trained()
        with sk.Run(folder, state, **options) as run:
            for step in run.steps(steps):
                tick()
                if step % 3 == 0:
                    measured[step] = copy.deepcopy(model.state_dict())
                    run.report(distance=abs(step - 3))
                models.learn(model, state["optimizer"])
        return models.values(state)

    return program


def test_a_metric_from_the_top_of_an_item_gets_a_step_with_its_own_weights(tmp_path):
    measured = {}
    final = assert_resumes_exactly(top_of_item(measured), tmp_path, 2, 3)
    for folder in ("unbroken", "broken"):
        *reported, last = sk.Run(tmp_path / folder).checkpoints
        assert [(step.step, step.metrics["distance"]) for step in reported] == [(0, 3), (3, 0), (6, 3)]
        for step in reported:
            assert_same(dict(sk.load(step.path)["model"]), dict(measured[step.step]))
        assert (last.step, last.metrics) == (7, {})
        _, state = trained()
        sk.restore(state, last)
        assert_same(models.values(state), final)


def test_the_best_step_of_such_a_run_resumes_and_forks_exactly(tmp_path):
    keep = sk.Keep(last=1, best=1, metric="distance")
    final = launch(top_of_item({}, keep=keep), tmp_path / "run")
    best = sk.Run(tmp_path / "run").best
    assert best.step == 3
    ticks = Ticks()
    assert_same(launch(top_of_item({}, start_from=best), tmp_path / "fork", ticks), final)
    assert ticks.count == 3
    assert_same(launch(top_of_item({}, keep=keep, resume="best"), tmp_path / "run"), final)


def test_a_kill_between_the_last_metrics_step_and_the_final_one_loses_neither(tmp_path):
    final = launch(top_of_item({}), tmp_path)
    shutil.rmtree(sk.Run(tmp_path).latest.path)
    ticks = Ticks()
    assert_same(launch(top_of_item({}), tmp_path, ticks), final)
    _, state = trained()
    sk.restore(state, tmp_path)
    assert_same(models.values(state), final)
    assert (ticks.count, [step.step for step in sk.Run(tmp_path).checkpoints]) == (0, [0, 3, 6, 7])


def test_weights_that_are_swapped_in_for_a_report_are_the_ones_that_its_step_shows(tmp_path):
    measured = {}

    def program(folder, tick):
        model, state = trained()
        with sk.Run(folder, state, every=2) as run:
            for epoch in run.epochs(3):
                for _ in run.batches(range(2)):
                    tick()
                    models.learn(model, state["optimizer"])
                own = model[0].weight.data
                model[0].weight.data = own / 2
                measured[epoch] = copy.deepcopy(model.state_dict())
                run.report(epoch=epoch)
                model[0].weight.data = own
        return models.values(state)

    with pytest.warns(sk.CheckpointWarning, match="Step 6, the last, shows the weights that epoch was measured on"):
        assert_resumes_exactly(program, tmp_path, 3)
    steps = sk.Run(tmp_path / "unbroken").checkpoints
    assert [(step.step, step.metrics) for step in steps] == [(2 * epoch + 2, {"epoch": epoch}) for epoch in range(3)]
    for epoch, step in enumerate(steps):
        assert_same(dict(sk.load(step)["model"]), dict(measured[epoch]))


def test_metrics_from_before_and_after_one_update_get_a_step_each(tmp_path):
    model, state = trained()
    with sk.Run(tmp_path, state) as run:
        for _ in run.steps(1):
            run.report(before=model[0].weight.sum())
            models.learn(model, state["optimizer"])
            run.report(after=model[0].weight.sum())
    totals = [sk.load(step)["model"]["0.weight"].sum().item() for step in run.checkpoints]
    assert [step.metrics for step in run.checkpoints] == [{"before": totals[0]}, {"after": totals[1]}]


def test_a_nan_in_the_later_weights_marks_the_step(tmp_path):
    state = {"w": np.zeros(2)}
    with pytest.warns(sk.CheckpointWarning, match="NaN"), sk.Run(tmp_path, state) as run:
        for _ in run.steps(1):
            run.report(loss=1)
            state["w"] += np.nan
    assert [step.has_nan for step in run.checkpoints] == [True, True]


def test_large_weights_are_copied_only_where_a_report_has_needed_it_and_never_rank_wrongly(tmp_path):
    state = {"w": np.zeros(3 << 20)}
    warns = pytest.warns(sk.CheckpointWarning, match="metric total was measured on, so it is left out")
    with warns, sk.Run(tmp_path, state, keep=sk.Keep(best=9, metric="total")) as run:
        for step in run.steps(6):
            if step % 2 == 0:
                run.report(total=state["w"][0])
            state["w"] += step > 0
    found = {step.step: (step.metrics, sk.load(step)["w"][0]) for step in run.checkpoints}
    assert found == {1: ({"total": 0}, 0), 4: ({"total": 3}, 3), 6: ({}, 5)}


def test_a_model_inside_another_stateful_object_is_found(tmp_path):
    class App:
        def __init__(self):
            self.model = models.network()
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

        def state_dict(self):
            return {"net": self.model.state_dict()}

        def load_state_dict(self, state):
            self.model.load_state_dict(state["net"])

    app = App()
    first = copy.deepcopy(app.model.state_dict())
    with sk.Run(tmp_path, {"app": app}) as run:
        for _ in run.steps(1):
            run.report(loss=1)
            models.learn(app.model, app.optimizer)
    assert_same(dict(sk.load(run.checkpoints[0])["app"]["net"]), dict(first))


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


class Layers:
    def __init__(self, layers):
        self.layers = layers

    def state_dict(self):
        return {"layers": tuple(layer.copy() for layer in self.layers)}

    def load_state_dict(self, state):
        self.layers = state["layers"]


@pytest.mark.parametrize("every", [None, 2])
@pytest.mark.parametrize("holder", [TrainState, Layers])
@pytest.mark.parametrize("frozen", [0, 99], ids=["alone", "beside a larger array"])
def test_weights_that_are_no_pytorch_model_are_found_too(holder, every, frozen, tmp_path):
    state = {"train": holder((np.zeros(frozen), np.zeros(3)))}
    with sk.Run(tmp_path, state, every=every, keep=sk.Keep(best=9, metric="total")) as run:
        for step in run.steps(4):
            if step == 2:
                run.report(total=state["train"].layers[1].sum())
            state["train"].layers[1][:] += 1
    assert (run.best.step, run.best.metrics) == (2, {"total": 6})
    assert sk.load(run.best)["train"]["layers"][1].sum() == 6


@pytest.mark.parametrize("rows", [100, 3 << 20], ids=["small", "large"])
def test_a_swap_of_a_few_rows_is_seen(rows, tmp_path):
    model = torch.nn.Embedding.from_pretrained(torch.zeros(rows, 2))
    row = model.weight[rows // 7]
    with sk.Run(tmp_path, {"model": model}, every=1) as run:
        for step in run.steps(3):
            row += 1
            if step == 1:
                row /= 2
                run.report(value=row[0])
                row *= 2
    (step,) = (step for step in run.checkpoints if step.metrics)
    assert sk.load(step)["model"]["weight"][rows // 7].tolist() == [step.metrics["value"]] * 2


@pytest.mark.parametrize("holder", [TrainState, Layers])
def test_weights_beside_a_model_are_kept_too(holder, tmp_path):
    state = {"frozen": torch.nn.Linear(2, 2), "average": holder((np.zeros(2),))}
    with sk.Run(tmp_path, state) as run:
        for _ in run.steps(1):
            run.report(total=0)
            state["average"].layers[0][:] += 1
    assert [(step.metrics, sk.load(step)["average"]["layers"][0][0]) for step in run.checkpoints] == [
        ({"total": 0}, 0),
        ({}, 1),
    ]


def test_an_nnx_model_with_random_keys_keeps_its_weights(tmp_path):
    nnx = module("flax.nnx")
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    with sk.Run(tmp_path, {"model": model}) as run:
        for _ in run.steps(1):
            run.report(total=0)
            nnx.update(model.layers[0], {"bias": model.layers[0].bias + 1})
    assert [sk.load(step)["model"]["layers"][0]["bias"].sum() for step in run.checkpoints] == [0, 2]


def test_a_number_that_is_noted_after_a_report_is_no_change_of_the_weights(tmp_path):
    state = {"w": np.zeros(2), "losses": np.zeros(2)}
    with sk.Run(tmp_path, state) as run:
        for step in run.steps(2):
            state["w"] += 1
            run.report(loss=1)
            state["losses"][step] = 1
    assert [(step.step, step.metrics) for step in run.checkpoints] == [(1, {"loss": 1}), (2, {"loss": 1})]


def test_a_report_on_rank_0_alone_or_of_sharded_weights_keeps_its_weights(tmp_path):
    done = forking.torchrun(2, SUPPORT / "reporting_ranks.py", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
