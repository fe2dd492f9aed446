"""What `load_state_dict` takes, `restore` takes, with the same result. What it refuses changes nothing."""

import copy

import pytest

import statekeep as sk
from support import assert_same, module
from support.relaunching import assert_resumes_exactly

torch = module("torch")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Table(nn.Module):
    def __init__(self, size=0):
        super().__init__()
        self.register_buffer("table", torch.rand(size))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.table = torch.empty_like(state[prefix + "table"])
        super()._load_from_state_dict(state, prefix, *rest)


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = state[prefix + "weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Growing(nn.ModuleList):
    def _load_from_state_dict(self, state, prefix, *rest):
        while f"{prefix}{len(self)}.weight" in state:
            self.append(nn.Linear(2, 2))
        super()._load_from_state_dict(state, prefix, *rest)


class Noted(nn.Linear):
    def __init__(self, notes):
        super().__init__(2, 2)
        self.notes = notes

    def get_extra_state(self):
        return copy.deepcopy(self.notes)

    def set_extra_state(self, notes):
        self.notes = notes


class Migrating(nn.Sequential):
    def load_state_dict(self, state):
        super().load_state_dict({key.replace("old.", "0."): value for key, value in state.items()})


def hooked(model, change):
    """The hook is a closure, which a copy of the model would share."""
    model.register_load_state_dict_pre_hook(lambda _, state, prefix, *rest: change(model, state, prefix))
    return model


def rename(_, state, prefix):
    if prefix + "old.weight" in state:
        state.update({prefix + key: state.pop(f"{prefix}old.{key}") for key in ("weight", "bias")})


def fuse(_, state, prefix):
    for key in ("weight", "bias"):
        state[prefix + key] = torch.cat([state.pop(f"{prefix}{part}.{key}") for part in "01"])


def resize(layer, state, prefix):
    layer.weight.data = torch.empty_like(state[prefix + "weight"])


def pad(layer, state, prefix):
    state[prefix + "weight"] = torch.cat([state[prefix + "weight"], layer.weight.detach()[3:]])


def swap(_, state, prefix):
    state[prefix + "0.weight"], state[prefix + "1.weight"] = state[prefix + "1.weight"], state[prefix + "0.weight"]


def keep_own_bias(layer, state, prefix):
    state[prefix + "bias"] = layer.bias.detach().clone()


def forgiving(model):
    model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    return model


def pair(size=2):
    return nn.Sequential(nn.Linear(size, size), nn.Linear(size, size))


def old(size=2):
    return nn.ModuleDict({"old": nn.Linear(size, size)})


def with_buffer(values):
    model = nn.Linear(2, 2)
    model.register_buffer("mask", values)
    return model


def old_norm():
    norm = nn.BatchNorm1d(2)
    norm.running_mean.normal_()
    norm._version, norm.num_batches_tracked = 1, None
    return norm


CASES = {
    "batch norm with no counter": (old_norm, lambda: nn.BatchNorm1d(2)),
    "weight norm's old names": (
        lambda: nn.utils.weight_norm(nn.Linear(2, 2)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
    ),
    "spectral norm": (lambda: nn.utils.spectral_norm(nn.Linear(2, 2)),) * 2,
    "empty buffer": (lambda: Table(5), Table),
    "shrinking buffer": (lambda: Table(2), lambda: Table(5)),
    "large buffer": (lambda: Table(300_000), lambda: Table(400_000)),
    "older version": (lambda: nn.Linear(2, 2), lambda: Versioned(2, 2)),
    "older version in another shape": (lambda: nn.Linear(2, 3, bias=False), lambda: Versioned(3, 2, bias=False)),
    "added children": (pair, Growing),
    "extra state": (lambda: Noted({"seen": [1, 2], "mean": torch.rand(3)}), lambda: Noted(None)),
    "extra state beside a hook": (lambda: Noted([torch.rand(2)]), lambda: hooked(Noted([]), keep_own_bias)),
    "lazy": (lambda: nn.Linear(3, 2), lambda: nn.LazyLinear(2)),
    "lazy buffers": (old_norm, nn.LazyBatchNorm1d),
    "rename": (old, lambda: hooked(nn.Linear(2, 2), rename)),
    "large rename": (lambda: old(600), lambda: hooked(nn.Linear(600, 600), rename)),
    "fuse": (pair, lambda: hooked(nn.Linear(2, 4), fuse)),
    "resize": (lambda: nn.Embedding(5, 2), lambda: hooked(nn.Embedding(3, 2), resize)),
    "pad with its own rows": (lambda: nn.Embedding(3, 2), lambda: hooked(nn.Embedding(5, 2), pad)),
    "swap": (pair, lambda: hooked(pair(), swap)),
    "keep its own": (lambda: nn.Linear(2, 2), lambda: hooked(nn.Linear(2, 2), keep_own_bias)),
    "add": (lambda: nn.Linear(2, 2, bias=False), lambda: hooked(nn.Linear(2, 2), keep_own_bias)),
    "drop": (lambda: nn.Linear(2, 2), lambda: hooked(nn.Linear(2, 2, False), lambda _, s, p: s.pop(p + "bias"))),
    "mask of another type": (lambda: with_buffer(torch.eye(2).byte()), lambda: with_buffer(torch.ones(2, 2).bool())),
    "counter of another type": (lambda: with_buffer(torch.tensor([7.0]).half()), lambda: with_buffer(torch.tensor(0))),
    "mask as floats": (lambda: with_buffer(torch.eye(2).byte()), lambda: with_buffer(torch.ones(2, 2))),
    "counts as bfloat16": (lambda: with_buffer(torch.arange(9)), lambda: with_buffer(torch.ones(9).bfloat16())),
    "reals as complex": (lambda: with_buffer(torch.rand(2)), lambda: with_buffer(torch.ones(2).cdouble())),
    "forgive": (lambda: nn.Linear(2, 2, bias=False), lambda: forgiving(nn.Linear(2, 2))),
}


def inside(layer, outputs=2):
    return nn.ModuleDict({"before": nn.Linear(2, 2), "layer": layer, "after": nn.Linear(2, outputs)})


def seeded(make, seed):
    torch.manual_seed(seed)
    return make()


def assert_as_pytorch(source, make, folder):
    state = seeded(source, 0).state_dict()
    torch.save(state, folder / "model.pt")
    sk.save(seeded(source, 0), folder / "model.safetensors")
    control = seeded(make, 1)
    control.load_state_dict(torch.load(folder / "model.pt"))
    random_state = torch.get_rng_state()
    for file in "model.pt", "model.safetensors":
        sk.restore(target := seeded(make, 1), folder / file)
        assert_same(target.state_dict(), control.state_dict())
        assert_same(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(("source", "make"), CASES.values(), ids=CASES)
def test_it_gives_what_pytorch_gives(source, make, tmp_path):
    assert_as_pytorch(source, make, tmp_path)
    assert_as_pytorch(lambda: inside(source()), lambda: inside(make()), tmp_path)


def test_an_override_of_load_state_dict_counts(tmp_path):
    assert_as_pytorch(old, lambda: Migrating(nn.Linear(2, 2)), tmp_path)


@pytest.mark.parametrize("name", [name for name in CASES if "lazy" not in name])
def test_a_mismatch_elsewhere_changes_nothing(name, path):
    source, make = CASES[name]
    sk.save(inside(source(), outputs=3), path)
    target = inside(make())
    before, parameters = copy.deepcopy(target.state_dict()), list(map(id, target.parameters()))
    with pytest.raises(sk.MismatchError, match="after.weight") as caught:
        sk.restore(target, path)
    assert "layer." not in str(caught.value)
    assert_same(target.state_dict(), before)
    assert list(map(id, target.parameters())) == parameters


@pytest.mark.parametrize(
    ("source", "name"), [(lambda: old(3), "weight +copying a param"), (pair, "0.weight"), (nn.Identity, "weight")]
)
def test_what_the_hook_does_not_mend_is_a_mismatch(source, name, path):
    sk.save(inside(source()), path)
    target = inside(hooked(nn.Linear(2, 2), rename))
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(sk.MismatchError, match=f"layer.{name}"):
        sk.restore(target, path)
    assert_same(target.state_dict(), before)


def test_a_module_that_refuses_values_changes_nothing(path):
    class Positive(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            if state[prefix + "bias"].min() < -5:
                rest[-1].append("the bias is too low")
            super()._load_from_state_dict(state, prefix, *rest)

    saved, target = inside(nn.Linear(2, 2)), inside(Positive(2, 2))
    saved["layer"].bias.data -= 9
    sk.save(saved, path)
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(sk.MismatchError, match="layer.bias .*the bias is too low"):
        sk.restore(target, path)
    assert_same(target.state_dict(), before)


@pytest.mark.parametrize(
    ("value", "saved", "wanted"),
    [
        (0.5, torch.float32, torch.int64),
        (2, torch.int64, torch.bool),
        (-1, torch.int8, torch.uint8),
        (257, torch.int64, torch.bfloat16),
        (2**53 + 1, torch.int64, torch.float64),
        (1j, torch.complex64, torch.float32),
    ],
)
def test_values_that_a_cast_would_change_are_a_mismatch(value, saved, wanted, path):
    sk.save(with_buffer(torch.tensor([0, value], dtype=saved)), path)
    with pytest.raises(sk.MismatchError, match="mask +dtype .* a cast would change"):
        sk.restore(with_buffer(torch.zeros(2, dtype=wanted)), path)


def test_integers_fill_a_weight_unless_they_may_be_quantized(path):
    sk.save({"weight": torch.eye(2).long()}, path)
    target = nn.Linear(2, 2, bias=False)
    assert sk.restore(target, path).cast == ["weight"]
    assert_same(target.weight.data, torch.eye(2))
    sk.save({"weight": torch.eye(2).char()}, path)
    with pytest.raises(sk.MismatchError, match="may be quantized"):
        sk.restore(target, path)


def three(*, is_tied, device="cpu"):
    model = nn.Sequential(*(nn.Linear(2, 2, device=device) for _ in range(3)))
    if is_tied:
        model[1].weight = model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("last_is_as_first", [False, True])
@pytest.mark.parametrize("kind", ["plain", "hooked", "meta"])
def test_of_several_values_for_a_tied_weight_the_last_counts_with_a_warning(kind, last_is_as_first, path):
    saved, control = three(is_tied=False), three(is_tied=True)
    if last_is_as_first:
        saved[2].weight = saved[0].weight
    sk.save(saved, path)
    control.load_state_dict(saved.state_dict())
    target = three(is_tied=True, device="meta" if kind == "meta" else "cpu")
    with pytest.warns(sk.CheckpointWarning, match="1.weight +overwrote 0.weight"):
        sk.restore(hooked(target, lambda *_: None) if kind == "hooked" else target, path)
    assert_same(target.state_dict(), control.state_dict())
    assert target[0].weight is target[2].weight


def test_a_run_does_not_resume_trained_weights_into_one(tmp_path):
    with sk.Run(tmp_path, {"model": three(is_tied=False)}, every=1) as run:
        list(run.steps(1))
    with (
        pytest.raises(sk.MismatchError, match="tied to model/0.weight"),
        sk.Run(tmp_path, {"model": three(is_tied=True)}),
    ):
        pass


def test_a_lenient_restore_reports_what_pytorch_does(path):
    state = {**old().state_dict(), "other": torch.ones(1)}
    sk.save(state, path)
    control, target = (seeded(lambda: hooked(nn.Linear(2, 2), rename), 1) for _ in range(2))
    for model in control, target:
        model.register_buffer("absent", torch.ones(1))
    report = sk.restore(target, path, strict=False)
    assert (report.missing, report.unexpected) == tuple(control.load_state_dict(state, strict=False))
    assert_same(target.state_dict(), control.state_dict())


def checkpointed(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model["layer"] = checkpoint_wrapper(model["layer"])
    return model


@pytest.mark.parametrize("wrap", [nn.DataParallel, checkpointed, lambda model: torch.compile(model, backend="eager")])
def test_hooks_work_under_wrappers_and_from_numpy(wrap, tmp_path):
    saved, target = inside(old()), inside(hooked(nn.Linear(2, 2), rename))
    target["after"] = nn.LazyLinear(2)
    sk.save({f"module.{key}": value.numpy() for key, value in saved.state_dict().items()}, tmp_path / "model.npz")
    sk.restore(wrap(target), tmp_path / "model.npz")
    assert_same([each.data for each in target.parameters()], [each.data for each in saved.parameters()])


@pytest.mark.filterwarnings("ignore:A resume cannot make these objects")  # A save cannot know that a hook will.
def test_a_run_resumes_modules_with_hooks_that_grow_as_they_train(tmp_path):
    def program(folder, tick):
        model = nn.ModuleList([Table(), Versioned(2, 2), Growing()])
        with sk.Run(folder, {"model": model}, every=1) as run:
            for step in run.steps(4):
                tick()
                model[0].table = torch.cat([model[0].table, torch.rand(1)])
                model[1].bias.data = torch.cat([model[1].bias.data, torch.rand(1)])
                if step == 0:
                    model[2].append(nn.Linear(2, 2))
        return model.state_dict()

    assert_resumes_exactly(program, tmp_path, 2)


def test_a_hook_fills_a_model_on_meta(path):
    sk.save(saved := old(), path)
    sk.restore(target := hooked(nn.Linear(2, 2, device="meta"), rename), path)
    assert_same(target.state_dict(), saved["old"].state_dict())


def test_a_hook_that_has_nothing_to_mend_runs_once(path):
    calls = []
    sk.save(pair(), path)
    sk.restore(hooked(pair(), lambda *_: calls.append(1)), path)
    assert calls == [1]


def test_a_large_model_is_read_in_place_where_its_hook_only_copies(path):
    seen = []

    def add_own_weight(model, state, _):
        seen.append(state["0.weight"])
        state["1.weight"] = state["1.weight"] + model[1].weight

    sk.save(saved := pair(2100), path)
    target = hooked(pair(2100), add_own_weight)
    expected = saved[1].weight + target[1].weight
    sk.restore(target, path)
    assert seen[-1].data_ptr() == target[0].weight.data_ptr()
    assert torch.equal(target[0].weight, saved[0].weight) and torch.equal(target[1].weight, expected)


@pytest.mark.parametrize("make", [lambda: hooked(nn.Linear(1, 2), resize), lambda: nn.LazyLinear(2)])
def test_the_optimizer_follows_a_parameter_that_gets_its_shape_from_the_file(make, path):
    def with_optimizer(model):
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def step(state):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(3)).square().sum().backward()
        state["optimizer"].step()
        return state["model"].state_dict()

    step(saved := with_optimizer(nn.Linear(3, 2)))
    sk.save(saved, path)
    sk.restore(target := with_optimizer(make()), path)
    assert_same(step(target), step(saved))


@pytest.mark.parametrize("size", [4, 3000])  # The larger is rehearsed.
def test_a_hook_may_edit_an_entry_in_place(size, tmp_path):
    def edit(_, state, prefix):
        state[prefix + "weight"][0].zero_()
        state[prefix + "weight"].clamp_(-0.01, 0.01)

    assert_as_pytorch(lambda: nn.Linear(size, size), lambda: hooked(nn.Linear(size, size), edit), tmp_path)


def test_a_loader_that_forgives_everything_does_not_hide_a_file_of_other_names(path):
    class Lenient(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict(state, strict=False)

    sk.save(old(), path)
    with pytest.raises(sk.MismatchError, match="would fit with rename"):
        sk.restore(Lenient(2, 2), path)


def test_an_entry_that_a_hook_makes_needs_a_place(path):
    sk.save(old(), path)
    with pytest.raises(sk.MismatchError, match="bias +a load hook makes this entry"):
        sk.restore(hooked(nn.Linear(2, 2, bias=False), rename), path)
