"""`trainable` leaves frozen weights out, and knows them again."""

import copy
import io

import pytest
import safetensors.numpy

import statekeep as sk
from statekeep.api import fingerprinting
from support import assert_same, module
from support.relaunching import assert_resumes_exactly, crash, launch

torch = module("torch")
nn = torch.nn


def make(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64), nn.Linear(64, 64))
        model.append(nn.utils.parametrizations.weight_norm(nn.Linear(64, 2)))
    model[2].weight = model[0].weight
    model.requires_grad_(False)[4].requires_grad_(True)
    nn.init.normal_(model[4].bias)
    return model


def state_of(model):
    return copy.deepcopy(dict(model.state_dict()))


def step(model):
    model(torch.randn(4, 64)).square().mean().backward()
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.data -= 0.1 * parameter.grad
            parameter.grad = None


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trained.safetensors"


def test_only_trained_parameters_and_buffers_are_stored(path):
    step(model := make())
    sk.save(sk.trainable(model), path)
    expected = {name for name, each in model.named_parameters() if each.requires_grad} | dict(
        model.named_buffers()
    ).keys()
    assert safetensors.numpy.load_file(path).keys() == expected
    sk.restore(sk.trainable(fresh := make()), path)
    assert_same(state_of(fresh), state_of(model))
    sk.restore(sk.trainable(torch.compile(nn.DataParallel(wrapped := make()), backend="eager")), path)
    assert_same(state_of(wrapped), state_of(model))


def one_element(model):
    model[3].weight.data[13, 7] += 1


def same_bytes_in_another_shape(model):
    model[3].weight.data = model[3].weight.data.view(32, 128)


@pytest.mark.parametrize(
    "change",
    [one_element, same_bytes_in_another_shape, lambda model: model.double(), lambda model: model[3].to("meta")],
)
def test_another_base_is_a_mismatch_and_nothing_changes(change, path):
    sk.save(sk.trainable(make()), path)
    view = sk.trainable(other := make())
    change(other)
    before = state_of(other[4])
    with pytest.raises(sk.MismatchError, match="another base model"):
        sk.restore(view, path)
    assert_same(state_of(other[4]), before)


def test_the_advice_for_another_base_works(path):
    sk.save(sk.trainable(model := make()), path)
    with pytest.raises(sk.MismatchError, match='exclude="__frozen__"'):
        sk.restore(sk.trainable(make(1)), path)
    for options in ({"exclude": "__frozen__"}, {"strict": False}):
        sk.restore(sk.trainable(other := make(1)), path, **options)
        assert_same(state_of(other[4]), state_of(model[4]))


def test_frozen_weights_are_hashed_once(path, monkeypatch):
    hashed, content_hashes = [], fingerprinting.content_hashes
    monkeypatch.setattr(
        fingerprinting, "content_hashes", lambda arrays: hashed.extend(arrays) or content_hashes(arrays)
    )
    sk.trainable(model := make())
    assert len(hashed) == len(list(model.parameters()))
    for _ in range(2):
        hashed.clear()
        for _ in range(2):
            step(model)
            sk.save(sk.trainable(model), path)
        assert hashed == []
        sk.restore(sk.trainable(model), path)


@pytest.mark.parametrize("is_counted", [True, False])
def test_a_frozen_weight_that_changes_is_stored(is_counted, path):
    view = sk.trainable(model := make())
    if is_counted:
        model[3].weight[13, 7] += 1
    else:
        model[0].weight.data *= 0.9
    sk.save(view, path)
    sk.restore(sk.trainable(fresh := make()), path)
    assert_same(state_of(fresh), state_of(model))


def test_a_frozen_weight_that_came_from_a_checkpoint_is_not_taken_for_the_base(path):
    (model := make())[3].requires_grad_(True)
    step(model)
    sk.save(sk.trainable(model), path)
    (resumed := make())[3].to("meta")
    sk.restore(sk.trainable(resumed), path)
    sk.save(sk.trainable(resumed), path)
    assert_same(sk.load(path)["3.weight"], model[3].weight.data)


def test_a_cast_after_the_call_stores_no_more(path):
    view = sk.trainable(model := make())
    model.double()
    sk.save(view, path)
    assert "0.weight" not in safetensors.numpy.load_file(path)
    sk.restore(sk.trainable(make().double()), path)


def test_it_is_a_stateful_object_for_other_tools():
    step(model := make())
    torch.save(sk.trainable(model).state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    sk.trainable(fresh := make()).load_state_dict(state)
    assert_same(state_of(fresh), state_of(model))
    with pytest.raises(sk.MismatchError, match="another base model"):
        sk.trainable(make(1)).load_state_dict(state)
    with pytest.raises(TypeError, match="not a dict"):
        sk.trainable(state)


def test_it_takes_a_whole_model_a_renamed_one_and_gives_a_hint(path):
    sk.save(model := make(1), path)
    sk.restore(view := sk.trainable(fresh := make()), path)
    sk.save({"model": view}, path)
    sk.restore(sk.trainable(again := make()), path, root="model")
    assert_same([state_of(fresh), state_of(again)], [state_of(model)] * 2)

    sk.save({"model": sk.trainable(model)}, path)
    with pytest.raises(sk.MismatchError, match='root="model"'):
        sk.restore(sk.trainable(make(1)), path)
    nested = nn.ModuleDict({"net": make(1)})
    sk.restore(sk.trainable(nested), path, root="model", rename={r"^(\d)": r"net.\1"})
    assert_same(state_of(nested["net"]), state_of(model))


def nothing(model, optimizer, number):
    pass


def unfreeze(model, optimizer, number):
    if number == 2:
        optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters()})


def unfreeze_and_freeze_again(model, optimizer, number):
    unfreeze(model, optimizer, number)
    if number == 4:
        model[0].requires_grad_(False)


def freeze_the_head(model, optimizer, number):
    if number == 2:
        model[4].bias.requires_grad_(False)


def program(schedule, *, every=1, seed=0, accumulate=1, by_epoch=False):
    def train(folder, tick):
        model = make(seed)
        optimizer = torch.optim.AdamW(model[4].parameters(), 0.1)
        with sk.Run(folder, {"optimizer": optimizer, "model": sk.trainable(model)}, every=every) as run:
            for epoch in run.epochs(5 if by_epoch else 1):
                if by_epoch:
                    schedule(model, optimizer, 2 * epoch)
                for number, batch in enumerate(run.batches([torch.eye(64)[:4]] * (2 if by_epoch else 10))):
                    tick()
                    if not by_epoch:
                        schedule(model, optimizer, run.step)
                    model(batch + torch.randn(4, 64)).square().mean().backward()
                    if accumulate == 1 or run.step % accumulate == accumulate - 1:
                        optimizer.step()
                        optimizer.zero_grad()
                    elif number >= 2:
                        run.save()
        return state_of(model), optimizer.state_dict(), [each.requires_grad for each in model.parameters()]

    return train


@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        (freeze_the_head, {}),
        (unfreeze, {"accumulate": 3}),
        (unfreeze_and_freeze_again, {}),
        (unfreeze_and_freeze_again, {"every": 6}),
        (unfreeze_and_freeze_again, {"by_epoch": True}),
    ],
)
def test_a_run_resumes_exactly(schedule, options, tmp_path):
    crashes = (7,) if "every" in options else (1, 3, 3)
    assert_resumes_exactly(program(schedule, **options), tmp_path, *crashes)
    assert "model/3.weight" not in sk.open(tmp_path / "broken").arrays


def test_a_run_on_another_base_does_not_resume(tmp_path):
    crash(program(nothing), tmp_path, 3)
    with pytest.raises(sk.MismatchError, match="another base model"):
        launch(program(nothing, seed=1), tmp_path)
