"""torchmetrics' running values survive a save, and stay out of what other readers see of a model."""

import copy
import io

import pytest

import statekeep as sk
from support import SUPPORT, assert_same, forking, module
from support.relaunching import assert_resumes_exactly

torch = module("torch")
tm = module("torchmetrics")
safetensors = module("safetensors.torch")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torchmetrics")


def accuracy():
    return tm.classification.BinaryAccuracy()


def persistent(metric):
    metric.persistent(True)
    return metric


METRICS = {
    "sums": accuracy,
    "lists": lambda: tm.classification.BinaryAUROC(),
    "persistent lists": lambda: persistent(tm.classification.BinaryAUROC()),
    "running moments": tm.PearsonCorrCoef,
    "collection": lambda: tm.MetricCollection([accuracy(), tm.classification.BinaryF1Score(), tm.MeanSquaredError()]),
    "composed": lambda: accuracy() + tm.MeanSquaredError(),
    "window": lambda: tm.wrappers.Running(tm.MeanSquaredError(), window=4),
    "extremes": lambda: tm.MinMaxMetric(accuracy()),
    "bootstrap": lambda: tm.BootStrapper(accuracy(), num_bootstraps=2),
    "tracker": lambda: tm.MetricTracker(accuracy()),
}


def feed(metric):
    metric.update(
        torch.rand(8),
        (torch.arange(8) % 2).to(torch.float32 if isinstance(metric, tm.PearsonCorrCoef) else torch.int64),
    )


class Model(nn.Linear):
    def __init__(self, make=METRICS["lists"]):
        super().__init__(2, 2)
        self.metric = make()


@pytest.mark.parametrize(
    ("name", "in_model"), [*((name, False) for name in METRICS), ("collection", True), ("tracker", True)]
)
def test_a_run_resumes_a_metric(name, in_model, tmp_path):
    def program(folder, tick):
        model = Model(METRICS[name])
        metric, results = model.metric, []
        is_tracker = isinstance(metric, tm.MetricTracker)
        with sk.Run(folder, {"held": model if in_model else metric, "results": results}, every=1) as run:
            for _ in run.epochs(2):
                metric.increment() if is_tracker else metric.reset()
                for _ in run.batches(range(3)):
                    tick()
                    feed(metric)
                    results.append(copy.deepcopy(metric.compute()))
        return results, metric.compute_all() if is_tracker else metric.compute()

    assert_resumes_exactly(program, tmp_path, 2, 2)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: {"model": model}])
@pytest.mark.parametrize("make", [make for name, make in METRICS.items() if name != "tracker"])
def test_a_restore_replaces_what_a_metric_has_counted(make, wrap, path):
    saved, target = Model(make), Model(make)
    for metric in saved.metric, saved.metric, target.metric:
        feed(metric)
    target.metric.compute()
    sk.save(wrap(saved), path)
    sk.restore(wrap(target), path)
    assert_same(target.metric.compute(), saved.metric.compute())


def test_metrics_that_shared_their_sums_when_saved_count_apart(path):
    saved, target = (
        tm.MetricCollection({key: tm.MeanSquaredError() for key in "ab"}, compute_groups=False) for _ in range(2)
    )
    feed(saved.a)
    saved.b.sum_squared_error, saved.b.total = saved.a.sum_squared_error, saved.a.total
    sk.save({"metrics": saved}, path)
    sk.restore({"metrics": target}, path)
    feed(target.a)
    assert [target.a.total.item(), target.b.total.item()] == [16, 8]


def test_each_rank_gets_its_own_values_back(tmp_path):
    done = forking.torchrun(2, SUPPORT / "metric_ranks.py", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_lightning_module_is_a_model(path):
    class Module(module("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.metrics = nn.ModuleDict({"val": METRICS["collection"]()})

    feed((saved := Module()).metrics["val"])
    sk.save({"module": saved}, path)
    copied = sk.load(path, like={"module": Module()})["module"]
    assert_same(copied.metrics["val"].compute(), saved.metrics["val"].compute())


def test_exports_load_as_they_did(path, tmp_path):
    feed((saved := Model()).metric)
    sk.save({"model": saved}, path)
    sk.save(saved, tmp_path / "saved.safetensors")
    sk.save(saved, tmp_path / "saved.pt")
    sk.convert(path, tmp_path / "converted.safetensors", root="model")
    states = [safetensors.load_file(tmp_path / f"{name}.safetensors") for name in ("saved", "converted")]
    states += [torch.load(tmp_path / "saved.pt"), sk.load(path)["model"], sk.load(tmp_path / "saved.safetensors")]
    for state in states:
        (plain := nn.Linear(2, 2)).load_state_dict(state)
        assert torch.equal(plain.weight, saved.weight)
    assert not sk.restore(nn.Linear(2, 2), path, root="model").unexpected
    assert not sk.restore(Model(), tmp_path / "saved.pt").missing


def test_steps_with_lists_of_other_lengths_are_averaged(tmp_path):
    model = Model()
    with sk.Run(tmp_path / "run", {"model": model}, every=1) as run:
        for _ in run.steps(2):
            feed(model.metric)
    sk.average(run.checkpoints, tmp_path / "mean", root="model")
    assert torch.equal(sk.load(tmp_path / "mean")["weight"], model.weight)


def test_a_step_without_running_values_resumes_with_a_warning(tmp_path):
    with sk.Run(tmp_path, {"model": nn.Linear(2, 2), "metric": nn.Module()}) as run:
        list(run.steps(2))
    state = {"model": Model(), "metric": accuracy()}
    warning = r"no running values.*\n.*model/metric\n +metric"
    with pytest.warns(sk.CheckpointWarning, match=warning), sk.Run(tmp_path, state) as run:
        assert list(run.steps(3)) == [2]


def test_another_metric_is_left_alone_with_a_warning(path):
    saved, target = (Model(lambda n=n: tm.classification.MulticlassConfusionMatrix(n)) for n in (2, 3))
    sk.save({"model": saved}, path)
    with pytest.warns(sk.CheckpointWarning, match=r"confmat\[2, 2\].*model/metric"):
        sk.restore({"model": target}, path)
    assert target.metric.confmat.shape == (3, 3) and torch.equal(target.weight, saved.weight)


def test_an_export_of_a_lone_metric_warns():
    with pytest.warns(sk.CheckpointWarning, match="only the statekeep format"):
        sk.save({"metric": accuracy()}, io.BytesIO(), format="torch")
