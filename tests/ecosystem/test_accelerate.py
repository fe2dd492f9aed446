"""What Accelerate prepares resumes exactly. The oracles are the bare prepared loader and an unbroken run."""

import datasets
import pytest
import torch
from accelerate import Accelerator, DistributedType, skip_first_batches
from torch.utils.data import DataLoader

import statekeep as sk
from statekeep.errors import CheckpointWarning
from support import SUPPORT, accelerate_loaders, assert_same, forking
from support.accelerate_loaders import Samples, StatefulStream, prepare
from support.accelerate_programs import STATES, one_epoch, training
from support.relaunching import assert_resumes_exactly, launch

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:Detected call of")


def linear(accelerator):
    model = torch.nn.Linear(2, 1)
    return accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.1))


def test_each_kind_of_loader_gives_what_the_bare_one_does_and_resumes():
    accelerate_loaders.check_loaders()


def test_loaders_and_training_on_two_processes(tmp_path):
    done = forking.torchrun(2, SUPPORT / "accelerate_programs.py", tmp_path)
    assert done.stdout.count("checked on 2") == 2, done.stderr
    with pytest.warns(CheckpointWarning, match="saved by 2 ranks"):
        assert sorted(launch(one_epoch, tmp_path / "resized")) == list(range(19))


@pytest.mark.parametrize("dispatch", [False, True])
def test_finished_batches_are_not_loaded_and_none_is_loaded_early(dispatch):
    def wrapped():
        return sk.resumable(prepare(Samples(), {"batch_size": 2}, {"dispatch_batches": dispatch})[1])

    first, second = wrapped(), wrapped()
    for _ in zip(range(3), first, strict=False):
        state = first.state_dict()
    second.load_state_dict(state)
    next(iter(second))
    assert second.dataset.loaded == [6, 7]


@pytest.mark.parametrize("keys", STATES.values(), ids=STATES)
def test_accumulation_resumes_exactly(tmp_path, keys):
    *_, log = assert_resumes_exactly(training(keys), tmp_path, 4, 6)
    assert [synced for synced in log if type(synced) is bool] == 2 * [*3 * [False, False, True], True]


@pytest.mark.parametrize("more", [(), ("held_out",)], ids=["outside the state", "in the state"])
def test_a_stateful_validation_loader_draws_as_it_would_have(tmp_path, more):
    program = training((*STATES["everything"], *more), reports=False, use_stateful_dataloader=True)
    assert_resumes_exactly(program, tmp_path, 4, 10)


def test_a_stateful_loader_in_the_state_resumes_a_loop_of_the_programs_own(tmp_path):
    def program(folder, tick):
        state = {"seen": [], "loader": prepare(Samples(), {"batch_size": 4}, {"use_stateful_dataloader": True})[1]}
        with sk.Run(folder, state) as run:
            for batch in state["loader"]:
                tick()
                state["seen"] += [*batch["index"].tolist(), torch.rand(()).item()]
                run.save(run.step + 1)
        return state["seen"]

    assert_resumes_exactly(program, tmp_path, 2)


def test_a_save_waits_for_the_update(tmp_path):
    launch(training(STATES["only the accelerator"], reports=False), tmp_path)
    assert [step.step for step in sk.Run(tmp_path, {}).checkpoints] == [3, 6, 9, 10, 13, 16, 19, 20]


def test_the_accelerator_stores_only_what_the_state_lacks(path):
    accelerator = Accelerator(cpu=True)
    model, optimizer = linear(accelerator)
    model(torch.ones(2)).backward()
    optimizer.step()
    sk.save({"accelerator": accelerator, "model": model}, path)
    stored = sk.load(path)["accelerator"]
    assert stored["models.0"] is None
    other = Accelerator(cpu=True)
    other_model, other_optimizer = linear(other)
    sk.restore({"accelerator": other, "model": other_model}, path)
    assert_same(other_optimizer.state_dict(), optimizer.state_dict())
    linear(other)
    with pytest.raises(sk.MismatchError, match="accelerator/models.1"):
        sk.restore({"accelerator": other, "model": other_model}, path)


def test_an_accelerator_whose_state_an_engine_keeps_is_refused(path, monkeypatch):
    accelerator = Accelerator(cpu=True)
    monkeypatch.setattr(Accelerator, "distributed_type", DistributedType.DEEPSPEED)  # It does not run on a CPU.
    with pytest.raises(sk.UnsupportedValueError, match="DeepSpeed keeps to itself"):
        sk.save({"accelerator": accelerator}, path)


def test_an_optimizer_that_is_replaced_in_a_finished_epoch(tmp_path):
    def program(folder, tick):
        accelerator = Accelerator(cpu=True)
        model, optimizer = linear(accelerator)
        state = {"model": model, "optimizer": optimizer, "accelerator": accelerator}
        with sk.Run(folder, state, every=1) as run:
            for epoch in run.epochs(3):
                if epoch == 1:
                    state["optimizer"] = accelerator.prepare(torch.optim.Adam(model.parameters(), lr=0.01))
                for batch in run.batches(torch.randn(3, 2)):
                    tick()
                    with accelerator.accumulate(model):
                        accelerator.backward(model(batch).square().sum())
                        state["optimizer"].step()
                        state["optimizer"].zero_grad()
        return model.state_dict()

    assert_resumes_exactly(program, tmp_path, 4, 3)


def test_optimizers_that_only_the_accelerator_holds_are_prepared_phase_by_phase(tmp_path):
    def program(folder, tick):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = accelerator.prepare(torch.nn.Linear(2, 1))
        with sk.Run(folder, {"accelerator": accelerator}, every=1) as run:
            for phase in (1, 2):
                optimizer = accelerator.prepare(torch.optim.Adam(model.parameters(), lr=0.1 / phase))
                for _ in run.steps(5 * phase):
                    tick()
                    with accelerator.accumulate(model):
                        accelerator.backward(model(torch.randn(2)).square().sum())
                        optimizer.step()
                        optimizer.zero_grad()
        return model.state_dict()

    assert_resumes_exactly(program, tmp_path, 3, 5)


def test_a_stream_that_is_prepared_in_each_epoch_is_new_though_the_accelerator_holds_the_last(tmp_path):
    def program(folder, tick):
        accelerator, state = Accelerator(cpu=True), {"seen": []}
        with sk.Run(folder, state, every=1) as run:
            for _ in run.epochs(3):
                for batch in run.batches(accelerator.prepare(DataLoader(StatefulStream(), 8))):
                    tick()
                    state["seen"] += batch["index"].tolist()
                run.report()
        return state["seen"]

    assert_resumes_exactly(program, tmp_path, 3, 1, expected=3 * list(range(19)))


def reading(make_loader, *, until=None, leaves_at=None):
    def program(folder, tick):
        state = {"seen": [], "generator": torch.Generator().manual_seed(1)}
        loader = make_loader(Accelerator(cpu=True), state["generator"])
        with sk.Run(folder, state, every=1, background=False) as run:
            for epoch in run.epochs(2):
                for batch in run.batches(loader, until=until and until * (epoch + 1)):
                    tick()
                    state["seen"] += batch["x"].flatten().tolist()
                    if leaves_at and run.step == leaves_at * (epoch + 1):
                        break
        return state["seen"]

    return program


class Drawing(Samples):
    def __init__(self, generator):
        super().__init__()
        self.generator = generator

    def __getitem__(self, index):
        return {"x": torch.rand(1, generator=self.generator)}


def hugging_face_stream():
    return datasets.Dataset.from_dict({"x": list(range(19))}).to_iterable_dataset(4).shuffle(seed=0, buffer_size=4)


LOADERS = {
    "draws from the state": lambda accelerator, generator: accelerator.prepare(DataLoader(Drawing(generator), 4)),
    "own state": lambda accelerator, _: accelerator.prepare(DataLoader(StatefulStream(0.1), 4)),
    "datasets": lambda accelerator, _: accelerator.prepare(DataLoader(hugging_face_stream(), 4)),
    "skipping": lambda accelerator, _: skip_first_batches(accelerator.prepare(DataLoader(Samples(), 3)), 1),
}


@pytest.mark.parametrize(
    ("name", "loop"),
    [
        ("draws from the state", {"until": 3}),
        ("own state", {"until": 3}),
        ("own state", {"leaves_at": 3}),
        ("datasets", {"leaves_at": 3}),
        ("skipping", {"until": 3}),
    ],
    ids=str,
)
def test_the_batch_that_accelerate_reads_ahead_is_not_lost(tmp_path, name, loop):
    assert_resumes_exactly(reading(LOADERS[name], **loop), tmp_path, 2, 1, 1)


def test_a_validation_loop_that_is_left_does_not_hide_the_last_batch():
    accelerator, loader = prepare(Samples(), {"batch_size": 8}, {})
    held_out, ends = accelerator.prepare(DataLoader(Samples())), []
    for _ in sk.resumable(loader):
        ends.append(accelerator.gradient_state.end_of_dataloader)
        next(iter(held_out))
    held_out.end()
    assert ends == [False, False, True]


def test_a_registered_object_that_no_step_holds_is_warned_of(tmp_path):
    with pytest.warns(CheckpointWarning, match="register_for_checkpointing"):
        launch(training(("model", "optimizer", "scheduler")), tmp_path)


def test_an_accelerator_that_cannot_be_found_is_warned_of(tmp_path):
    state = {}
    with sk.Run(tmp_path, state) as run, pytest.warns(CheckpointWarning) as caught:
        state["model"], state["optimizer"] = linear(Accelerator(cpu=True, gradient_accumulation_steps=2))
        list(run.steps(1))
    assert any("cannot find the Accelerator" in str(warning.message) for warning in caught)


def test_a_bare_loader_in_the_state_is_warned_of_in_mid_epoch(tmp_path):
    _, loader = prepare(Samples(), {"batch_size": 8}, {})
    with sk.Run(tmp_path, {"loader": loader}) as run, pytest.warns(CheckpointWarning, match="in mid-epoch"):
        for _ in loader:
            run.save(run.step + 1)
